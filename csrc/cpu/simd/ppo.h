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
  FASTRL_INLINE Vec<T> operator[](Index row) const { return load(values + row); }
  FASTRL_INLINE void set(Index row, Vec<T> value) { store(values + row, value); }
};

// A recorded field's rows: in place where they fill a tile in order, and otherwise gathered.
template <class T>
class Field {
 public:
  FASTRL_INLINE Field(const T* field, Rows rows) : values_(gathered_.values) {
    if (!rows.indices && rows.count == kTileRows) {
      values_ = field + rows.first;
    } else {
      rows_to_tile(field, 1, 1, rows, gathered_.values);
    }
  }
  FASTRL_INLINE Vec<T> operator[](Index row) const { return load(values_ + row); }

 private:
  Column<T> gathered_;
  const T* values_;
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

// Between a distribution's forward pass and its backward pass. Each of the three is its own loop
// over the tile: one long chain per vector would leave the processor waiting on latencies.
template <class T>
struct PolicyColumns {
  Column<T> log_probs, entropies, d_log_probs;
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
void categorical_loss(const PpoBatch<T>& batch, const PpoScale& scale, Rows rows,
                      const PpoTiles<T> tiles, const Column<T>& weights, PpoSums& sums) {
  constexpr Index lanes = kLanesOf<T>;
  const Index size = batch.action_size;
  const T ent_coef = T(batch.ent_coef);
  Column<T> classes;
  sums.illegal_action |= !gather_classes(batch, rows, weights, tiles.policy, classes);
  PolicyColumns<T> columns;
  math::Categorical<Vec<T>> policies[kTileRows / lanes];
  for (Index row = 0; row < rows.count; row += lanes) {
    auto& policy = policies[row / lanes];
    policy = {read_features(tiles.policy, row), features(tiles.d_policy, row), size};
    columns.log_probs.set(row, policy.log_prob(classes[row]));
    columns.entropies.set(row, policy.entropy());
  }
  surrogate_loss(batch, scale, rows, tiles.proximal_log_probs, weights, columns, sums);
  for (Index row = 0; row < rows.count; row += lanes) {
    const auto policy = policies[row / lanes];
    policy.backward(classes[row], columns.d_log_probs[row], -ent_coef * weights[row]);
  }
}

template <class T>
void gaussian_loss(const PpoBatch<T>& batch, const PpoScale& scale, Rows rows,
                   const PpoTiles<T> tiles, const Column<T>& weights, PpoSums& sums) {
  const Index size = batch.action_size;
  const T ent_coef = T(batch.ent_coef);
  T *actions = tiles.scratch, *inverse_std = actions + size * kTileStride;
  rows_to_tile(batch.actions, size, size, rows, actions);
  const auto policy_at = [&](Index row) {
    const Index own = tiles.shared_log_std ? 0 : row;
    return math::Gaussian<Vec<T>>{read_features(tiles.policy, row),
                                  read_features(tiles.log_std, own), features(inverse_std, own),
                                  size};
  };
  PolicyColumns<T> columns;
  Vec<T> entropy{};
  for (Index row = 0; row < rows.count; row += kLanesOf<T>) {
    const auto policy = policy_at(row);
    if (row == 0 || !tiles.shared_log_std) {
      policy.invert();
      entropy = policy.entropy();
    }
    columns.entropies.set(row, entropy);
    columns.log_probs.set(
        row, policy.log_prob(read_features(actions, row), features(tiles.d_policy, row)));
  }
  surrogate_loss(batch, scale, rows, tiles.proximal_log_probs, weights, columns, sums);
  for (Index row = 0; row < rows.count; row += kLanesOf<T>) {
    policy_at(row).backward(read_features(actions, row), columns.d_log_probs[row],
                            -ent_coef * weights[row], features(tiles.d_policy, row),
                            features(tiles.d_log_std, row));
  }
}

template <class T>
void value_loss(const PpoBatch<T>& batch, Rows rows, const PpoTiles<T> tiles,
                const Column<T>& weights, PpoSums& sums) {
  const bool clip = batch.old_values;
  const Field<T> returns(batch.returns, rows), old_values(batch.old_values, clip ? rows : Rows{});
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

// Each row's share of the minibatch.
template <class T>
FASTRL_INLINE void row_shares(const PpoBatch<T>& batch, const PpoScale& scale, Rows rows,
                              Column<T>& weights) {
  if (batch.weights) {
    rows_to_tile(batch.weights, 1, 1, rows, weights.values);
    for (Index r = 0; r < rows.count; ++r) weights.values[r] *= scale.inverse_weight;
  } else {
    for (T& weight : weights.values) weight = T(scale.inverse_weight);
    for (Index r = rows.count; r < kTileRows; ++r) weights.values[r] = 0;
  }
}

template <class T>
void ppo_tile(const PpoBatch<T>& batch, const PpoScale& scale, Rows rows, const PpoTiles<T>& tiles,
              PpoSums& sums) {
  Column<T> weights;
  row_shares(batch, scale, rows, weights);
  if (batch.classes) categorical_loss(batch, scale, rows, tiles, weights, sums);
  if (batch.actions) gaussian_loss(batch, scale, rows, tiles, weights, sums);
  if (batch.returns) value_loss(batch, rows, tiles, weights, sums);
  if (!batch.weights && rows.count % kLanesOf<T> == 0) return;
  clear_unweighted_rows(tiles.d_policy, batch.action_size, rows.count, weights);
  if (batch.actions) clear_unweighted_rows(tiles.d_log_std, batch.action_size, rows.count, weights);
}

}  // namespace fastrl::FASTRL_ISA
