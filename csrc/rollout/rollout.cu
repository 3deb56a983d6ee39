// Recording a step, summarising a rollout, and gathering a minibatch. Copies take one launch for
// all fields and a thread for each word, so that wide observations are copied as fast as narrow
// ones.
#include <algorithm>

#include "rollout/record.cuh"

namespace fastrl::cuda {
namespace {

FASTRL_KERNEL(kBlock)
record_step(const EnvBuffers envs, const Recording out, float* const next_observations) {
  for (Index at = first_index(); at < envs.envs * envs.observation_size; at += grid_size()) {
    if (at < envs.envs) record_outcome(envs, out, at, at);
    const Index env = at / envs.observation_size;
    next_observations[at] = record_observation(envs, out, env, env, at % envs.observation_size);
  }
}

struct Counts {
  Index faulty, valid, truncated, ended;

  __device__ Counts operator+(const Counts& other) const {
    return {faulty + other.faulty, valid + other.valid, truncated + other.truncated,
            ended + other.ended};
  }
};
static_assert(sizeof(Counts) == RolloutSummary::kCounts * sizeof(Index));

// A run of one member's rows. The threads of that member's blocks take consecutive runs.
struct RowRun {
  const RolloutSummary& rollout;
  Index member, part, start, stop;

  __device__ RowRun(const RolloutSummary& r, Index parts)
      : rollout(r), member(blockIdx.x / parts), part(blockIdx.x % parts) {
    const Index length = ceil_div(r.rows, parts * kBlock);
    start = least((part * kBlock + threadIdx.x) * length, r.rows);
    stop = least(start + length, r.rows);
  }

  __device__ Counts of_row(Index row) const {
    const RolloutSummary& r = rollout;
    const Index at = member * r.rows + row;
    const bool is_sound = is_finite(r.log_probs[at]) && is_finite(r.faults[2 * at]) &&
                          is_finite(r.faults[2 * at + 1]);
    return {!is_sound, r.valid[at] != 0, r.truncated[at] && !r.terminated[at],
            r.episode_lengths[at] > 0};
  }

  __device__ Counts count() const {
    Counts counts{};
    for (Index row = start; row < stop; ++row) counts = counts + of_row(row);
    return counts;
  }

  __device__ Counts* part_counts() const {
    return reinterpret_cast<Counts*>(rollout.scratch) + member * kMostParts;
  }
};

FASTRL_KERNEL(kBlock)
count_rows(const __grid_constant__ RolloutSummary r, const Index parts) {
  const RowRun run(r, parts);
  const Counts counts = merged_over_block(run.count(), Add{});
  if (threadIdx.x == 0) run.part_counts()[run.part] = counts;
}

FASTRL_KERNEL(kBlock)
list_rows(const __grid_constant__ RolloutSummary r, const Index parts) {
  const RowRun run(r, parts);
  const Counts of_part = threadIdx.x < parts ? run.part_counts()[threadIdx.x] : Counts{};
  const Counts total = merged_over_block(of_part, Add{});
  const Counts of_earlier_parts =
      merged_over_block(threadIdx.x < run.part ? of_part : Counts{}, Add{});
  Counts earlier = of_earlier_parts + prefix_sum_over_block(run.count()).before;

  double* summary = r.summary + run.member * (r.kCounts + r.kPerEpisode * r.most_episodes);
  if (run.part == 0 && threadIdx.x == 0) {
    summary[0] = double(total.faulty);
    summary[1] = double(total.valid);
    summary[2] = double(total.truncated);
    summary[3] = double(total.ended);
  }
  const Index first = run.member * r.rows;
  const Index skipped_episodes = total.ended - least(total.ended, r.most_episodes);
  for (Index row = run.start; row < run.stop; ++row) {
    const Counts own = run.of_row(row);
    if (own.valid) r.valid_rows[first + earlier.valid] = row;
    if (own.truncated) r.truncated_rows[first + earlier.truncated] = row;
    if (own.ended && earlier.ended >= skipped_episodes) {
      double* episode = summary + r.kCounts + r.kPerEpisode * (earlier.ended - skipped_episodes);
      episode[0] = double(row);
      episode[1] = r.episode_returns[first + row];
      episode[2] = double(r.episode_lengths[first + row]);
      episode[3] = r.terminated[first + row] != 0;
    }
    earlier = earlier + own;
  }
}

FASTRL_INLINE bool is_in_words(const Gathering::Field& field) {
  const auto bits = std::uintptr_t(field.table) | std::uintptr_t(field.target) | field.row_bytes;
  return bits % sizeof(std::uint32_t) == 0;
}

template <class Word>
__device__ void copy_rows(const Gathering::Field& field, Rows rows, Index table_rows) {
  const Index width = field.row_bytes / Index(sizeof(Word));
  const Word* table = reinterpret_cast<const Word*>(field.table);
  Word* target = reinterpret_cast<Word*>(field.target);
  for (Index at = first_index(); at < rows.count * width; at += grid_size()) {
    const Index row = rows[at / width];
    target[at] = row >= 0 && row < table_rows ? table[row * width + at % width] : Word(~Word(0));
  }
}

FASTRL_KERNEL(kBlock)
gather_rows(const __grid_constant__ Gathering g) {
  for (int i = 0; i < g.count; ++i) {
    if (is_in_words(g.fields[i])) {
      copy_rows<std::uint32_t>(g.fields[i], g.rows, g.table_rows);
    } else {
      copy_rows<std::uint8_t>(g.fields[i], g.rows, g.table_rows);
    }
  }
}

}  // namespace

void record(const EnvBuffers& envs, const Recording& recording, float* next_observations,
            Stream stream) {
  const Index blocks = blocks_for(envs.envs * envs.observation_size);
  launch("record_step", record_step, blocks, kBlock, stream, envs, recording, next_observations);
}

void summarize(const RolloutSummary& rollout, Stream stream) {
  constexpr Index kFewestRowsPerThread = 4;
  const Index parts = least(ceil_div(rollout.rows, kFewestRowsPerThread * kBlock), kMostParts);
  launch("count_rows", count_rows, rollout.members * parts, kBlock, stream, rollout, parts);
  launch("list_rows", list_rows, rollout.members * parts, kBlock, stream, rollout, parts);
}

void gather(const Gathering& g, Stream stream) {
  Index widest = 0;
  for (int i = 0; i < g.count; ++i) widest = std::max(widest, ceil_div(g.fields[i].row_bytes, 4));
  launch("gather_rows", gather_rows, blocks_for(g.rows.count * widest), kBlock, stream, g);
}

}  // namespace fastrl::cuda
