// Samples actions on a GPU. Fused: the noise, the action and its log-probability.
#pragma once

#include "core/cuda.h"
#include "core/rng.h"
#include "ops/distributions/epsilon_greedy_math.h"
#include "ops/distributions/exploration_math.h"

namespace fastrl::cuda {

// Without `log_std`, `policy` holds logits and the actions go to `classes`. With it, `policy` holds
// means and they go to `actions`. Non-finite outputs give a non-finite log-probability, but a
// finite action.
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

// The exploration actions of the off-policy algorithms, which need no scratch. Their
// log-probabilities only signal a fault: they are NaN where the outputs are not finite, and
// otherwise 0.
void explore(const Exploration& exploration, const Sampling& sampling, Stream stream);
void explore(EpsilonGreedy rule, const Sampling& sampling, Stream stream);

}  // namespace fastrl::cuda
