// sin, cos and pow(x, 2) of doubles, with the very bits that NumPy gets from the C library. An
// unstable system doubles a last-bit difference every few steps, so nothing less keeps a whole
// episode the same as Gymnasium's.
//
// The SIMD code computes each value with extra precision. That value rounds to the C library's
// result unless it lies next to a rounding tie, so only those lanes call the library (Ziv 1991).
#pragma once

#include "math/lanes.h"

namespace fastrl::envs {
namespace libm {

// How near to a tie glibc was seen to round the wrong way, relative to the value, in 20 million
// trials of each function.
constexpr double kTrigDoubt = 0.03 * 0x1p-53, kPowDoubt = 0.01 * 0x1p-53;

// A double-double: the unevaluated sum of two doubles, which has the precision of both.
template <class V>
struct Sum {
  V head, tail;
};

// Dekker's (1971) exact product.
template <class V>
FASTRL_INLINE constexpr Sum<V> product(V a, V b) {
  const V a_big = a * (0x1p27 + 1), b_big = b * (0x1p27 + 1);
  const V a_high = a_big - (a_big - a), b_high = b_big - (b_big - b);
  const V a_low = a - a_high, b_low = b - b_high, head = a * b;
  return {head, ((a_high * b_high - head) + a_high * b_low + a_low * b_high) + a_low * b_low};
}

// Rounds to a multiple of 2^-26. Products of two such numbers, and sums of those, are exact.
template <class V>
FASTRL_INLINE constexpr V coarse(V x) {
  return (x + 0x1.8p26) - 0x1.8p26;
}

// The sine at each of 256 nodes around the circle, with a coarse head. The cosine is 64 further on.
struct SineTable {
  static constexpr int kNodes = 256, kQuarter = kNodes / 4;
  Sum<double> nodes[kNodes + kQuarter] = {};

  // By sin((k + 1) h) = 2 cos(h) sin(k h) - sin((k - 1) h).
  constexpr SineTable() {
    constexpr Sum<double> twice_cosine{0x1.ffd886084cd0dp0, -0x1.1354d4556e4cbp-54};
    Sum<double> before{0, 0}, now{0x1.92155f7a3667ep-6, -0x1.b1d63091a0130p-64};
    for (int k = 1; k <= kQuarter; ++k) {
      const Sum<double> node{coarse(now.head), (now.head - coarse(now.head)) + now.tail};
      nodes[k] = nodes[2 * kQuarter - k] = nodes[(kNodes + k) % (kNodes + kQuarter)] = node;
      nodes[2 * kQuarter + k] = nodes[kNodes - k] = {-node.head, -node.tail};
      const Sum<double> scaled = product(twice_cosine.head, now.head);
      const double head = scaled.head - before.head;
      const double tail = ((scaled.head - head) - before.head) + scaled.tail - before.tail +
                          twice_cosine.head * now.tail + twice_cosine.tail * now.head;
      before = now, now = {head + tail, tail - ((head + tail) - head)};
    }
    nodes[0] = {0, 0};
  }
};
inline constexpr SineTable kSines;

template <class V, class Exact>
FASTRL_INLINE V round_as(const Exact& exact, V x, Sum<V> value, V doubt) {
  V rounded = value.head + (value.tail + doubt);
  const auto unsure = rounded != value.head + (value.tail - doubt);
  if (__builtin_expect(math::any(unsure), 0)) {
    for (int lane = 0; lane < math::kWidth<V>; ++lane) {
      if (unsure[lane]) rounded[lane] = exact(x[lane]);
    }
  }
  return rounded;
}

// An angle as the nearest node and the rest.
template <class V>
struct Angle {
  V x, rest, coarse_rest, fine_rest, sine_excess, cosine_excess, far_doubt;
  Sum<V> sine, cosine;

  FASTRL_INLINE explicit Angle(V angle) : x(angle), sine{}, cosine{} {
    const V shifted = x * 40.74366543152521 + 0x1.8p52, count = shifted - 0x1.8p52;
    const auto bits = (math::Lanes<std::uint64_t, sizeof(V)>)shifted;
    for (int lane = 0; lane < math::kWidth<V>; ++lane) {
      const Sum<double>* node = kSines.nodes + bits[lane] % SineTable::kNodes;
      sine.head[lane] = node->head, sine.tail[lane] = node->tail;
      node += SineTable::kQuarter;
      cosine.head[lane] = node->head, cosine.tail[lane] = node->tail;
    }
    // The nodes' spacing in two parts. Multiples of the first are exact up to an angle of 25,000.
    const V near = x - count * 0x1.921fb544p-6, correction = count * 0x1.0b4611a626331p-40;
    rest = near - correction, coarse_rest = coarse(rest);
    fine_rest = (near - coarse_rest) - correction;
    const V z = rest * rest;
    sine_excess = rest * z * math::polynomial(z, -1 / 6.0, 1 / 120.0, -1 / 5040.0);
    cosine_excess = z * math::polynomial(z, -1 / 2.0, 1 / 24.0, -1 / 720.0);
    far_doubt = math::abs(x) < 25000.0 ? math::constant<V>(1e-22) : math::constant<V>(1e300);
  }

  // Evaluates the sinusoid that has this value and derivative at the node.
  template <class Exact>
  FASTRL_INLINE V wave(Sum<V> value, Sum<V> slope, const Exact& exact) const {
    const V head = value.head + slope.head * coarse_rest;
    const V tail =
        (value.tail + slope.tail * rest + slope.head * fine_rest) +
        ((slope.head + slope.tail) * sine_excess + (value.head + value.tail) * cosine_excess);
    return round_as(exact, x, {head, tail}, math::abs(head) * kTrigDoubt + far_doubt);
  }
  FASTRL_INLINE V sin() const {
    return wave(sine, cosine, [](double a) { return ::sin(a); });
  }
  FASTRL_INLINE V cos() const {
    return wave(cosine, {-sine.head, -sine.tail}, [](double a) { return ::cos(a); });
  }
};

}  // namespace libm

template <class V>
FASTRL_INLINE V sin(V x) {
  if constexpr (std::is_arithmetic_v<V>) {
    return ::sin(x);
  } else {
    return libm::Angle<V>(x).sin();
  }
}

template <class V>
FASTRL_INLINE V cos(V x) {
  if constexpr (std::is_arithmetic_v<V>) {
    return ::cos(x);
  } else {
    return libm::Angle<V>(x).cos();
  }
}

template <class V>
struct SineCosine {
  V sine, cosine;
};

template <class V>
FASTRL_INLINE SineCosine<V> sin_cos(V x) {
  if constexpr (std::is_arithmetic_v<V>) {
    return {::sin(x), ::cos(x)};
  } else {
    const libm::Angle<V> angle(x);
    return {angle.sin(), angle.cos()};
  }
}

// Python's `x**2`, which is not always x * x.
template <class V>
FASTRL_INLINE V squared(V x) {
  if constexpr (std::is_arithmetic_v<V>) {
    return ::pow(x, 2.0);
  } else {
    const libm::Sum<V> square = libm::product(x, x);
    return libm::round_as([](double a) { return ::pow(a, 2.0); }, x, square,
                          square.head * libm::kPowDoubt);
  }
}

}  // namespace fastrl::envs
