// Exploration for DDPG, TD3 and SAC on the CPU.
#pragma once

#include "ops/distributions/exploration_math.h"
#include "ops/distributions/sampling.h"

namespace fastrl {

// Takes a range of rows, as sample_actions does, and likewise returns whether all were finite.
bool explore(const Exploration& exploration, const PolicyOutputs& outputs, Rows range, Noise noise,
             std::uint64_t step, float* actions);

}  // namespace fastrl
