// The quantile loss on one tile. Fused: the choice of the action's quantiles, the errors of all
// pairs of a quantile and a target, and the gradient.
#pragma once

#include "core/columns.h"
#include "ops/quantile_loss/quantile_loss_math.h"

namespace fastrl::FASTRL_ISA {

// The targets are transposed this many at a time, which keeps them in the first-level cache.
constexpr Index kTargetsAtOnce = 50;

// Adds each pair's loss to `losses`, its derivative by the error to `slopes`, and each target to
// `target_sums`.
inline void add_quantile_pairs(const QuantileTargets& t, Rows rows, const float* quantiles,
                               float* slopes, Column<float>& losses, Column<float>& target_sums) {
  const Floats limit = broadcast(t.huber_limit);
  alignas(64) float tile[kTargetsAtOnce * kTileStride];
  for (Index first = 0; first < t.targets; first += kTargetsAtOnce) {
    const Index width = least(kTargetsAtOnce, t.targets - first);
    rows_to_tile(t.returns + first, t.targets, width, rows, tile);
    for (Index row = 0; row < rows.count; row += kLanes) {
      const auto targets = read_features(tile, row);
      for (Index j = 0; j < width; ++j) target_sums.set(row, target_sums[row] + targets[j]);
      for (Index i = 0; i < t.quantiles; ++i) {
        const Floats level = broadcast((float(i) + 0.5f) / float(t.quantiles));
        const Floats quantile = read_features(quantiles, row)[i];
        Floats loss{}, slope{};
        for (Index j = 0; j < width; ++j) {
          const auto pair = math::quantile_huber(targets[j] - quantile, level, limit);
          loss += pair.loss;
          slope += pair.d_error;
        }
        losses.set(row, losses[row] + loss);
        features(slopes, row)[i] += slope;
      }
    }
  }
}

// Writes `d_values`, and adds to `sums`. `scratch` is two tiles of `t.quantiles` features.
inline void quantile_tile(const QuantileTargets& t, double sample_weight, Rows rows,
                          const float* values, float* d_values, float* scratch,
                          QuantileSums& sums) {
  float *quantiles = scratch, *slopes = scratch + t.quantiles * kTileStride;
  Column<float> actions{}, weights{}, q_sums{}, losses{}, target_sums{};
  for (Index r = 0; r < rows.count; ++r) {
    actions.values[r] = t.chosen ? float(t.chosen[rows[r]]) : 0.0f;
    weights.values[r] = t.weights ? t.weights[rows[r]] : 1.0f;
  }
  for (Index row = 0; row < rows.count; row += kLanes) {
    const auto all = read_features(values, row);
    for (Index i = 0; i < t.quantiles; ++i) {
      Floats taken{};
      for (Index a = 0; a < t.actions; ++a) {
        taken = actions[row] == float(a) ? all[i * t.actions + a] : taken;
      }
      features(quantiles, row)[i] = taken;
      features(slopes, row)[i] = Floats{};
      q_sums.set(row, q_sums[row] + taken);
    }
  }

  add_quantile_pairs(t, rows, quantiles, slopes, losses, target_sums);

  const double scale = t.coefficient * sample_weight / t.targets;
  for (Index row = 0; row < rows.count; row += kLanes) {
    // The lanes past the last sample have no weight, and may hold anything.
    const Floats weight = weights[row];
    for (Index i = 0; i < t.quantiles; ++i) {
      const Floats slope = features(slopes, row)[i];
      const Floats gradient = weight != 0.0f ? float(-scale) * weight * slope : Floats{};
      for (Index a = 0; a < t.actions; ++a) {
        features(d_values, row)[i * t.actions + a] = actions[row] == float(a) ? gradient : Floats{};
      }
    }
  }
  for (Index r = 0; r < rows.count; ++r) {
    const float q = q_sums.values[r] / float(t.quantiles);
    const float error = target_sums.values[r] / float(t.targets) - q;
    sums.loss += scale * weights.values[r] * losses.values[r];
    sums.squared_error += sample_weight * error * error;
    sums.q += sample_weight * q;
    if (t.errors) t.errors[rows[r]] = error < 0 ? -error : error;
  }
}

}  // namespace fastrl::FASTRL_ISA
