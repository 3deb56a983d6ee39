// PPO's loss on one tile. Fused: the gather of the recorded fields, log-probability, ratio,
// advantage normalisation, clipping, value loss, entropy, the statistics and every gradient.
#pragma once

#include "core/columns.h"
#include "ops/distributions/policy_simd.h"
#include "ops/ppo_loss/ppo_loss_math.h"
#include "ops/value_loss/value_loss_simd.h"

namespace fastrl::FASTRL_ISA {

// Gathers the classes and applies the masks. Returns whether all weighted rows' actions are legal.
template <class T>
bool gather_classes(const PpoBatch<T>& batch, Rows rows, const Column<T>& weights, T* logits,
                    T* classes) {
  const Index size = batch.parts.logits;
  const auto in_range = [=](Index action) { return std::uint64_t(action) < std::uint64_t(size); };
  for (Index r = rows.count; r % kLanesOf<T>; ++r) classes[r] = 0;
  Index out_of_range = 0;
  for (Index r = 0; r < rows.count; ++r) {
    const Index action = batch.classes[rows[r]];
    out_of_range += !in_range(action);
    classes[r] = T(std::int32_t(action));
  }
  if (!out_of_range && !batch.action_masks) return true;
  bool legal = true;
  for (Index r = 0; r < rows.count; ++r) {
    const Index action = batch.classes[rows[r]];
    const Flag* mask = batch.action_masks ? batch.action_masks + rows[r] * size : nullptr;
    legal &= weights.values[r] == 0 || (in_range(action) && (!mask || mask[action]));
    for (Index i = 0; mask && i < size; ++i) {
      if (!mask[i]) logits[i * kTileStride + r] = -T(INFINITY);
    }
  }
  return legal;
}

// Gathers the actions into a tile, and returns whether they are legal.
template <class T>
FASTRL_INLINE bool gather_actions(const PpoBatch<T>& batch, Rows rows, const Column<T>& weights,
                                  T* logits, T* actions) {
  if (batch.classes) return gather_classes(batch, rows, weights, logits, actions);
  rows_to_tile(batch.actions, batch.parts.entries(), batch.parts.entries(), rows, actions);
  return true;
}

// Per-sample values that link the distribution's forward pass, the surrogate and the backward pass.
// Each of those three is its own loop over the tile, because one long dependency chain per vector
// would leave the processor waiting on latencies.
template <class T>
struct PolicyColumns {
  Column<T> log_probs, entropies, d_log_probs;

