#pragma once

#include "core/common.h"

namespace fastrl {

struct Adam {
  Index size;
  float *parameters, *means, *squares;
  const float* gradients;
  Index* steps;
  double beta1, beta2, epsilon;
  bool corrects_bias;

  // Clips the gradient to `max_norm`, takes a step and returns the norm before clipping. If that
  // is not finite, nothing changes.
  double step(double learning_rate, double max_norm, double weight_decay, int threads) const;
};

}  // namespace fastrl
