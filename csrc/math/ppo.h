// The terms of PPO's loss (Schulman et al. 2017) for one row, each with its derivative.
#pragma once

#include "math/elementary.h"

namespace fastrl::math {

template <class V>
struct Surrogate {
  V loss, d_log_prob, approx_kl, clipped;
};

// -min(r A, clip(r, 1 - e, 1 + e) A) for r = exp(log_ratio). The KL estimate is r - 1 - log r.
template <class V>
FASTRL_INLINE Surrogate<V> clipped_surrogate(V log_ratio, V advantage, V clip_range) {
  const V one = constant<V>(1), excess = expm1(log_ratio);
  const V bounded_excess = at_most(at_least(excess, -clip_range), clip_range);
  const V plain = (one + excess) * advantage, bounded = (one + bounded_excess) * advantage;
  return {-at_most(plain, bounded), bounded < plain ? V{} : -plain, excess - log_ratio,
          bounded_excess != excess ? one : V{}};
}

template <class V>
struct ValueError {
  V loss, d_value;
};

template <class V>
FASTRL_INLINE ValueError<V> squared_error(V value, V target) {
  const V error = value - target;
  return {error * error, error + error};
}

// The squared error of a value that is held within clip_range of the old one.
template <class V>
FASTRL_INLINE ValueError<V> clipped_squared_error(V value, V target, V old_value, V clip_range) {
  const V change = value - old_value;
  const V bounded = at_most(at_least(change, -clip_range), clip_range);
  const ValueError<V> error = squared_error(old_value + bounded, target);
  return {error.loss, ((change < bounded) | (change > bounded)) ? V{} : error.d_value};
}

}  // namespace fastrl::math
