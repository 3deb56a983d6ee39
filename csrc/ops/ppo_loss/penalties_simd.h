// PPO's loss on one tile with its penalties: the exact KL divergence from a reference policy, and
// the excess of the means over the action bounds. Each adds its gradient to the loss's.
#pragma once

#include "ops/ppo_loss/ppo_loss_simd.h"

namespace fastrl::FASTRL_ISA {

// The reference policy's outputs for a tile's samples.
struct ReferenceTiles {
  float *policy, *log_std;
};

inline void reference_log_probs(const PpoBatch<float>& batch, Rows rows, ReferenceTiles reference,
                                const Column<float>& weights, float* scratch,
                                Column<float>& log_probs) {
  const ActionParts parts = batch.parts;
  const PolicyTiles<float> policy{parts, reference.policy, reference.log_std};
  float *actions = scratch, *work = scratch + parts.outputs() * kTileStride;
  float* values = policy.values_of(actions);
  gather_actions(batch, rows, weights, reference.policy, actions);
  for (Index row = 0; row < rows.count; row += kLanes) {
    Floats total{};
    for (Index segment = 0; segment < parts.segments; ++segment) {
      total +=
          policy.categorical(segment, row, work).log_prob(policy.class_of(actions, segment, row));
    }
    if (parts.dims) {
      const auto part = policy.gaussian(row, row, work);
      part.invert();
      total += part.log_prob(read_features(values, row), features(values, row));
    }
    log_probs.set(row, total);
  }
}

inline double divergence_penalty(const ActionParts parts, const Penalties& penalties, Index count,
                                 ReferenceTiles reference, const PpoTiles<float>& tiles,
                                 const Column<float>& weights) {
  const PolicyTiles<float> policy{parts, tiles.policy, tiles.log_std};
  const PolicyTiles<float> other{parts, reference.policy, reference.log_std};
  float* others_scratch = tiles.scratch + parts.outputs() * kTileStride;
  WeightedTotal<float> total;
  for (Index row = 0; row < count; row += kLanes) {
    const Floats pull = weights[row] * float(penalties.kl_coef);
    Floats divergence{};
    for (Index segment = 0; segment < parts.segments; ++segment) {
      const auto ours = policy.categorical(segment, row, tiles.scratch);
      const auto theirs = other.categorical(segment, row, others_scratch);
      const auto d_logits = features(policy.logits_of(tiles.d_policy, segment), row);
      divergence += ours.divergence_from(theirs);
      for (Index i = 0; i < parts.size(segment); ++i) {
        d_logits[i] += pull * (ours.probability(i) - theirs.probability(i));
      }
    }
    if (parts.dims) {
      const auto ours = policy.gaussian(row, row, tiles.scratch);
      const auto theirs = other.gaussian(row, row, others_scratch);
      const auto d_mean = features(policy.means_of(tiles.d_policy), row);
      const auto d_log_std = features(tiles.d_log_std, row);
      for (Index i = 0; i < parts.dims; ++i) {
        const auto term = math::normal_divergence(ours.mean[i], ours.log_std[i], theirs.mean[i],
                                                  theirs.log_std[i]);
        divergence += term.value;
        d_mean[i] += pull > 0.0f ? pull * term.d_mean : Floats{};
        d_log_std[i] += pull > 0.0f ? pull * term.d_log_std : Floats{};
      }
    }
    total.add(weights[row], divergence);
  }
  return total.total();
}

// The sum over dimensions of max(|mean| - 1.1, 0)^2, in units that put the bounds at -1 and 1.
inline double bounds_penalty(const ActionParts parts, const Penalties& penalties, Index count,
                             const PpoTiles<float>& tiles, const Column<float>& weights) {
  WeightedTotal<float> total;
  for (Index row = 0; row < count; row += kLanes) {
    const Floats pull = weights[row] * float(2 * penalties.bounds_coef);
    const auto mean = read_features(tiles.policy + parts.logits * kTileStride, row);
    const auto d_mean = features(tiles.d_policy + parts.logits * kTileStride, row);
    Floats squares{};
    for (Index i = 0; i < parts.dims; ++i) {
      const Floats scaled = (mean[i] - penalties.bounds_centre[i]) * penalties.bounds_scale[i];
      const Floats excess = math::excess_over_bounds(scaled);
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
  const ActionParts parts = batch.parts;
  const Index size = parts.outputs(), tile = size * kTileStride;
  PpoTiles<float> tiles = given;
  const ReferenceTiles reference{given.scratch, given.scratch + tile};
  tiles.scratch += kPenaltyScratchTiles * tile;
  Column<float> weights, proximal;
  row_shares(batch, scale, rows, weights);
  if (penalties.reference_policy)
    rows_to_tile(penalties.reference_policy, size, size, rows, reference.policy);
  if (penalties.reference_log_std)
    rows_to_tile(penalties.reference_log_std, parts.dims, parts.dims, rows, reference.log_std);
  if (penalties.reference_is_proximal) {
    reference_log_probs(batch, rows, reference, weights, tiles.scratch, proximal);
    tiles.proximal_log_probs = proximal.values;
  }
  ppo_tile(batch, scale, rows, tiles, sums);
  if (!batch.advantages) {
    std::memset(tiles.d_policy, 0, tile * sizeof(float));
    if (parts.dims) std::memset(tiles.d_log_std, 0, parts.dims * kTileStride * sizeof(float));
  }
  if (penalties.reference_policy)
    sums.kl += divergence_penalty(parts, penalties, rows.count, reference, tiles, weights);
  if (penalties.bounds_centre)
    sums.bounds += bounds_penalty(parts, penalties, rows.count, tiles, weights);
}

}  // namespace fastrl::FASTRL_ISA
