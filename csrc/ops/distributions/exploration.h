// The actions that DDPG, TD3 and SAC try, between -1 and 1: random ones at first, and then tanh of
// the actor's output, with noise.
#pragma once

#include "ops/distributions/sampling.h"

namespace fastrl {

struct Exploration {
  std::uint64_t random_steps = 0;
  // At each step, noise = decay * noise + spread * a standard normal. That is Gaussian noise for a
  // decay of 0, and otherwise Ornstein-Uhlenbeck's. It starts from 0 after either flag.
  float decay = 0, spread = 0;
  float* noise;
  const Flag *terminated, *truncated;
  // The same actions in the environment's units.
  const double *centre, *half_range;
  float* scaled;
};

// Takes a range of rows, as sample_actions does, and likewise returns whether all were finite.
bool explore(const Exploration& exploration, const PolicyOutputs& outputs, Rows range, Noise noise,
             std::uint64_t step, float* actions);

}  // namespace fastrl
