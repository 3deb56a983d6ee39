// PPO's loss on one tile with its penalties: the exact divergence from an anchor policy, and the
// excess of means over the actions' bounds. Each adds its gradient to the loss's.
#pragma once

#include "cpu/simd/ppo.h"

namespace fastrl::FASTRL_ISA {

// The anchor's outputs for a tile's rows.
struct AnchorTiles {
  float *policy, *log_std;
};

inline void anchor_log_probs(const PpoBatch<float>& batch, Rows rows, AnchorTiles anchor,
                             const Column<float>& weights, float* scratch,
                             Column<float>& log_probs) {
  const Index size = batch.action_size;
  float *first = scratch, *second = scratch + size * kTileStride;
  Column<float> classes;
  if (batch.classes) gather_classes(batch, rows, weights, anchor.policy, classes);
  if (batch.actions) rows_to_tile(batch.actions, size, size, rows, first);
  for (Index row = 0; row < rows.count; row += kLanes) {
    const auto outputs = read_features(anchor.policy, row);
    if (batch.classes) {
      const math::Categorical<Floats> policy(outputs, features(first, row), size);
      log_probs.set(row, policy.log_prob(classes[row]));
    } else {
      const math::Gaussian<Floats> policy{outputs, read_features(anchor.log_std, row),
                                          features(second, row), size};
      policy.invert();
      log_probs.set(row, policy.log_prob(read_features(first, row), features(first, row)));
    }
  }
}

inline double divergence_penalty(const Penalties& penalties, Index count, AnchorTiles anchor,
                                 const PpoTiles<float>& tiles, const Column<float>& weights) {
  const Index size = penalties.action_size;
  WeightedTotal<float> total;
  for (Index row = 0; row < count; row += kLanes) {
    const Floats pull = weights[row] * float(penalties.kl_coef);
    const auto policy = read_features(tiles.policy, row), other = read_features(anchor.policy, row);
    const auto d_policy = features(tiles.d_policy, row);
    Floats divergence{};
    if (penalties.anchor_log_std) {
      const auto log_std = read_features(tiles.log_std, row);
      const auto other_log_std = read_features(anchor.log_std, row);
      const auto d_log_std = features(tiles.d_log_std, row);
      for (Index i = 0; i < size; ++i) {
        const auto term =
            math::normal_divergence(policy[i], log_std[i], other[i], other_log_std[i]);
        divergence += term.value;
        d_policy[i] += pull > 0.0f ? pull * term.d_mean : Floats{};
        d_log_std[i] += pull > 0.0f ? pull * term.d_log_std : Floats{};
      }
    } else {
      const math::Categorical<Floats> ours(policy, features(tiles.scratch, row), size);
      const math::Categorical<Floats> theirs(other, features(anchor.log_std, row), size);
      divergence = ours.divergence_from(theirs);
      for (Index i = 0; i < size; ++i) {
        d_policy[i] += pull * (ours.probability(i) - theirs.probability(i));
      }
    }
    total.add(weights[row], divergence);
  }
  return total.total();
}

// The sum over dimensions of max(|mean| - 1.1, 0)^2, in units that put the bounds at -1 and 1.
inline double bounds_penalty(const Penalties& penalties, Index count, const PpoTiles<float>& tiles,
                             const Column<float>& weights) {
  constexpr float kSoftBound = 1.1f;
  WeightedTotal<float> total;
  for (Index row = 0; row < count; row += kLanes) {
    const Floats pull = weights[row] * float(2 * penalties.bounds_coef);
    const auto mean = read_features(tiles.policy, row);
    const auto d_mean = features(tiles.d_policy, row);
    Floats squares{};
    for (Index i = 0; i < penalties.action_size; ++i) {
      const Floats scaled = (mean[i] - penalties.bounds_centre[i]) * penalties.bounds_scale[i];
      const Floats excess = scaled - math::clamp(scaled, -kSoftBound, kSoftBound);
      squares += excess * excess;
      d_mean[i] += pull * excess * penalties.bounds_scale[i];
    }
    total.add(weights[row], squares);
  }
  return total.total();
}

inline void penalized_ppo_tile(const PpoBatch<float>& batch, const Penalties& penalties,
                               const PpoScale& scale, Rows rows, const PpoTiles<float>& given,
                               PpoSums& sums) {
  const Index size = penalties.action_size, tile = size * kTileStride;
  PpoTiles<float> tiles = given;
  const AnchorTiles anchor{given.scratch, given.scratch + tile};
  tiles.scratch += kPenaltyScratchTiles * tile;
  Column<float> weights, proximal;
  row_shares(batch, scale, rows, weights);
  if (penalties.anchor_policy)
    rows_to_tile(penalties.anchor_policy, size, size, rows, anchor.policy);
  if (penalties.anchor_log_std)
    rows_to_tile(penalties.anchor_log_std, size, size, rows, anchor.log_std);
  if (penalties.anchor_is_proximal) {
    anchor_log_probs(batch, rows, anchor, weights, tiles.scratch, proximal);
    tiles.proximal_log_probs = proximal.values;
  }
  ppo_tile(batch, scale, rows, tiles, sums);
  if (!batch.advantages) {
    std::memset(tiles.d_policy, 0, tile * sizeof(float));
    if (penalties.gaussian()) std::memset(tiles.d_log_std, 0, tile * sizeof(float));
  }
  if (penalties.anchor_policy)
    sums.kl += divergence_penalty(penalties, rows.count, anchor, tiles, weights);
  if (penalties.bounds_centre) sums.bounds += bounds_penalty(penalties, rows.count, tiles, weights);
}

}  // namespace fastrl::FASTRL_ISA
