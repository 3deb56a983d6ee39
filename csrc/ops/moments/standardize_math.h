// How the advantages of a minibatch are standardised, from their sums.
#pragma once

#include <cmath>

#include "core/common.h"

namespace fastrl::math {

// The sums of w, w^2, w (x - origin) and w (x - origin)^2, for weights w.
struct WeightedSums {
  double weight = 0, weight_squared = 0, value = 0, value_squared = 0;
};

// x becomes (x - mean) * scale.
struct Standardization {
  double mean = 0, scale = 1;
};

FASTRL_INLINE Standardization standardization(const WeightedSums& sums, double origin) {
  constexpr double kEpsilon = 1e-8;
  // The degrees of freedom: n - 1 for equal weights. A single sample has no std and is left as it
  // is.
  const double freedom = sums.weight - sums.weight_squared / sums.weight;
  if (!(freedom > 1e-12 * sums.weight)) return {};
  const double offset = sums.value / sums.weight;
  const double spread = sums.value_squared - offset * sums.value;
  return {origin + offset, 1 / (std::sqrt((spread < 0 ? 0 : spread) / freedom) + kEpsilon)};
}

}  // namespace fastrl::math
