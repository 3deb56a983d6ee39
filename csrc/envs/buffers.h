#pragma once

#include "core/common.h"

namespace fastrl {

// The latest step of `envs` environments. A row that is not valid only reset its environment.
struct EnvBuffers {
  Index envs, observation_size;
  float *observations, *final_observations;
  double* rewards;
  Flag *terminated, *truncated, *valid;
  Index packed = 0;  // An observation begins with this many words of bytes, which are no floats.
};

}  // namespace fastrl
