// Actions for one tile, with their log-probabilities from the same arithmetic as the loss.
#pragma once

#include "cpu/simd/tile.h"

namespace fastrl::FASTRL_ISA {

inline void sample_tile(const float* policy, const float* log_std, Index size, Index count,
                        float* draws, float* log_probs, float* scratch) {
  for (Index row = 0; row < count; row += kLanes) {
    const auto outputs = read_features(policy, row);
    const auto actions = features(draws, row);
    if (log_std) {
      const math::Gaussian<Floats> gaussian{outputs, read_features(log_std, row),
                                            features(scratch + size * kTileStride, row), size};
      gaussian.invert();
      gaussian.sample(actions);
      store(log_probs + row, gaussian.log_prob(read_features(draws, row), features(scratch, row)));
    } else {
      const math::Categorical<Floats> categorical(outputs, features(scratch, row), size);
      actions[0] = categorical.sample(actions[0]);
      store(log_probs + row, categorical.log_prob(actions[0]));
    }
  }
}

}  // namespace fastrl::FASTRL_ISA
