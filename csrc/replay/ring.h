// The replay buffer's layout, and sampling from it on the CPU or a GPU.
//
// Each environment has a ring of slots, and a transition's next observation is normally the one in
// the following slot. Where the following transition begins elsewhere, as after a reset, the next
// observation is kept in a pool of final observations.
#pragma once

#include <vector>

#include "core/rng.h"

namespace fastrl::replay {

// A slot's code has these flags in its low bits. The bits above them are 0, or 1 + the index of the
// slot's next observation in the pool.
using Code = std::int32_t;
constexpr Code kTerminated = 1, kTruncated = 2, kFlags = 3;
constexpr int kFlagBits = 2;

struct Ring {
  Index envs, slots;
  Index capacity;  // Only an environment's latest `capacity` transitions are sampled.
  Index* counts;   // [envs]: how many transitions each environment has added so far.
  Index* starts;   // [envs + 1]: prefix sums of each environment's available transitions.
  Code* codes;     // This and every field has envs * slots rows.
  float* rewards;

  FASTRL_INLINE Index row(Index env, Index count) const { return env * slots + count % slots; }
};

struct Pool {
  char* finals;
  Code* free_places;  // A stack.
  Index* free_count;
};

// One field of the ring, and its time-major [steps, envs] values to add.
struct Column {
  char* table;
  const char* values;
  Index row_bytes;
};

struct Steps {
  Index count;
  std::vector<Column> columns;  // The observations come first.
  const char* next_observations;
  const float* rewards;
  const Flag *terminated, *truncated, *valid;
};

// A sampled batch: `batch` sequences of `length` transitions, as time-major tensors. Each is an
// n-step transition of up to `n_steps` steps. Its reward is their discounted sum, and its next
// observation and flags are those of the last step.
struct Draw {
  Index length, batch, n_steps;
  std::uint64_t key, step;
  float gamma;
  float reward_shift, reward_scale, reward_clip;
  Index *rows, *next_rows;  // A next row of -1 - i is place i of the pool.
  // A discount multiplies the next observation's value, and is 0 after a termination.
  float *rewards, *discounts;
  Flag *terminated, *truncated;
  Flag* continues;  // Whether the transition after it begins where it ended.
  Flag* valid;      // False past an environment's newest transition, which is then repeated.
  // If set, these [batch] transitions are taken instead of random ones. They are numbered as in
  // Ring::starts: the first environment's, oldest first, and then the second one's.
  const Index* choices = nullptr;
};

// Gathers the sampled rows of one field into some columns of a target tensor.
struct Copy {
  const char *table, *pool;  // If `pool` is set, the next observations are gathered.
  char* target;
  Index row_bytes, target_stride;

  FASTRL_INLINE const char* source(const Draw& draw, Index at) const {
    const Index row = pool ? draw.next_rows[at] : draw.rows[at];
    return row >= 0 ? table + row * row_bytes : pool + (-1 - row) * row_bytes;
  }
};

FASTRL_INLINE std::uint64_t choice_for(const Draw& draw, Index sequence) {
  if (draw.choices) return std::uint64_t(draw.choices[sequence]);
  const RandomWords bits = philox(draw.key, draw.step, std::uint32_t(sequence), 0);
  return std::uint64_t(bits.word[0] >> 1) << 32 | bits.word[1];
}

// Samples entry `at` of the batch. The ring must not be empty.
FASTRL_INLINE void pick(const Ring& ring, const Draw& draw, Index at) {
  const Index sequence = draw.length == 1 ? at : at % draw.batch;
  const Index choice = Index(choice_for(draw, sequence) % std::uint64_t(ring.starts[ring.envs]));
  Index env = 0;
  for (Index above = ring.envs; above - env > 1;) {
    const Index middle = (env + above) / 2;
    (ring.starts[middle] <= choice ? env : above) = middle;
  }
  const Index end = ring.counts[env];
  Index count = end - (ring.starts[env + 1] - choice) + (draw.length == 1 ? 0 : at / draw.batch);
  draw.valid[at] = count < end;
  count = least(count, end - 1);

  const Index first = env * ring.slots;
  Index row = draw.rows[at] = ring.row(env, count);
  float total = 0, discount = 1;
  for (Index left = draw.n_steps;;) {
    const float reward = (ring.rewards[row] + draw.reward_shift) * draw.reward_scale;
    const float limit = draw.reward_clip;
    total += discount * (reward > limit ? limit : reward < -limit ? -limit : reward);
    discount *= draw.gamma;
    const Code code = ring.codes[row];
    const bool continues = code == 0 && ++count < end;
    row = row + 1 == first + ring.slots ? first : row + 1;
    if (continues && --left > 0) continue;
    draw.next_rows[at] = code > kFlags ? -Index(code >> kFlagBits) : row;
    draw.rewards[at] = total;
    draw.discounts[at] = code & kTerminated ? 0 : discount;
    draw.terminated[at] = (code & kTerminated) != 0;
    draw.truncated[at] = (code & kTruncated) != 0;
    draw.continues[at] = continues;
    return;
  }
}

}  // namespace fastrl::replay
