// Samples actions on a GPU.
#pragma once

#include "core/cuda.h"
#include "core/rng.h"

namespace fastrl::cuda {

// Logits and `classes`, or with `log_std`, means and `actions`. Outputs that are not finite give
// such a log-probability, but a finite action.
struct Sampling {
  Index rows, size;
  const float *policy, *log_std;
  Noise noise;
  std::uint64_t step;
  Index* classes;
  float *actions, *log_probs;
  float* scratch;  // [rows, 2 * size]
};
void sample(const Sampling& sampling, Stream stream);

}  // namespace fastrl::cuda
