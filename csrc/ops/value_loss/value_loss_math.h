// A critic's loss: the mean squared error between its values and their targets.
#pragma once

#include "math/elementary.h"

namespace fastrl {

// The tensors are [samples, size], and the loss is the mean over both axes.
template <class T>
struct ValueTargets {
  Index size = 1;
  const T* returns = nullptr;
  const T* old_values = nullptr;  // If set, each value is held within clip_range of its old one.
  double clip_range = 0, coefficient = 0;
};

}  // namespace fastrl

namespace fastrl::math {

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
