// The Fisher metric of a tile's distributions, applied to a change of their parameters.
#pragma once

#include "cpu/simd/ppo.h"

namespace fastrl::FASTRL_ISA {

// For logits it is diag(p) - p p^T. For a Gaussian it is 1 / variance on means, and 2 on log_std.
inline void metric_tile(const MetricTile& tile) {
  Column<float> weights;
  for (Index r = 0; r < kTileRows; ++r) weights.values[r] = r < tile.count ? tile.weight : 0;
  for (Index row = 0; row < tile.count; row += kLanes) {
    const Floats weight = weights[row];
    const auto d_policy = features(tile.d_policy, row);
    if (tile.log_std) {
      const auto log_std = read_features(tile.log_std, row);
      const auto d_log_std = features(tile.d_log_std, row);
      for (Index i = 0; i < tile.size; ++i) {
        d_policy[i] *= weight * math::exp(-2.0f * log_std[i]);
        d_log_std[i] *= 2.0f * weight;
      }
      continue;
    }
    const math::Categorical<Floats> policy(read_features(tile.policy, row),
                                           features(tile.scratch, row), tile.size);
    Floats mean{};
    for (Index i = 0; i < tile.size; ++i) mean += policy.probability(i) * d_policy[i];
    for (Index i = 0; i < tile.size; ++i) {
      d_policy[i] = weight * policy.probability(i) * (d_policy[i] - mean);
    }
  }
  if (tile.count % kLanes) clear_unweighted_rows(tile.d_policy, tile.size, tile.count, weights);
}

}  // namespace fastrl::FASTRL_ISA
