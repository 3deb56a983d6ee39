// Vector types and the few operations that need an intrinsic. Only for sources that are compiled
// once per instruction set, with FASTRL_ISA and FASTRL_VECTOR_BYTES defined.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "core/common.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace fastrl::FASTRL_ISA {

template <class T, Index Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * Lanes)));
};

template <class T>
constexpr Index kLanesOf = FASTRL_VECTOR_BYTES / sizeof(T);
constexpr Index kLanes = kLanesOf<float>;

template <class T>
using Vec = typename VectorOf<T, kLanesOf<T>>::type;
template <class T>
using Mask = decltype(Vec<T>{} < Vec<T>{});
using Floats = Vec<float>;
using Doubles = Vec<double>;
using Words = Vec<std::uint32_t>;

template <class V, class T>
FASTRL_INLINE V load_as(const T* source) {
  V value;
  std::memcpy(&value, source, sizeof(V));
  return value;
}

template <class T>
FASTRL_INLINE Vec<T> load(const T* source) {
  return load_as<Vec<T>>(source);
}

template <class T, class V>
FASTRL_INLINE void store(T* target, V value) {
  std::memcpy(target, &value, sizeof(V));
}

// Subtracting zero, unlike adding it, is exact for every value and so compiles to nothing.
template <class T>
FASTRL_INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};
}

template <class T, Index Lanes = kLanesOf<T>>
FASTRL_INLINE T sum_lanes(typename VectorOf<T, Lanes>::type value) {
  if constexpr (Lanes == 2) {
    return value[0] + value[1];
  } else {
    typename VectorOf<T, Lanes / 2>::type halves[2];
    std::memcpy(halves, &value, sizeof(value));
    return sum_lanes<T, Lanes / 2>(halves[0] + halves[1]);
  }
}

// One double per lane, from floats or doubles.
template <class T>
FASTRL_INLINE Doubles load_doubles(const T* source) {
#if defined(__AVX2__) && FASTRL_VECTOR_BYTES == 32
  if constexpr (std::is_same_v<T, float>) return _mm256_cvtps_pd(_mm_loadu_ps(source));
#endif
  return __builtin_convertvector(load_as<typename VectorOf<T, kLanesOf<double>>::type>(source),
                                 Doubles);
}

// One flag per lane, widened to the lanes of T. Compilers do this a byte at a time if left alone.
template <class T>
FASTRL_INLINE Mask<T> load_flags(const Flag* flags) {
  if constexpr (std::is_same_v<T, float>) {
#if defined(__AVX512F__) && FASTRL_VECTOR_BYTES == 64
    return (Mask<T>)_mm512_maskz_cvtepu8_epi32(0xFFFF, load_as<__m128i>(flags));
#elif defined(__AVX2__) && FASTRL_VECTOR_BYTES == 32
    return (Mask<T>)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<std::int64_t>(flags)));
#elif defined(__x86_64__) && FASTRL_VECTOR_BYTES == 16
    const __m128i bytes = _mm_cvtsi32_si128(load_as<std::int32_t>(flags)), zero{};
    return (Mask<T>)_mm_unpacklo_epi16(_mm_unpacklo_epi8(bytes, zero), zero);
#elif defined(__aarch64__) && FASTRL_VECTOR_BYTES == 16
    return (Mask<T>)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load_as<std::uint32_t>(flags)))));
#endif
  }
  return __builtin_convertvector(load_as<typename VectorOf<Flag, kLanesOf<T>>::type>(flags),
                                 Mask<T>);
}

// A bit for each lane that is above zero.
FASTRL_INLINE std::uint32_t positive_lanes(Floats x) {
#if defined(__AVX512F__) && FASTRL_VECTOR_BYTES == 64
  return _mm512_cmp_ps_mask(x, Floats{}, _CMP_GT_OQ);
#elif defined(__AVX2__) && FASTRL_VECTOR_BYTES == 32
  return _mm256_movemask_ps((Floats)(x > 0.0f));
#else
  std::uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= std::uint32_t(x[lane] > 0) << lane;
  return bits;
#endif
}

// Four floats from each of kLanes / 4 places, side by side.
template <class Place>
FASTRL_INLINE Floats load_quads(const Place& place) {
#if defined(__AVX512F__) && FASTRL_VECTOR_BYTES == 64
  const __m256 low = _mm256_set_m128(_mm_loadu_ps(place(1)), _mm_loadu_ps(place(0)));
  const __m256 high = _mm256_set_m128(_mm_loadu_ps(place(3)), _mm_loadu_ps(place(2)));
  return _mm512_insertf32x8(_mm512_insertf32x8(Floats{}, low, 0), high, 1);
#elif defined(__AVX2__) && FASTRL_VECTOR_BYTES == 32
  return _mm256_set_m128(_mm_loadu_ps(place(1)), _mm_loadu_ps(place(0)));
#else
  float lanes[kLanes];
  for (Index quad = 0; quad < kLanes / 4; ++quad) std::memcpy(lanes + 4 * quad, place(quad), 16);
  return load(lanes);
#endif
}

template <class Place>
FASTRL_INLINE void store_quads(const Place& place, Floats value) {
#if defined(__AVX2__) && FASTRL_VECTOR_BYTES == 32
  _mm_storeu_ps(place(0), _mm256_castps256_ps128(value));
  _mm_storeu_ps(place(1), _mm256_extractf128_ps(value, 1));
#else
  VectorOf<float, 4>::type quads[kLanes / 4];
  std::memcpy(quads, &value, sizeof(value));
  for (Index quad = 0; quad < kLanes / 4; ++quad) store(place(quad), quads[quad]);
#endif
}

// Within each quad, alternates the lanes of the low (Half 0) or high (Half 1) halves of a and b.
template <int Half, int... Lane>
FASTRL_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
#define FASTRL_PICKS (Lane / 4 * 4 + Half * 2 + Lane % 4 / 2 + Lane % 2 * int(kLanes))...
#ifdef __clang__
  return __builtin_shufflevector(a, b, FASTRL_PICKS);
#else
  return __builtin_shuffle(a, b, Mask<float>{FASTRL_PICKS});
#endif
#undef FASTRL_PICKS
}

// Transposes each 4x4 block that the four vectors' quads form.
FASTRL_INLINE void transpose_quads(Floats (&v)[4]) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  const Floats a = interleave<0>(v[0], v[2], lanes), b = interleave<0>(v[1], v[3], lanes);
  const Floats c = interleave<1>(v[0], v[2], lanes), d = interleave<1>(v[1], v[3], lanes);
  v[0] = interleave<0>(a, b, lanes);
  v[1] = interleave<1>(a, b, lanes);
  v[2] = interleave<0>(c, d, lanes);
  v[3] = interleave<1>(c, d, lanes);
}

}  // namespace fastrl::FASTRL_ISA
