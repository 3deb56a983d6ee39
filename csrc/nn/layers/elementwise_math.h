// The functions of an `Elementwise` layer, each with its derivative.
#pragma once

#include "math/lanes.h"

namespace fastrl {

// Some take a coefficient c. It is ELU's alpha, and leaky ReLU's slope below zero. Hard tanh clips
// to plus or minus c, and the last function is log(sqrt(x + c)).
enum class Function {
  kTanh,
  kSigmoid,
  kRelu,
  kLeakyRelu,
  kElu,
  kGelu,
  kTanhGelu,
  kSilu,
  kHardTanh,
  kLogOfRoot
};

namespace math {

template <class V>
FASTRL_INLINE V sigmoid(V x) {
  return 1.0f / (1.0f + exp(-x));
}

// The standard normal distribution's CDF and density. The CDF is formula 7.1.26 of Abramowitz and
// Stegun, whose absolute error is under 1e-7.
template <class V>
FASTRL_INLINE V normal_cdf(V x, V& density) {
  constexpr float kRootHalf = 0.70710678f, kInverseRootTwoPi = 0.39894228f;
  const V bell = exp(-0.5f * x * x), t = 1.0f / (1.0f + 0.3275911f * kRootHalf * abs(x));
  const V tail = bell * t *
                 polynomial(t, 0.254829592 / 2, -0.284496736 / 2, 1.421413741 / 2, -1.453152027 / 2,
                            1.061405429 / 2);
  density = kInverseRootTwoPi * bell;
  return x > 0.0f ? 1.0f - tail : tail;
}

template <Function Kind, class V>
FASTRL_INLINE V with_derivative(V x, float coefficient, V& derivative) {
  const V one = constant<V>(1);
  if constexpr (Kind == Function::kTanh) {
    const V y = tanh(x);
    derivative = 1.0f - y * y;
    return y;
  } else if constexpr (Kind == Function::kSigmoid) {
    const V y = sigmoid(x);
    derivative = y * (1.0f - y);
    return y;
  } else if constexpr (Kind == Function::kRelu) {
    derivative = x > 0.0f ? one : V{};
    return at_least(x, V{});
  } else if constexpr (Kind == Function::kLeakyRelu) {
    derivative = x > 0.0f ? one : one * coefficient;
    return x * derivative;
  } else if constexpr (Kind == Function::kElu) {
    const V below = coefficient * expm1(x);
    derivative = x > 0.0f ? one : below + coefficient;
    return x > 0.0f ? x : below;
  } else if constexpr (Kind == Function::kGelu) {
    V density;
    const V cdf = normal_cdf(x, density);
    derivative = cdf + x * density;
    return x * cdf;
  } else if constexpr (Kind == Function::kTanhGelu) {
    // (1 + tanh(u)) / 2 is sigmoid(2 u), which keeps its precision far below zero.
    constexpr float kLinear = 2 * 0.79788456f, kCubic = kLinear * 0.044715f;
    const V square = at_most(x * x, constant<V>(1e4));  // The gate is 0 or 1 long before this.
    const V gate = sigmoid(x * (kLinear + kCubic * square));
    derivative = gate + gate * (1.0f - gate) * x * (kLinear + 3 * kCubic * square);
    return x * gate;
  } else if constexpr (Kind == Function::kHardTanh) {
    derivative = abs(x) < coefficient ? one : V{};
    return clamp(x, -coefficient, coefficient);
  } else if constexpr (Kind == Function::kLogOfRoot) {
    derivative = 0.5f / (x + coefficient);
    return 0.5f * log(x + coefficient);
  } else {
    const V gate = sigmoid(x);
    derivative = gate + gate * (1.0f - gate) * x;
    return x * gate;
  }
}

}  // namespace math
}  // namespace fastrl
