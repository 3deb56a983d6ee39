// The value loss on one tile. Fused: the gather of the targets, the error and its gradient.
#pragma once

#include "core/columns.h"
#include "ops/value_loss/value_loss_math.h"

namespace fastrl::FASTRL_ISA {

// Writes `d_values`, and adds the weighted squared errors to `error_sum`.
template <class T>
void value_loss(const ValueTargets<T>& targets, Rows rows, const Column<T>& weights,
                const T* values, T* d_values, double& error_sum) {
  const bool clip = targets.old_values;
  const Index size = targets.size;
  const Vec<T> clip_range = broadcast(T(targets.clip_range));
  const T coefficient = T(targets.coefficient / size);
  for (Index component = 0; component < size; ++component) {
    const Field<T> returns(targets.returns + component, rows, size);
    const Field<T> old_values(clip ? targets.old_values + component : nullptr, clip ? rows : Rows{},
                              size);
    WeightedTotal<T> loss;
    for (Index row = 0; row < rows.count; row += kLanesOf<T>) {
      const Index at = component * kTileStride + row;
      const Vec<T> weight = weights[row], value = load(values + at);
      const auto error =
          clip ? math::clipped_squared_error(value, returns[row], old_values[row], clip_range)
               : math::squared_error(value, returns[row]);
      loss.add(weight, error.loss);
      store(d_values + at, weight > T(0) ? coefficient * weight * error.d_value : Vec<T>{});
    }
    error_sum += loss.total() / size;
  }
}

inline void value_tile(const ValueTargets<float>& targets, double sample_weight, Rows rows,
                       const float* values, float* d_values, double& error_sum) {
  Column<float> weights;
  fill_weights(float(sample_weight), rows.count, weights);
  value_loss(targets, rows, weights, values, d_values, error_sum);
}

}  // namespace fastrl::FASTRL_ISA
