// Recording a step, and gathering a minibatch. Each takes one launch for all fields, and a thread
// for each word, so that wide observations are copied as fast as narrow ones.
#include <algorithm>

#include "core/launch.cuh"
#include "rollout/rollout_cuda.h"

namespace fastrl::cuda {
namespace {

__device__ void record_outcome(const EnvBuffers& envs, const Recording& out, Index env) {
  const bool valid = envs.valid[env];
  const bool terminated = valid && envs.terminated[env], truncated = valid && envs.truncated[env];
  const double reward = valid ? envs.rewards[env] : 0;
  out.rewards[env] = float(reward);
  if (!is_finite(float(reward))) out.faults[2 * env] = float(reward);
  // As a termination, a reset row passes nothing on to its neighbours in a scan.
  out.terminated[env] = terminated || !valid;
  out.truncated[env] = truncated;
  out.valid[env] = valid;
  const bool ended = terminated || truncated;
  const double total = out.running_returns[env] + reward;
  const Index length = out.running_lengths[env] + valid;
  out.episode_returns[env] = ended ? total : 0;
  out.episode_lengths[env] = ended ? length : 0;
  out.running_returns[env] = ended ? 0 : total;
  out.running_lengths[env] = ended ? 0 : length;
}

FASTRL_KERNEL(kBlock) record_step(const EnvBuffers envs, const Recording out) {
  for (Index at = first_index(); at < envs.envs * envs.observation_size; at += grid_size()) {
    if (at < envs.envs) record_outcome(envs, out, at);
    const Index env = at / envs.observation_size;
    float value = out.next_observations[at] = envs.observations[at];
    if (envs.valid[env] && envs.truncated[env] && !envs.terminated[env]) {
      const float last = out.final_observations[at] = envs.final_observations[at];
      if (!is_finite(last)) value = last;
    }
    // Several threads may write this. Any of their values will do.
    if (!is_finite(value) && at % envs.observation_size >= envs.packed)
      out.faults[2 * env + 1] = value;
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

FASTRL_KERNEL(kBlock) gather_rows(const __grid_constant__ Gathering g) {
  for (int i = 0; i < g.count; ++i) {
    if (is_in_words(g.fields[i])) {
      copy_rows<std::uint32_t>(g.fields[i], g.rows, g.table_rows);
    } else {
      copy_rows<std::uint8_t>(g.fields[i], g.rows, g.table_rows);
    }
  }
}

}  // namespace

void record(const EnvBuffers& envs, const Recording& recording, Stream stream) {
  const Index blocks = blocks_for(envs.envs * envs.observation_size);
  launch("record_step", record_step, blocks, kBlock, stream, envs, recording);
}

void gather(const Gathering& g, Stream stream) {
  Index widest = 0;
  for (int i = 0; i < g.count; ++i) widest = std::max(widest, ceil_div(g.fields[i].row_bytes, 4));
  launch("gather_rows", gather_rows, blocks_for(g.rows.count * widest), kBlock, stream, g);
}

}  // namespace fastrl::cuda
