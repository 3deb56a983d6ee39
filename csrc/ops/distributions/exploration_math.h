// The exploration actions of DDPG, TD3 and SAC, between -1 and 1: uniformly random for the first
// `random_steps`, and then tanh of the actor's output, with noise.
#pragma once

#include <cfloat>

#include "core/rng.h"
#include "ops/distributions/distributions_math.h"

namespace fastrl {

struct Exploration {
  std::uint64_t random_steps = 0;
  // At each step, noise = decay * noise + noise_std * a standard normal. That is Gaussian noise for
  // a decay of 0, and Ornstein-Uhlenbeck noise otherwise. It restarts from 0 when an episode ends.
  float decay = 0, noise_std = 0;
  float* noise;
  const Flag *terminated, *truncated;
  // The same actions in the environment's units.
  const double *centre, *half_range;
  float* scaled;
};

namespace math {

// Writes one environment's action, and returns whether the actor's outputs were finite. The tensors
// are [environments, size], and `log_std` is null for a deterministic actor. `given_normals`, if
// it is not null, takes the place of the policy's own draws.
FASTRL_INLINE bool explore_row(const Exploration& e, const float* mean, const float* log_std,
                               Index size, Index row, Noise noise, std::uint64_t step,
                               float* actions, const float* given_normals = nullptr) {
  const bool is_new = e.terminated[row] || e.truncated[row];
  bool finite = true;
  for (Index i = 0, at = row * size; i < size; ++i, ++at) {
    const RandomWords bits =
        philox(noise.key, step, noise.first_stream + std::uint32_t(row), std::uint32_t(i));
    float action = 2 * to_uniform(bits.word[2]) - 1;
    if (step >= e.random_steps) {
      float normals[2], x = mean[at];
      to_normals(bits.word[0], bits.word[1], normals);
      if (given_normals) normals[0] = given_normals[at];
      if (log_std) x += exp(clamp(log_std[at], kLowestLogStd, kHighestLogStd)) * normals[0];
      finite &= x >= -FLT_MAX && x <= FLT_MAX;
      e.noise[at] = (is_new ? 0 : e.decay * e.noise[at]) + e.noise_std * normals[1];
      action = clamp(tanh(x) + e.noise[at], -1, 1);
    }
    actions[at] = action;
    e.scaled[at] = float(action * e.half_range[i] + e.centre[i]);
  }
  return finite;
}

}  // namespace math
}  // namespace fastrl
