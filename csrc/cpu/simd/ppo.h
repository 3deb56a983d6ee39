// PPO's loss on one tile. Fused: the gather of the recorded fields, log-probability, ratio,
// advantage normalisation, clipping, value loss, entropy, the statistics and every gradient.
#pragma once

#include "cpu/simd/tile.h"
#include "math/ppo.h"

namespace fastrl::FASTRL_ISA {

// One number for each row of a tile.
template <class T>
struct alignas(64) Column {
  T values[kTileRows];
  FASTRL_INLINE void gather(const T* field, Rows rows) { rows_to_tile(field, 1, 1, rows, values); }
  FASTRL_INLINE Vec<T> operator[](Index row) const { return load(values + row); }
};

// Weighted sums over a tile's rows. A row of weight zero adds nothing, whatever it holds.
template <class T>
struct WeightedTotal {
  Vec<T> lanes{};
  FASTRL_INLINE void add(Vec<T> weight, Vec<T> value) {
    lanes += weight > T(0) ? weight * value : Vec<T>{};
  }
  FASTRL_INLINE double total() const { return sum_lanes<T>(lanes); }
};

template <class T>
void clear_unweighted_rows(T* tile, Index width, Index count, const Column<T>& weights) {
  for (Index row = 0; row < count; row += kLanesOf<T>) {
    const auto x = features(tile, row);
    for (Index i = 0; i < width; ++i) x[i] = weights[row] > T(0) ? x[i] : Vec<T>{};
  }
}

// Gathers the classes and applies the masks. Returns whether all weighted rows' actions are legal.
template <class T>
bool gather_classes(const PpoBatch<T>& batch, Rows rows, const Column<T>& weights, T* logits,
                    Column<T>& classes) {
  const Index size = batch.action_size;
  const auto in_range = [=](Index action) { return std::uint64_t(action) < std::uint64_t(size); };
  if (rows.count < kTileRows) classes = {};
  Index out_of_range = 0;
  for (Index r = 0; r < rows.count; ++r) {
    const Index action = batch.classes[rows[r]];
    out_of_range += !in_range(action);
    classes.values[r] = T(std::int32_t(action));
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

template <bool Discrete, class T>
void policy_loss(const PpoBatch<T>& batch, const PpoScale& scale, Rows rows,
                 const PpoTiles<T> tiles, const Column<T>& weights, PpoSums& sums) {
  using V = Vec<T>;
  const Index size = batch.action_size;
  Column<T> old_log_probs, advantages, classes;
  old_log_probs.gather(batch.old_log_probs, rows);
  advantages.gather(batch.advantages, rows);
  if constexpr (Discrete) {
    sums.illegal_action |= !gather_classes(batch, rows, weights, tiles.policy, classes);
  } else {
    rows_to_tile(batch.actions, size, size, rows, tiles.scratch);
  }

  // The mean is taken off in two parts, or its rounding would swamp a small spread.
  const T mean = T(scale.advantage_mean), mean_rest = T(scale.advantage_mean - mean);
  const T advantage_scale = T(scale.advantage_scale), ent_coef = T(batch.ent_coef);
  const V clip_range = broadcast(T(batch.clip_range));
  WeightedTotal<T> loss, entropy, approx_kl, clipped;
  for (Index row = 0; row < rows.count; row += kLanesOf<T>) {
    const V weight = weights[row], d_entropy = -ent_coef * weight;
    const auto d_log_prob = [&](V log_prob, V row_entropy) __attribute__((always_inline)) {
      const V advantage = (advantages[row] - mean - mean_rest) * advantage_scale;
      const auto term =
          math::clipped_surrogate(log_prob - old_log_probs[row], advantage, clip_range);
      loss.add(weight, term.loss);
      entropy.add(weight, row_entropy);
      approx_kl.add(weight, term.approx_kl);
      clipped.add(weight, term.clipped);
      return weight * term.d_log_prob;
    };
    const auto outputs = read_features(tiles.policy, row);
    const auto d_outputs = features(tiles.d_policy, row);
    if constexpr (Discrete) {
      const math::Categorical<V> policy(outputs, d_outputs, size);
      const V action = classes[row];
      policy.backward(action, d_log_prob(policy.log_prob(action), policy.entropy()), d_entropy);
    } else {
      const math::Gaussian<V> policy{outputs, read_features(tiles.log_std, row), size};
      const auto action = read_features(tiles.scratch, row);
      policy.backward(action, d_log_prob(policy.log_prob(action, d_outputs), policy.entropy()),
                      d_entropy, d_outputs, features(tiles.d_log_std, row));
    }
  }
  if (batch.weights || rows.count % kLanesOf<T>) {
    clear_unweighted_rows(tiles.d_policy, size, rows.count, weights);
    if (!Discrete) clear_unweighted_rows(tiles.d_log_std, size, rows.count, weights);
  }
  sums.policy_loss += loss.total();
  sums.entropy += entropy.total();
  sums.approx_kl += approx_kl.total();
  sums.clip_fraction += clipped.total();
}

template <class T>
void value_loss(const PpoBatch<T>& batch, Rows rows, const PpoTiles<T> tiles,
                const Column<T>& weights, PpoSums& sums) {
  Column<T> returns, old_values;
  returns.gather(batch.returns, rows);
  const bool clip = batch.old_values;
  if (clip) old_values.gather(batch.old_values, rows);
  const Vec<T> clip_range = broadcast(T(batch.clip_range_vf));
  const T vf_coef = T(batch.vf_coef);
  WeightedTotal<T> loss;
  for (Index row = 0; row < rows.count; row += kLanesOf<T>) {
    const Vec<T> weight = weights[row], value = load(tiles.value + row);
    const auto error =
        clip ? math::clipped_squared_error(value, returns[row], old_values[row], clip_range)
             : math::squared_error(value, returns[row]);
    loss.add(weight, error.loss);
    store(tiles.d_value + row, weight > T(0) ? vf_coef * weight * error.d_value : Vec<T>{});
  }
  sums.value_loss += loss.total();
}

template <class T>
void ppo_tile(const PpoBatch<T>& batch, const PpoScale& scale, Rows rows, const PpoTiles<T>& tiles,
              PpoSums& sums) {
  // Each row's share of the minibatch.
  Column<T> weights;
  if (batch.weights) {
    weights.gather(batch.weights, rows);
    for (Index r = 0; r < rows.count; ++r) weights.values[r] *= scale.inverse_weight;
  } else {
    for (T& weight : weights.values) weight = T(scale.inverse_weight);
    for (Index r = rows.count; r < kTileRows; ++r) weights.values[r] = 0;
  }
  if (batch.classes) policy_loss<true>(batch, scale, rows, tiles, weights, sums);
  if (batch.actions) policy_loss<false>(batch, scale, rows, tiles, weights, sums);
  if (batch.returns) value_loss(batch, rows, tiles, weights, sums);
}

}  // namespace fastrl::FASTRL_ISA
