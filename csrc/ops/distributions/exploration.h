// Exploration for DDPG, TD3 and SAC on the CPU.
#pragma once

#include "ops/distributions/exploration_math.h"
#include "ops/distributions/sampling.h"

namespace fastrl {

// Writes the actions of a range of environments. Like `sample_actions`, it returns whether all of
// the actor's outputs were finite.
bool explore(const Exploration& exploration, const PolicyOutputs& outputs, Rows range, Noise noise,
             std::uint64_t step, float* actions);

}  // namespace fastrl
