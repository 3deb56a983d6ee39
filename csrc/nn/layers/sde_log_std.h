// The log standard deviation of gSDE's noise (Raffin et al. 2021), for the features x:
//   y[j] = log(sum_i x[i]^2 std[i, j]^2 + epsilon) / 2,    std = exp(log_std), or expln(log_std)
// The sum is a dense layer on the squared features, whose weights are the variances.
#pragma once

#include <algorithm>
#include <cmath>

#include "nn/layer.h"

namespace fastrl {

class SdeLogStd final : public TileLayer {
 public:
  // `log_std` is [features, size]. Without `learns_features`, the features get no gradient.
  SdeLogStd(Source source, Index size, Weights log_std, bool uses_expln, bool learns_features)
      : x_(source), uses_expln_(uses_expln), learns_features_(learns_features) {
    sources = {source};
    weights = {log_std};
    outputs = size;
  }

  // It saves the outputs' derivative with respect to the sum, and the squared features.
  Index features() const override { return 2 * outputs + x_.size; }
  Index scratch_size(Index) const override {
    return 3 * matrix_size() + dense_scratch_size(x_.size, outputs);
  }

 private:
  // Three matrices of [outputs, features] in the scratch memory.
  struct Variances {
    float *values, *derivatives, *changes;
    float* rest_of_scratch;
  };

  Index matrix_size() const { return round_up(x_.size * outputs, kMaxLanes); }
  float* derivatives(TileMemory tile) const { return tile.values + at + outputs * kTileStride; }
  Index squares_at() const { return at + 2 * outputs * kTileStride; }

  // Calls visit(an entry's index in `log_std`, its index in the transposed matrices).
  template <class Visit>
  void each_weight(const Visit& visit) const {
    for (Index i = 0; i < x_.size; ++i) {
      for (Index j = 0; j < outputs; ++j) visit(i * outputs + j, j * x_.size + i);
    }
  }

  Variances variances(const Workspace& work) const {
    const Index size = matrix_size();
    const Variances found{work.scratch, work.scratch + size, work.scratch + 2 * size,
                          work.scratch + 3 * size};
    each_weight([&](Index stored, Index entry) {
      const float log_std = weights[0].values[stored];
      const bool is_logarithmic = uses_expln_ && log_std > 0;
      const float deviation = is_logarithmic ? std::log1p(log_std) + 1 : std::exp(log_std);
      const float slope = is_logarithmic ? 1 / (1 + log_std) : deviation;
      found.values[entry] = deviation * deviation;
      found.derivatives[entry] = 2 * deviation * slope;
    });
    return found;
  }

  DenseTile sum_on(TileMemory tile, const Variances& variance) const {
    return {x_.size,
            outputs,
            tile.count,
            Activation::kNone,
            variance.values,
            nullptr,
            tile.values + squares_at(),
            tile.values + at};
  }

  void forward_tile(const Workspace& work, TileMemory tile) const override {
    const float* const x = tile.values + x_.at;
    float* const y = tile.values + at;
    work.simd.multiply_tiles(x_.size, tile.count, x, x, tile.values + squares_at(), false);
    work.simd.dense_forward(sum_on(tile, variances(work)));
    work.simd.elementwise_forward(Function::kLogOfRoot, kEpsilon, outputs, tile.count, y, y,
                                  derivatives(tile));
  }

  void backward_tile(const Workspace& work, TileMemory tile,
                     const Backward& wanted) const override {
    const Kernels& simd = work.simd;
    const SourceGradient of_x = wanted.sources[0];
    const bool needs_d_x = of_x.first < x_.size, reaches_x = needs_d_x && learns_features_;
    float *const d_y = tile.gradients + at, *const d_squares = tile.gradients + squares_at();
    float *const d_x = tile.gradients + x_.at, *d_log_std = weights[0].part_of(wanted.d_parameters);
    const Variances variance = variances(work);

    simd.multiply_tiles(outputs, tile.count, derivatives(tile), d_y, d_y, false);
    simd.dense_backward(sum_on(tile, variance), {d_y, false, d_log_std ? variance.changes : nullptr,
                                                 nullptr, false, d_squares, reaches_x ? 0 : x_.size,
                                                 false, false, variance.rest_of_scratch});
    if (d_log_std) {
      each_weight([&](Index stored, Index entry) {
        const float earlier = wanted.add_to_parameters ? d_log_std[stored] : 0;
        d_log_std[stored] = earlier + variance.changes[entry] * variance.derivatives[entry];
      });
    }
    if (reaches_x) {
      simd.scale_into_tile(x_.size, tile.count, 2, d_squares, d_squares, false);
      simd.multiply_tiles(x_.size, tile.count, tile.values + x_.at, d_squares, d_x, of_x.add);
    } else if (needs_d_x && !of_x.add) {
      std::fill_n(d_x, x_.size * kTileStride, 0.0f);  // The features' other readers add to this.
    }
  }

  void tangent_tile(const Workspace& work, TileMemory tile, const float* direction) const override {
    const Kernels& simd = work.simd;
    const float* const d_log_std = weights[0].part_of(direction);
    const float* const d_x = learns_features_ ? tangent_of(x_, tile) : nullptr;
    float *const d_y = tile.gradients + at, *const d_squares = tile.gradients + squares_at();
    const Variances variance = variances(work);

    if (d_log_std) {
      each_weight([&](Index stored, Index entry) {
        variance.changes[entry] = d_log_std[stored] * variance.derivatives[entry];
      });
    }
    if (d_x) {
      simd.multiply_tiles(x_.size, tile.count, tile.values + x_.at, d_x, d_squares, false);
      simd.scale_into_tile(x_.size, tile.count, 2, d_squares, d_squares, false);
    }
    simd.dense_tangent(sum_on(tile, variance), {d_log_std ? variance.changes : nullptr, nullptr,
                                                d_x ? d_squares : nullptr, d_y});
    simd.multiply_tiles(outputs, tile.count, derivatives(tile), d_y, d_y, false);
  }

  static constexpr float kEpsilon = 1e-6f;

  Source x_;
  bool uses_expln_, learns_features_;
};

}  // namespace fastrl
