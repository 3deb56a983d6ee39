// Actions for one tile, with their log-probabilities from the same arithmetic as the loss.
#pragma once

#include "ops/distributions/policy_simd.h"

namespace fastrl::FASTRL_ISA {

inline void sample_tile(const ActionParts& parts, const float* outputs, const float* log_std,
                        Index count, float* draws, float* log_probs, float* scratch) {
  const PolicyTiles<float> policy{parts, outputs, log_std};
  for (Index row = 0; row < count; row += kLanes) {
    Floats log_prob{};
    for (Index segment = 0; segment < parts.segments; ++segment) {
      const auto categorical = policy.categorical(segment, row, scratch);
      const Floats action = categorical.sample(policy.class_of(draws, segment, row));
      store(draws + segment * kTileStride + row, action);
      log_prob += categorical.log_prob(action);
    }
    if (parts.dims) {
      float* values = policy.values_of(draws);
      const auto gaussian = policy.gaussian(row, row, scratch + parts.dims * kTileStride);
      gaussian.invert();
      gaussian.sample(features(values, row));
      log_prob += gaussian.log_prob(read_features(values, row), features(scratch, row));
    }
    store(log_probs + row, log_prob);
  }
}

}  // namespace fastrl::FASTRL_ISA
