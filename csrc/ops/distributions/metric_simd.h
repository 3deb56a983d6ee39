// The Fisher metric of a tile's distributions, applied to a change of their parameters.
#pragma once

#include "core/columns.h"
#include "ops/distributions/policy_simd.h"

namespace fastrl::FASTRL_ISA {

// For logits it is diag(p) - p p^T. For a Gaussian it is 1 / variance on means, and 2 on log_std.
inline void metric_tile(const MetricTile& tile) {
  Column<float> weights;
  for (Index r = 0; r < kTileRows; ++r) weights.values[r] = r < tile.count ? tile.weight : 0;
  const ActionParts parts = tile.parts;
  const PolicyTiles<float> policy{parts, tile.policy, tile.log_std};
  for (Index row = 0; row < tile.count; row += kLanes) {
    const Floats weight = weights[row];
    for (Index segment = 0; segment < parts.segments; ++segment) {
      const auto part = policy.categorical(segment, row, tile.scratch);
      const auto d_logits = features(policy.logits_of(tile.d_policy, segment), row);
      Floats mean{};
      for (Index i = 0; i < parts.size(segment); ++i) mean += part.probability(i) * d_logits[i];
      for (Index i = 0; i < parts.size(segment); ++i) {
        d_logits[i] = weight * part.probability(i) * (d_logits[i] - mean);
      }
    }
    if (!parts.dims) continue;
    const auto log_std = read_features(tile.log_std, row);
    const auto d_mean = features(policy.means_of(tile.d_policy), row);
    const auto d_log_std = features(tile.d_log_std, row);
    for (Index i = 0; i < parts.dims; ++i) {
      d_mean[i] *= weight * math::exp(-2.0f * log_std[i]);
      d_log_std[i] *= 2.0f * weight;
    }
  }
  if (tile.count % kLanes)
    clear_unweighted_rows(tile.d_policy, parts.outputs(), tile.count, weights);
}

}  // namespace fastrl::FASTRL_ISA
