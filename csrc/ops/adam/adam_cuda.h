// Gradient clipping and Adam on a GPU.
#pragma once

#include "core/cuda.h"
#include "ops/adam/adam_math.h"

namespace fastrl::cuda {

// While `halted` is set, a step changes nothing and gives a norm of -1. A norm that is not finite
// sets it.
struct Adam {
  Index size;
  float *parameters, *means, *squares;
  const float* gradients;
  Index* steps;
  math::AdamSettings settings;
  const double* learning_rate;  // If not null, it replaces that of the settings.
  Flag* halted;
  double *norm, *scratch;
};
void adam(const Adam& adam, Stream stream);

}  // namespace fastrl::cuda
