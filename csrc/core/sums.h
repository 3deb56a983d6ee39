// Reductions, accumulated in double precision.
#pragma once

#include "core/kernels.h"
#include "core/simd.h"

namespace fastrl::FASTRL_ISA {

template <class T>
void sum_tile(const T* tile, Index width, Index count, double* sums) {
  for (Index i = 0; i < width; ++i) {
    Vec<T> sum{};
    for (Index row = 0; row < count; row += kLanesOf<T>) sum += load(tile + i * kTileStride + row);
    sums[i] += sum_lanes<T>(sum);
  }
}

template <class T>
WeightedSums weighted_sums(const T* values, const T* weights, Rows rows, double origin) {
  WeightedSums sums;
  Index r = 0;
  if (!weights && !rows.indices) {
    constexpr Index lanes = kLanesOf<double>, chains = 4;
    Doubles sum[chains]{}, squares[chains]{};
    for (; r + chains * lanes <= rows.count; r += chains * lanes) {
      for (Index i = 0; i < chains; ++i) {
        const Doubles value = load_doubles(values + rows.first + r + i * lanes) - origin;
        sum[i] += value;
        squares[i] += value * value;
      }
    }
    sums = {double(r), double(r), sum_lanes<double>(sum[0] + sum[1] + sum[2] + sum[3]),
            sum_lanes<double>(squares[0] + squares[1] + squares[2] + squares[3])};
  }
  for (; r < rows.count; ++r) {
    const double weight = weights ? weights[rows[r]] : 1, value = values[rows[r]] - origin;
    if (weight == 0) continue;
    sums.weight += weight;
    sums.weight_squared += weight * weight;
    sums.value += weight * value;
    sums.value_squared += weight * value * value;
  }
  return sums;
}

template <class T>
void column_sums(const T* table, Index width, Rows rows, const double* __restrict origin,
                 double* __restrict sums, double* __restrict squares) {
  for (Index r = 0; r < rows.count; ++r) {
    const T* row = table + rows[r] * width;
    for (Index i = 0; i < width; ++i) {
      const double value = row[i] - origin[i];
      sums[i] += value;
      squares[i] += value * value;
    }
  }
}

inline double sum_squares(const float* values, Index size) {
  return weighted_sums<float>(values, nullptr, {nullptr, 0, size}, 0).value_squared;
}

inline void add(float* __restrict target, const float* __restrict source, Index size) {
  for (Index i = 0; i < size; ++i) target[i] += source[i];
}

}  // namespace fastrl::FASTRL_ISA
