// Running means and variances.
#pragma once

#include "core/common.h"

namespace fastrl {

// The mean and population variance of each column of all rows seen so far. The count is a double,
// which is exact up to 2^53.
struct Moments {
  Index width;
  double *count, *mean, *variance;
};

}  // namespace fastrl

namespace fastrl::math {

// This is added to a running variance before anything is divided by it.
constexpr double kVarianceEpsilon = 1e-8;

// The moments of some weighted values. `squares` is the weighted sum of their squared deviations
// from the mean.
struct Spread {
  double weight, mean, squares;
};

// The moments of the union of two sets of values (Chan, Golub and LeVeque 1979).
FASTRL_INLINE Spread pooled(const Spread& a, const Spread& b) {
  if (b.weight == 0) return a;
  const double total = a.weight + b.weight, shift = b.mean - a.mean;
  return {total, a.mean + shift * (b.weight / total),
          a.squares + b.squares + shift * shift * (a.weight * b.weight / total)};
}

// `seen` is the count before the values that are added.
FASTRL_INLINE void add_to_column(const Moments& moments, Index column, double seen,
                                 const Spread& added) {
  const Spread all = pooled({seen, moments.mean[column], moments.variance[column] * seen}, added);
  moments.mean[column] = all.mean;
  moments.variance[column] = all.squares / all.weight;
}

}  // namespace fastrl::math
