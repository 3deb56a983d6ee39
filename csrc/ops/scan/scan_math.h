// One step of the reverse scan y[t] = a[t] + b[t] * y[t + 1]. Episode ends select rather than
// multiply by zero, so a NaN on the far side of one stays there.
#pragma once

#include "core/common.h"

namespace fastrl {

// Time-major [steps, width] arrays. A discounted sum has no values and no returns, and only
// `terminated`, if any flags.
template <class T>
struct Scan {
  Index steps, width;
  const T *rewards, *values, *next_values;
  const Flag *terminated, *truncated;
  T gamma, decay;
  T *sums, *returns;
  const T* factors;  // If set, a sum without flags has these in place of its decay.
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
