#pragma once

#include "math/elementary.h"

namespace fastrl {

enum class Activation { kNone, kTanh, kRelu, kElu };

namespace math {

template <Activation Kind, class V>
FASTRL_INLINE V activate(V x) {
  if constexpr (Kind == Activation::kTanh) return tanh(x);
  if constexpr (Kind == Activation::kRelu) return at_least(x, V{});
  if constexpr (Kind == Activation::kElu) return x > V{} ? x : expm1(x);
  return x;
}

// Carries `gradient` back through the activation whose output was y.
template <Activation Kind, class V>
FASTRL_INLINE V activation_gradient(V y, V gradient) {
  if constexpr (Kind == Activation::kTanh) return gradient * (Lane<V>(1) - y * y);
  if constexpr (Kind == Activation::kRelu) return y > V{} ? gradient : V{};
  if constexpr (Kind == Activation::kElu) return y > V{} ? gradient : gradient * (y + Lane<V>(1));
  return gradient;
}

}  // namespace math
}  // namespace fastrl