  FASTRL_INLINE void add_part(Index row, bool is_first, Vec<T> log_prob, Vec<T> entropy) {
    log_probs.set(row, is_first ? log_prob : log_probs[row] + log_prob);
    entropies.set(row, is_first ? entropy : entropies[row] + entropy);
  }
};

template <class T>
void surrogate_loss(const PpoBatch<T>& batch, const PpoScale& scale, Rows rows, const T* proximal,
                    const Column<T>& weights, PolicyColumns<T>& columns, PpoSums& sums) {
  using V = Vec<T>;
  const Field<T> old_log_probs(batch.old_log_probs, rows), advantages(batch.advantages, rows);
  const math::Standardizer<T> standardized(scale.advantages);
  const V clip_range = broadcast(T(batch.clip_range));
  WeightedTotal<T> loss, entropy, approx_kl, clipped;
  for (Index row = 0; row < rows.count; row += kLanesOf<T>) {
    const V weight = weights[row], log_ratio = columns.log_probs[row] - old_log_probs[row];
    const V advantage = standardized(advantages[row]);
    const auto term = proximal ? math::decoupled_surrogate(
                                     log_ratio, columns.log_probs[row] - load(proximal + row),
                                     advantage, clip_range)
                               : math::clipped_surrogate(log_ratio, advantage, clip_range);
    loss.add(weight, term.loss);
    entropy.add(weight, columns.entropies[row]);
    approx_kl.add(weight, term.approx_kl);
    clipped.add(weight, term.clipped);
    columns.d_log_probs.set(row, weight * term.d_log_prob);
  }
  sums.policy_loss += loss.total();
  sums.entropy += entropy.total();
  sums.approx_kl += approx_kl.total();
  sums.clip_fraction += clipped.total();
}

template <class T>
void policy_loss(const PpoBatch<T>& batch, const PpoScale& scale, Rows rows,
                 const PpoTiles<T> tiles, const Column<T>& weights, PpoSums& sums) {
  constexpr Index lanes = kLanesOf<T>;
  const ActionParts parts = batch.parts;
  const PolicyTiles<T> policy{parts, tiles.policy, tiles.log_std};
  const T ent_coef = T(batch.ent_coef);
  T *actions = tiles.scratch, *inverse_std = actions + parts.entries() * kTileStride;
  T *values = policy.values_of(actions), *d_means = policy.means_of(tiles.d_policy);
  sums.illegal_action |= !gather_actions(batch, rows, weights, tiles.policy, actions);

  PolicyColumns<T> columns;
  // The last segment's distributions are kept for the backward pass, and the others are recomputed.
  math::Categorical<Vec<T>> latest[kTileRows / lanes];
  for (Index segment = 0; segment < parts.segments; ++segment) {
    for (Index row = 0; row < rows.count; row += lanes) {
      const auto& part = latest[row / lanes] = policy.categorical(segment, row, tiles.d_policy);
      columns.add_part(row, segment == 0, part.log_prob(policy.class_of(actions, segment, row)),
                       part.entropy());
    }
  }
  const auto gaussian_at = [&](Index row) {
    return policy.gaussian(row, tiles.shared_log_std ? 0 : row, inverse_std);
  };
  Vec<T> entropy{};
  for (Index row = 0; parts.dims && row < rows.count; row += lanes) {
    const auto part = gaussian_at(row);
    if (row == 0 || !tiles.shared_log_std) {
      part.invert();
      entropy = part.entropy();
    }
    columns.add_part(row, parts.segments == 0,
                     part.log_prob(read_features(values, row), features(d_means, row)), entropy);
  }

  surrogate_loss(batch, scale, rows, tiles.proximal_log_probs, weights, columns, sums);

  for (Index segment = 0; segment < parts.segments; ++segment) {
    const auto backward = [&](Index row, const auto part) __attribute__((always_inline)) {
      part.backward(policy.class_of(actions, segment, row), columns.d_log_probs[row],
                    -ent_coef * weights[row]);
    };
    for (Index row = 0; row < rows.count; row += lanes) {
      if (segment + 1 == parts.segments) {
        backward(row, latest[row / lanes]);
      } else {
        backward(row, policy.categorical(segment, row, tiles.d_policy));
      }
    }
  }
  for (Index row = 0; parts.dims && row < rows.count; row += lanes) {
    gaussian_at(row).backward(read_features(values, row), columns.d_log_probs[row],
                              -ent_coef * weights[row], features(d_means, row),
                              features(tiles.d_log_std, row));
  }
}

// Writes each sample's weight as a fraction of the minibatch's total.
template <class T>
FASTRL_INLINE void row_shares(const PpoBatch<T>& batch, const PpoScale& scale, Rows rows,
                              Column<T>& weights) {
  if (batch.weights) {
    rows_to_tile(batch.weights, 1, 1, rows, weights.values);
    for (Index r = 0; r < rows.count; ++r) weights.values[r] *= scale.inverse_weight;
  } else {
    fill_weights(T(scale.inverse_weight), rows.count, weights);
  }
}

template <class T>
void ppo_tile(const PpoBatch<T>& batch, const PpoScale& scale, Rows rows, const PpoTiles<T>& tiles,
              PpoSums& sums) {
  Column<T> weights;
  row_shares(batch, scale, rows, weights);
  if (batch.returns) {
    const ValueTargets<T> targets{batch.value_size, batch.returns, batch.old_values,
                                  batch.clip_range_vf, batch.vf_coef};
    value_loss(targets, rows, weights, tiles.value, tiles.d_value, sums.value_loss);
  }
  if (!batch.advantages) return;
  policy_loss(batch, scale, rows, tiles, weights, sums);
  if (!batch.weights && rows.count % kLanesOf<T> == 0) return;
  clear_unweighted_rows(tiles.d_policy, batch.parts.outputs(), rows.count, weights);
  if (batch.parts.dims)
    clear_unweighted_rows(tiles.d_log_std, batch.parts.dims, rows.count, weights);
}

}  // namespace fastrl::FASTRL_ISA
