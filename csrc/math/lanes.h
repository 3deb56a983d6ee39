// Code over a `V` handles one environment when V is a number, and several when it is a vector.
// This is what such code needs beyond arithmetic, comparisons and `?:`.
#pragma once

#include <cstring>

#include "math/elementary.h"

namespace fastrl::math {

template <class T, int Bytes>
struct LanesOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T>
struct LanesOf<T, 0> {
  using type = T;
};
// A vector of that size, or for zero bytes, T itself.
template <class T, int Bytes>
using Lanes = typename LanesOf<T, Bytes>::type;

template <class V>
constexpr int kWidth = sizeof(V) / sizeof(Lane<V>);

template <class V>
FASTRL_INLINE Lane<V> lane_of(const V& value, int lane) {
  if constexpr (std::is_arithmetic_v<V>) {
    return value;
  } else {
    return value[lane];
  }
}

template <class V>
FASTRL_INLINE void set_lane(V& value, int lane, Lane<V> number) {
  if constexpr (std::is_arithmetic_v<V>) {
    value = number;
  } else {
    value[lane] = number;
  }
}

// Whether any lane of a comparison's result is true.
template <class Mask>
FASTRL_INLINE bool any(Mask mask) {
#ifdef __AVX2__
  if constexpr (sizeof(Mask) == 32) return _mm256_movemask_epi8((__m256i)mask);
#endif
#ifdef __AVX512F__
  if constexpr (sizeof(Mask) == 64) return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#endif
  Lane<Mask> found{};
  for (int lane = 0; lane < kWidth<Mask>; ++lane) found |= lane_of(mask, lane);
  return found;
}

template <class V>
FASTRL_INLINE V abs(V x) {
  return at_least(x, -x);
}

// To the nearest whole number, for sizes below 2^22 (float) or 2^51 (double).
template <class V>
FASTRL_INLINE V round(V x) {
  const Lane<V> rounder = sizeof(Lane<V>) == 4 ? 0x1.8p23 : 0x1.8p52;
  return (x + rounder) - rounder;
}

// A struct whose fields are all `V` holds one scalar struct in each lane. `put_lane` and
// `take_lane` copy one such scalar struct in and out.
template <template <class> class Struct, class V>
FASTRL_INLINE void put_lane(Struct<V>& many, int lane, const Struct<Lane<V>>& one) {
  constexpr int size = sizeof(Lane<V>), fields = sizeof(one) / size;
  static_assert(sizeof(many) == fields * sizeof(V), "every field must be a V");
  char* target = reinterpret_cast<char*>(&many) + lane * size;
  for (int field = 0; field < fields; ++field) {
    memcpy(target + field * sizeof(V), reinterpret_cast<const char*>(&one) + field * size, size);
  }
}

template <template <class> class Struct, class V>
FASTRL_INLINE void take_lane(const Struct<V>& many, int lane, Struct<Lane<V>>& one) {
  constexpr int size = sizeof(Lane<V>), fields = sizeof(one) / size;
  const char* source = reinterpret_cast<const char*>(&many) + lane * size;
  for (int field = 0; field < fields; ++field) {
    memcpy(reinterpret_cast<char*>(&one) + field * size, source + field * sizeof(V), size);
  }
}

}  // namespace fastrl::math
