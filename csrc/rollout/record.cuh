// Records one environment's step, for the recording kernel and for the fused rollout.
#pragma once

#include "core/launch.cuh"
#include "rollout/rollout_cuda.h"

namespace fastrl::cuda {

__device__ __forceinline__ void record_outcome(const EnvBuffers& envs, const Recording& out,
                                               Index env, Index row) {
  const bool valid = envs.valid[env];
  const bool terminated = valid && envs.terminated[env], truncated = valid && envs.truncated[env];
  const double reward = valid ? envs.rewards[env] : 0;
  out.rewards[row] = float(reward);
  if (!is_finite(float(reward))) out.faults[2 * row] = float(reward);
  // A reset-only step is marked as terminated, so that a scan such as GAE carries nothing across
  // it.
  out.terminated[row] = terminated || !valid;
  out.truncated[row] = truncated;
  out.valid[row] = valid;
  const bool ended = terminated || truncated;
  const double total = out.running_returns[env] + reward;
  const Index length = out.running_lengths[env] + valid;
  out.episode_returns[row] = ended ? total : 0;
  out.episode_lengths[row] = ended ? length : 0;
  out.running_returns[env] = ended ? 0 : total;
  out.running_lengths[env] = ended ? 0 : length;
}

// Checks one entry of the environment's new observation and returns it. If the episode has ended,
// it also keeps that entry of the final observation.
__device__ __forceinline__ float record_observation(const EnvBuffers& envs, const Recording& out,
                                                    Index env, Index row, Index column) {
  const Index at = env * envs.observation_size + column;
  const float next = envs.observations[at];
  const bool ended = envs.valid[env] && (envs.terminated[env] || envs.truncated[env]);
  float suspect = next;
  if (out.keeps_every_successor || (ended && !envs.terminated[env])) {
    const float produced = ended ? envs.final_observations[at] : next;
    out.final_observations[row * envs.observation_size + column] = produced;
    if (!is_finite(produced)) suspect = produced;
  }
  // Several threads may write this. Any of their values will do.
  if (!is_finite(suspect) && column >= envs.packed) out.faults[2 * row + 1] = suspect;
  return next;
}

}  // namespace fastrl::cuda
