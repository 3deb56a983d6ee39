// Samples actions on a GPU.
#pragma once

#include "core/cuda.h"
#include "core/rng.h"
#include "ops/distributions/exploration_math.h"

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

// The actions of DDPG, TD3 and SAC. They need no scratch. Their log-probabilities only carry a
// fault: they are NaN where the outputs are not finite, and otherwise 0.
void explore(const Exploration& exploration, const Sampling& sampling, Stream stream);

}  // namespace fastrl::cuda
