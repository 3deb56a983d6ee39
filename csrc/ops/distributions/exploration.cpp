#include "ops/distributions/exploration.h"

namespace fastrl {

bool explore(const Exploration& exploration, const PolicyOutputs& outputs, Rows range, Noise noise,
             std::uint64_t step, float* actions) {
  bool finite = true;
  for (Index row = range.first; row < range.first + range.count; ++row) {
    finite &= math::explore_row(exploration, outputs.policy, outputs.log_std, outputs.parts.dims,
                                row, noise, step, actions, outputs.normals);
  }
  return finite;
}

bool explore(EpsilonGreedy rule, const PolicyOutputs& outputs, Rows range, Noise noise,
             std::uint64_t step, Index* actions) {
  bool finite = true;
  for (Index row = range.first; row < range.first + range.count; ++row) {
    finite &= math::epsilon_greedy_row(rule, outputs.policy, outputs.parts.logits, row, noise, step,
                                       actions);
  }
  return finite;
}

}  // namespace fastrl
