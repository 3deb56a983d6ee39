// One step of the reverse scan y[t] = a[t] + b[t] * y[t + 1]. An episode's end is handled by a
// select rather than a multiplication by zero, so a NaN cannot cross from one episode into another.
#pragma once

#include "core/common.h"

namespace fastrl {

// Time-major [steps, width] arrays. A plain discounted sum has no `values` or `returns`, and at
// most the `terminated` flags.
template <class T>
struct Scan {
  Index steps, width;
  const T *rewards, *values, *next_values;
  const Flag *terminated, *truncated;
  T gamma, decay;
  T *sums, *returns;
  const T* factors;  // If set, a sum without flags uses these per-step factors in place of `decay`.
};

}  // namespace fastrl

namespace fastrl::math {

template <class V, class M>
FASTRL_INLINE V scan_step(V term, V decay, M cut, V later) {
  return cut ? term : term + decay * later;
}

// r + gamma * V(next) - V. A termination removes the bootstrap; a truncation does not.
template <class V, class M>
FASTRL_INLINE V td_error(V reward, V value, V next_value, M terminated, V gamma) {
  return scan_step(reward - value, gamma, terminated, next_value);
}

}  // namespace fastrl::math
