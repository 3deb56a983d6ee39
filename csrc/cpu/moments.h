#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/kernels.h"

namespace fastrl {

// The mean and population variance of each column of all rows seen so far. The count is a double,
// which is exact up to 2^53.
struct Moments {
  Index width;
  double *count, *mean, *variance;
};

// Two passes over the new rows, then the pairwise merge of Chan, Golub and LeVeque (1979).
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
    const double shift = mean[i] - moments.mean[i];
    const double spread = std::max(squares[i] - sums[i] * sums[i] / added, 0.0);
    moments.variance[i] =
        (moments.variance[i] * seen + spread + shift * shift * (seen * added / total)) / total;
    moments.mean[i] += shift * (added / total);
  }
  *moments.count = total;
}

}  // namespace fastrl
