// A whole rollout of a native environment in one launch.
// Fused, for every step: normalising, the actor, sampling, the simulation, resets and recording.
//
// A block owns a group of environments, and keeps the actor's weights in shared memory throughout.
// Blocks never wait for each other, so a rollout's time grows with its steps but hardly with the
// number of environments.
#pragma once

#include "envs/envs_cuda.h"
#include "nn/fused_mlp.cuh"
#include "rollout/record.cuh"

namespace fastrl::cuda {

template <class StepEnv>
FASTRL_KERNEL(kBlock)
collect_rollout(const __grid_constant__ FusedMlp policy, const __grid_constant__ NativeEnvs envs,
                const __grid_constant__ FusedRollout rollout, const int group_size) {
  const EnvBuffers& buffers = envs.buffers;
  const Index width = buffers.envs / policy.members, size = buffers.observation_size;
  const EnvGroup group(width, group_size);
  const TowerPass pass(policy, policy.tower_of(kPolicyHead), group.member);
  pass.load_weights();
  pass.select_rows({nullptr, group.first, group.count});

  const float* observations = buffers.observations + group.member * width * size;
  const Index env = group.member * width + group.first + threadIdx.x;
  for (Index step = 0; step < rollout.steps; ++step) {
    const Index first_row = (group.member * rollout.steps + step) * width + group.first;
    sample_policy(policy, rollout.samples, group, observations, step, first_row);
    if (int(threadIdx.x) < group.count) {
      const Index row = first_row + threadIdx.x;
      for (Index i = 0; i < size; ++i) {
        rollout.observations[row * size + i] = buffers.observations[env * size + i];
      }
      rollout.recording.faults[2 * row] = rollout.recording.faults[2 * row + 1] = 0;
      StepEnv{}(envs, env, rollout.samples.classes, rollout.samples.actions, row);
      record_outcome(buffers, rollout.recording, env, row);
      for (Index i = 0; i < size; ++i) record_observation(buffers, rollout.recording, env, row, i);
    }
    __syncthreads();  // The whole block gathers the new observations.
  }
}

template <class StepEnv>
void collect(const FusedMlp& policy, const NativeEnvs& envs, const FusedRollout& rollout,
             Stream stream) {
  const int group_size = EnvGroup::size_for(envs.buffers.envs);
  const Index blocks = policy.members * ceil_div(envs.buffers.envs / policy.members, group_size);
  launch("collect_rollout", collect_rollout<StepEnv>, blocks, {kBlock, policy.shared_bytes}, stream,
         policy, envs, rollout, group_size);
}

}  // namespace fastrl::cuda
