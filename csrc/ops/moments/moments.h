#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/kernels.h"
#include "ops/moments/moments_math.h"

namespace fastrl {

// Adds rows to the running mean and variance of each column, on the CPU. Two passes measure the new
// rows, whose moments are then pooled with the earlier ones.
template <class T>
void update_moments(const Moments& moments, const T* table, Rows rows) {
  if (rows.count == 0) return;
  const Index width = moments.width;
  const double added = double(rows.count), seen = *moments.count, total = seen + added;
  std::vector<double> mean(table + rows[0] * width, table + (rows[0] + 1) * width);
  std::vector<double> sums, squares;
  for (int pass = 0; pass < 2; ++pass) {
    sums.assign(width, 0);
    squares.assign(width, 0);
    typed_kernels<T>().column_sums(table, width, rows, mean.data(), sums.data(), squares.data());
    for (Index i = 0; i < width; ++i) {
      require(std::isfinite(squares[i]), "column ", i, " holds NaN or an infinite value");
      mean[i] += sums[i] / added;
    }
  }
  for (Index i = 0; i < width; ++i) {
    const double squared_deviations = std::max(squares[i] - sums[i] * sums[i] / added, 0.0);
    math::add_to_column(moments, i, seen, {added, mean[i], squared_deviations});
  }
  *moments.count = total;
}

}  // namespace fastrl
