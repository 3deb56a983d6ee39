// Elementary functions of a `V`: one float or double, or a vector of them. All pass NaN through.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/common.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace fastrl::math {

template <class V, bool = std::is_arithmetic_v<V>>
struct LaneOf {
  using type = V;
};
template <class V>
struct LaneOf<V, false> {
  using type = std::decay_t<decltype(std::declval<V>()[0])>;
};
template <class V>
using Lane = typename LaneOf<V>::type;

// True where the float approximations below replace the C library.
template <class V>
constexpr bool kIsFloatVector = std::is_same_v<Lane<V>, float> && !std::is_arithmetic_v<V>;

template <class V>
FASTRL_INLINE V constant(double value) {
  return Lane<V>(value) - V{};
}

template <class V, class Function>
FASTRL_INLINE V each_lane(V x, const Function& function) {
  if constexpr (std::is_arithmetic_v<V>) {
    return function(x);
  } else {
    for (unsigned lane = 0; lane < sizeof(V) / sizeof(Lane<V>); ++lane) x[lane] = function(x[lane]);
    return x;
  }
}

// NaN in x stays; NaN in the bound is ignored. These are exactly x86's max and min, which GCC
// does not see when the bound is a constant.
template <class V>
FASTRL_INLINE V at_least(V x, V bound) {
#ifdef __AVX2__
  if constexpr (kIsFloatVector<V> && sizeof(V) == 32) return _mm256_max_ps(bound, x);
#endif
#ifdef __AVX512F__
  if constexpr (kIsFloatVector<V> && sizeof(V) == 64) return _mm512_maskz_max_ps(0xFFFF, bound, x);
#endif
  return bound > x ? bound : x;
}
template <class V>
FASTRL_INLINE V at_most(V x, V bound) {
#ifdef __AVX2__
  if constexpr (kIsFloatVector<V> && sizeof(V) == 32) return _mm256_min_ps(bound, x);
#endif
#ifdef __AVX512F__
  if constexpr (kIsFloatVector<V> && sizeof(V) == 64) return _mm512_maskz_min_ps(0xFFFF, bound, x);
#endif
  return bound < x ? bound : x;
}
template <class V>
FASTRL_INLINE V clamp(V x, double low, double high) {
  return at_most(at_least(x, constant<V>(low)), constant<V>(high));
}

// Horner's rule, lowest coefficient first.
template <class V, class... Rest>
FASTRL_INLINE V polynomial(V x, double first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return constant<V>(first);
  } else {
    return polynomial(x, rest...) * x + Lane<V>(first);
  }
}

template <class V>
struct BitsOf {
  typedef std::uint32_t type __attribute__((vector_size(sizeof(V))));
};

// e^x = power * (1 + excess), where power is 2^n and the excess is a Taylor series in x - n ln 2.
template <class V>
FASTRL_INLINE void split_exp(V x, V& power, V& excess) {
  using Bits = typename BitsOf<V>::type;
  x = clamp(x, -88.0, 89.0);  // The ends give powers of exactly 0 and infinity.
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits; 127 is the exponent bias.
  const float rounder = 0x1.8p23f + 127;
  const V shifted = x * 1.44269504f + rounder;
  const V n = shifted - rounder;
  const V rest = x - n * 0.693145751953125f - n * 1.42860682e-6f;  // ln 2 in two parts
  power = (V)((Bits)shifted << 23);
  // In pairs of terms (Estrin's scheme), which halves the latency.
  const V square = rest * rest;
  const V low = polynomial(rest, 1 / 2.0, 1 / 6.0), middle = polynomial(rest, 1 / 24.0, 1 / 120.0);
  const V high = polynomial(rest, 1 / 720.0, 1 / 5040.0);
  excess = (rest + square * low) + square * square * (middle + square * high);
}

template <class V>
FASTRL_INLINE V exp(V x) {
  if constexpr (kIsFloatVector<V>) {
    V power, excess;
    split_exp(x, power, excess);
    return power * (excess + 1.0f);
  } else {
    return each_lane(x, [](auto lane) { return std::exp(lane); });
  }
}

template <class V>
FASTRL_INLINE V expm1(V x) {
  if constexpr (kIsFloatVector<V>) {
    V power, excess;
    split_exp(x, power, excess);
    return power == 1.0f ? excess : power * (excess + 1.0f) - 1.0f;
  } else {
    return each_lane(x, [](auto lane) { return std::expm1(lane); });
  }
}

// For positive, normal, finite x, and NaN.
template <class V>
FASTRL_INLINE V log(V x) {
  if constexpr (kIsFloatVector<V>) {
    using Bits = typename BitsOf<V>::type;
    using Signed = decltype(x < x);
    // x = 2^n * m with m in [sqrt(1/2), sqrt(2)), and ln m = 2 atanh((m - 1) / (m + 1)).
    const Bits exponent = ((Bits)x - 0x3F3504F3u) & 0xFF800000u;
    const V m = (V)((Bits)x - exponent);
    const V n = __builtin_convertvector((Signed)exponent >> 23, V);
    const V s = (m - 1.0f) / (m + 1.0f);
    const V result =
        n * 0.693147181f + s * polynomial(s * s, 2.0, 2 / 3.0, 2 / 5.0, 2 / 7.0, 2 / 9.0);
    return x == x ? result : x;
  } else {
    return each_lane(x, [](auto lane) { return std::log(lane); });
  }
}

template <class V>
FASTRL_INLINE V tanh(V x) {
  if constexpr (kIsFloatVector<V>) {
    // A minimax rational fit on [0, 8]. Relative error in float arithmetic: under 4e-7.
    x = clamp(x, -8.0, 8.0);
    const V z = x * x;
    return x * polynomial(z, 1.0, 0.134467945, 0.0035743129, 2.1939115e-5, 1.52924482e-8) /
           polynomial(z, 1.0, 0.467801243, 0.0261748023, 3.4157178e-4, 8.54768928e-7);
  } else {
    return each_lane(x, [](auto lane) { return std::tanh(lane); });
  }
}

// Compiles to one instruction, given -fno-math-errno.
template <class V>
FASTRL_INLINE V sqrt(V x) {
  return each_lane(x, [](auto lane) { return std::sqrt(lane); });
}

}  // namespace fastrl::math
