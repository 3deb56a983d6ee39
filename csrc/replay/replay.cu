// Adds to the replay buffer on a GPU, and samples from it. Both first work out where every
// transition lies, and then copy the fields with a thread for each word.
#include "core/launch.cuh"
#include "replay/replay_cuda.h"

namespace fastrl::cuda {
namespace {

using replay::Code;

constexpr Code kNoPlace = -1;

// One step of every environment.
struct Transitions {
  const float* rewards;
  const Flag *terminated, *truncated, *valid;
  replay::Column observations;
};

// Sets places[env] to 1 where the transition does not begin at the observation that the one before
// produced, and otherwise to 0.
__device__ void find_breaks(const replay::Ring& ring, const Transitions& step, Code* places) {
  for (Index env = threadIdx.x; env < ring.envs; env += kBlock) {
    const Index count = ring.counts[env];
    places[env] = step.valid[env] && count > 0 && ring.codes[ring.row(env, count - 1)] != 0;
  }
  __syncthreads();
  const Index bytes = step.observations.row_bytes;
  for (Index at = threadIdx.x; at < ring.envs * bytes; at += kBlock) {
    const Index env = at / bytes, count = ring.counts[env];
    const char produced = step.observations.table[ring.row(env, count) * bytes + at % bytes];
    if (step.valid[env] && count > 0 && produced != step.observations.values[at]) places[env] = 1;
  }
  __syncthreads();
}

// One block does all of the ring's bookkeeping. It leaves in `places` where each environment's
// last produced observation must move to in the pool.
FASTRL_KERNEL(kBlock)
link_transitions(const replay::Ring ring, const replay::Pool pool, const Transitions step,
                 Code* const places) {
  Index free = *pool.free_count, stored = 0;
  find_breaks(ring, step, places);
  for (Index env = threadIdx.x; env < round_up(ring.envs, kBlock); env += kBlock) {
    const bool breaks = env < ring.envs && places[env];
    const PrefixSum<Index> taken = prefix_sum_over_block(Index(breaks));
    free -= taken.total;
    if (env < ring.envs) places[env] = breaks ? pool.free_places[free + taken.before] : kNoPlace;
    if (breaks) {
      ring.codes[ring.row(env, ring.counts[env] - 1)] |= (places[env] + 1) << replay::kFlagBits;
    }
  }
  for (Index env = threadIdx.x; env < round_up(ring.envs, kBlock); env += kBlock) {
    const bool adds = env < ring.envs && step.valid[env];
    Code dropped = 0;
    if (adds) {
      const Index count = ring.counts[env]++, row = ring.row(env, count);
      Code& overwritten = ring.codes[ring.row(env, count + 1)];
      dropped = overwritten >> replay::kFlagBits;
      overwritten = 0;
      ring.codes[row] = (step.terminated[env] ? replay::kTerminated : 0) |
                        (step.truncated[env] ? replay::kTruncated : 0);
      ring.rewards[row] = step.rewards[env];
    }
    const PrefixSum<Index> returned = prefix_sum_over_block(Index(dropped != 0));
    if (dropped) pool.free_places[free + returned.before] = dropped - 1;
    free += returned.total;

    const Index length = env < ring.envs ? least(ring.counts[env], ring.capacity) : 0;
    const PrefixSum<Index> lengths = prefix_sum_over_block(length);
    if (env < ring.envs) ring.starts[env + 1] = stored + lengths.before + length;
    stored += lengths.total;
  }
  if (threadIdx.x == 0) *pool.free_count = free;
}

// `next_observations` is null for every field but the observations.
template <class Word>
FASTRL_KERNEL(kBlock)
store_transitions(const replay::Ring ring, const replay::Column column, const Flag* const valid,
                  const char* const next_observations, char* const finals,
                  const Code* const places) {
  const Index width = column.row_bytes / Index(sizeof(Word));
  Word* table = reinterpret_cast<Word*>(column.table);
  for (Index at = first_index(); at < ring.envs * width; at += grid_size()) {
    const Index env = at / width, word = at % width, count = ring.counts[env];
    if (!valid[env]) continue;
    Word& stored = table[ring.row(env, count - 1) * width + word];
    if (next_observations) {
      if (places[env] != kNoPlace)
        reinterpret_cast<Word*>(finals)[places[env] * width + word] = stored;
      table[ring.row(env, count) * width + word] =
          reinterpret_cast<const Word*>(next_observations)[at];
    }
    stored = reinterpret_cast<const Word*>(column.values)[at];
  }
}

// Calls visit(Word{}) with the widest type that divides all of these addresses and sizes.
template <class Visit, class... Extents>
void with_word(Visit visit, Extents... extents) {
  if ((std::uintptr_t(extents) | ...) % sizeof(std::uint32_t) == 0) return visit(std::uint32_t{});
  visit(std::uint8_t{});
}

FASTRL_KERNEL(kBlock)
pick_transitions(const replay::Ring ring, const replay::Draw draw) {
  for (Index at = first_index(); at < draw.length * draw.batch; at += grid_size()) {
    replay::pick(ring, draw, at);
  }
}

template <class Word>
FASTRL_KERNEL(kBlock)
copy_transitions(const replay::Draw draw, const replay::Copy copy) {
  const Index width = copy.row_bytes / Index(sizeof(Word));
  for (Index at = first_index(); at < draw.length * draw.batch * width; at += grid_size()) {
    const Index row = at / width, word = at % width;
    reinterpret_cast<Word*>(copy.target + row * copy.target_stride)[word] =
        reinterpret_cast<const Word*>(copy.source(draw, row))[word];
  }
}

}  // namespace

void add_to_replay(const replay::Ring& ring, const replay::Pool& pool, const replay::Steps& steps,
                   Index step, Code* places, Stream stream) {
  const Index first = step * ring.envs;
  const auto of_step = [&](replay::Column column) {
    column.values += first * column.row_bytes;
    return column;
  };
  const Transitions transitions{steps.rewards + first, steps.terminated + first,
                                steps.truncated + first, steps.valid + first,
                                of_step(steps.columns[0])};
  launch("link_transitions", link_transitions, 1, kBlock, stream, ring, pool, transitions, places);
  for (std::size_t i = 0; i < steps.columns.size(); ++i) {
    const replay::Column column = of_step(steps.columns[i]);
    const char* next = i == 0 ? steps.next_observations + first * column.row_bytes : nullptr;
    const auto store = [&](auto word) {
      const Index words = ring.envs * column.row_bytes / Index(sizeof(word));
      launch("store_transitions", store_transitions<decltype(word)>, blocks_for(words), kBlock,
             stream, ring, column, transitions.valid, next, pool.finals, places);
    };
    with_word(store, column.table, column.values, column.row_bytes, next, pool.finals);
  }
}

void sample_replay(const replay::Ring& ring, const replay::Draw& draw,
                   const std::vector<replay::Copy>& copies, Stream stream) {
  const Index count = draw.length * draw.batch;
  launch("pick_transitions", pick_transitions, blocks_for(count), kBlock, stream, ring, draw);
  for (const replay::Copy& copy : copies) {
    const auto gather = [&](auto word) {
      const Index words = count * (copy.row_bytes / Index(sizeof(word)));
      launch("copy_transitions", copy_transitions<decltype(word)>, blocks_for(words), kBlock,
             stream, draw, copy);
    };
    with_word(gather, copy.table, copy.pool, copy.target, copy.row_bytes, copy.target_stride);
  }
}

}  // namespace fastrl::cuda
