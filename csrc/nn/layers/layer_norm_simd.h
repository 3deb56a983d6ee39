// Layer normalisation on one tile. Samples lie along the lanes, so a sample's mean and variance
// need no sum across lanes.
#pragma once

#include "core/tile.h"

namespace fastrl::FASTRL_ISA {

// The mean of term(i) over a sample's features. Four partial sums hide the addition's latency.
template <class Term>
FASTRL_INLINE Floats mean_over_features(Index size, const Term& term) {
  Floats sums[4]{};
  Index i = 0;
  for (; i + 4 <= size; i += 4) {
    sums[0] += term(i);
    sums[1] += term(i + 1);
    sums[2] += term(i + 2);
    sums[3] += term(i + 3);
  }
  for (; i < size; ++i) sums[0] += term(i);
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) / float(size);
}

FASTRL_INLINE float entry_or(const float* values, Index i, float absent) {
  return values ? values[i] : absent;
}

inline void layer_norm_forward(const LayerNormTile& shared) {
  const LayerNormTile layer = shared;
  for (Index row = 0; row < layer.count; row += kLanes) {
    const auto x = read_features(layer.x, row);
    const auto y = features(layer.y, row), normalized = features(layer.normalized, row);
    // Measuring from the first feature keeps the precision when the mean dwarfs the deviations.
    const Floats origin = x[0];
    const Floats mean = mean_over_features(layer.size, [&](Index i) { return x[i] - origin; });
    const Floats variance = mean_over_features(layer.size, [&](Index i) {
      const Floats deviation = (x[i] - origin) - mean;
      return deviation * deviation;
    });
    const Floats inverse_std = 1.0f / math::sqrt(variance + layer.epsilon);
    store(layer.inverse_std + row, inverse_std);
    for (Index i = 0; i < layer.size; ++i) {
      const Floats value = ((x[i] - origin) - mean) * inverse_std;
      normalized[i] = value;
      y[i] = value * entry_or(layer.gain, i, 1) + entry_or(layer.bias, i, 0);
    }
  }
}

// The Jacobian of the normalisation is symmetric, so the backward pass and the tangent both use
// this. It calls write(i, the Jacobian times `change` at feature i).
template <class Change, class Write>
FASTRL_INLINE void through_normalization(const LayerNormTile& layer, Index row,
                                         const Change& change, const Write& write) {
  const auto normalized = read_features(layer.normalized, row);
  const Floats mean = mean_over_features(layer.size, change);
  const Floats along =
      mean_over_features(layer.size, [&](Index i) { return change(i) * normalized[i]; });
  const Floats inverse_std = load(layer.inverse_std + row);
  for (Index i = 0; i < layer.size; ++i) {
    write(i, (change(i) - mean - normalized[i] * along) * inverse_std);
  }
}

inline void layer_norm_backward(const LayerNormTile& shared, const LayerNormGradients& gradients) {
  const LayerNormTile layer = shared;
  const LayerNormGradients g = gradients;
  for (Index i = 0; (g.d_gain || g.d_bias) && i < layer.size; ++i) {
    Floats of_gain{}, of_bias{};
    for (Index at = i * kTileStride, end = at + layer.count; at < end; at += kLanes) {
      of_gain += load(g.d_y + at) * load(layer.normalized + at);
      of_bias += load(g.d_y + at);
    }
    if (g.d_gain) g.d_gain[i] = sum_lanes<float>(of_gain) + (g.add_to_parameters ? g.d_gain[i] : 0);
    if (g.d_bias) g.d_bias[i] = sum_lanes<float>(of_bias) + (g.add_to_parameters ? g.d_bias[i] : 0);
  }
  for (Index row = 0; g.d_x && row < layer.count; row += kLanes) {
    const auto d_y = read_features(g.d_y, row);
    const auto d_x = features(g.d_x, row);
    through_normalization(
        layer, row, [&](Index i) { return d_y[i] * entry_or(layer.gain, i, 1); },
        [&](Index i, Floats value) { d_x[i] = g.add_to_x ? d_x[i] + value : value; });
  }
}

inline void layer_norm_tangent(const LayerNormTile& layer, const Tangents& d) {
  for (Index row = 0; row < layer.count; row += kLanes) {
    const auto normalized = read_features(layer.normalized, row);
    const auto d_y = features(d.y, row);
    for (Index i = 0; i < layer.size; ++i) {
      d_y[i] = normalized[i] * entry_or(d.weights, i, 0) + entry_or(d.bias, i, 0);
    }
    if (!d.x) continue;
    const auto d_x = read_features(d.x, row);
    through_normalization(
        layer, row, [&](Index i) { return d_x[i]; },
        [&](Index i, Floats value) { d_y[i] += value * entry_or(layer.gain, i, 1); });
  }
}

}  // namespace fastrl::FASTRL_ISA
