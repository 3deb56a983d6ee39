// Exploration for the off-policy algorithms on the CPU.
#pragma once

#include "ops/distributions/epsilon_greedy_math.h"
#include "ops/distributions/exploration_math.h"
#include "ops/distributions/sampling.h"

namespace fastrl {

// Both write the actions of a range of environments. Like `sample_actions`, they return whether all
// of the actor's outputs were finite.
bool explore(const Exploration& exploration, const PolicyOutputs& outputs, Rows range, Noise noise,
             std::uint64_t step, float* actions);
bool explore(EpsilonGreedy rule, const PolicyOutputs& outputs, Rows range, Noise noise,
             std::uint64_t step, Index* actions);

}  // namespace fastrl
