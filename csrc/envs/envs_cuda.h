// The native environments on a GPU: one step of them, or a whole rollout with the fused policy.
#pragma once

#include <string>
#include <vector>

#include "nn/fused_mlp_cuda.h"
#include "rollout/rollout_cuda.h"

namespace fastrl::cuda {

// Environments that reset in the step that ends their episode.
struct NativeEnvs {
  const double* parameters;
  Index max_episode_steps;
  char* records;
  const float *low, *high;  // Continuous actions are clipped to these.
  EnvBuffers buffers;
};

// The environments are those of all members, one member after another. The fields are
// [members, steps, environments of a member].
struct FusedRollout {
  Index steps;
  float* observations;
  PolicySamples samples;
  Recording recording;
};

struct EnvDescriptor {
  std::string id;
  Index observation_size, action_size, classes, record_bytes, parameter_count;
  // Takes `classes` for Discrete actions, and `actions` otherwise.
  void (*step)(const NativeEnvs& envs, const Index* classes, const float* actions, Stream stream);
  // Collects a whole rollout in one launch, starting from the observations in the environments'
  // buffers.
  void (*collect)(const FusedMlp& policy, const NativeEnvs& envs, const FusedRollout& rollout,
                  Stream stream);
};
const std::vector<EnvDescriptor>& env_descriptors();

}  // namespace fastrl::cuda
