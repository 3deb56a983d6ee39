// The native environments on a GPU.
#pragma once

#include <string>
#include <vector>

#include "core/cuda.h"
#include "envs/buffers.h"

namespace fastrl::cuda {

// A step with same-step resets, on a policy's `classes`, or on `actions` clipped to the bounds.
struct EnvStep {
  const double* parameters;
  Index max_episode_steps;
  char* records;
  const Index* classes;
  const float *actions, *low, *high;
  EnvBuffers buffers;
};
struct EnvKind {
  std::string id;
  Index observation_size, action_size, classes, record_bytes, parameter_count;
  void (*step)(const EnvStep& step, Stream stream);
};
const std::vector<EnvKind>& env_kinds();

}  // namespace fastrl::cuda
