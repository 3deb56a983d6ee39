// The exploration actions of DQN and QR-DQN: a uniformly random legal action with probability
// epsilon, and otherwise the one with the largest Q. An illegal action's Q is minus infinity.
#pragma once

#include <cfloat>

#include "core/rng.h"

namespace fastrl {

struct EpsilonGreedy {
  std::uint64_t random_steps = 0;  // Epsilon is 1 before this step.
  float epsilon = 0;
};

namespace math {

// The first of the largest values.
FASTRL_INLINE Index index_of_largest(const float* values, Index size) {
  Index best = 0;
  for (Index i = 1; i < size; ++i) best = values[i] > values[best] ? i : best;
  return best;
}

// Writes one environment's action, and returns whether some action was legal and all legal ones had
// a finite Q. Even if not, the action lies in the action space. `q` is [environments, size].
FASTRL_INLINE bool epsilon_greedy_row(EpsilonGreedy rule, const float* q, Index size, Index row,
                                      Noise noise, std::uint64_t step, Index* actions) {
  q += row * size;
  Index legal = 0;
  bool finite = true;
  for (Index i = 0; i < size; ++i) {
    legal += q[i] >= -FLT_MAX;
    finite &= q[i] <= FLT_MAX;
  }
  actions[row] = index_of_largest(q, size);
  const RandomWords bits = philox(noise.key, step, noise.first_stream + std::uint32_t(row), 0);
  if (step < rule.random_steps || to_uniform(bits.word[0]) < rule.epsilon) {
    Index legal_before = Index(std::uint64_t(bits.word[1]) * std::uint64_t(legal) >> 32);
    for (Index i = 0; i < size; ++i) {
      if (q[i] >= -FLT_MAX && legal_before-- == 0) actions[row] = i;
    }
  }
  return finite && legal > 0;
}

}  // namespace math
}  // namespace fastrl
