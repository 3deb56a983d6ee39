#pragma once

#include "core/common.h"

namespace fastrl {

// The latest step of `envs` environment instances. Where `valid` is false, the step only reset that
// instance and is not a transition.
struct EnvBuffers {
  Index envs, observation_size;
  float *observations, *final_observations;
  double* rewards;
  Flag *terminated, *truncated, *valid;
  // The first `packed` words of an observation hold packed bytes rather than floats.
  Index packed = 0;
};

}  // namespace fastrl
