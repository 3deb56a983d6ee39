// A matrix product whose factors are rounded to bfloat16, and whose sums are float32.
//
// AVX512-BF16 multiplies two pairs of bfloat16s in each lane, and so takes two terms of a sum in
// one instruction. A pair has the size of a float, so the packed factors go through the usual
// blocks.
#pragma once

#include "nn/layers/gemm_simd.h"

namespace fastrl::FASTRL_ISA {

constexpr std::uint32_t kUpperHalf = 0xFFFF0000u;

// Rounds to the nearest bfloat16, with ties to even. That is the upper half of the result.
FASTRL_INLINE Words to_bfloat16(Floats x) {
  const Words bits = (Words)x, rounded = bits + 0x7FFFu + (bits >> 16 & 1u);
  return (x == x ? rounded : (Words)broadcast(NAN)) & kUpperHalf;
}

// Packs first[i] and second[i] into pairs[i]. A null `second` stands for zeros.
inline void pack_pairs(const float* first, const float* second, Index size, float* pairs) {
  const auto pack = [&](Index at, Index count) __attribute__((always_inline)) {
    Floats low{}, high{};
    std::memcpy(&low, first + at, count * sizeof(float));
    if (second) std::memcpy(&high, second + at, count * sizeof(float));
    const Words both = to_bfloat16(low) >> 16 | to_bfloat16(high);
    std::memcpy(pairs + at, &both, count * sizeof(float));
  };
  if (size < kLanes) return pack(0, size);
  for (Index at = 0; at < size; at += kLanes) pack(least(at, size - kLanes), kLanes);
}

// What the instruction computes, for the processors without it. Only tests want this.
struct EmulatedBfloat16Product : PickedProduct {
  static FASTRL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    sum += (Floats)((Words)a & kUpperHalf) * (Floats)((Words)b & kUpperHalf);
    return sum + (Floats)((Words)a << 16) * (Floats)((Words)b << 16);
  }
};

#ifdef __AVX512F__
// The intrinsic would need one more copy of all the kernels, compiled for this instruction.
struct Bfloat16Product : PickedProduct {
  static FASTRL_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#endif

// Term k is paired with term k + half, so that packing reads both along memory. One of A's strides
// must be 1. If it is that of the depth, all terms are taken, and otherwise all rows are.
inline void multiply_in_bfloat16(const PickedProduct& p, Index rows, Index vectors,
                                 float* scratch) {
  const Index half = ceil_div(p.depth, 2), columns = vectors * kLanes;
  const auto pack_terms = [&](const float* matrix, Index stride, Index width, float* pairs) {
    for (Index k = 0; k < half; ++k) {
      const float* second = k + half < p.depth ? matrix + p.term(k + half) * stride : nullptr;
      pack_pairs(matrix + p.term(k) * stride, second, width, pairs + k * padded_stride(width));
    }
  };
  float *b = scratch, *a = b + half * padded_stride(columns);
  PickedProduct packed = p;
  packed.depth = half, packed.terms = nullptr;
  packed.a = a, packed.b = b, packed.b_stride = padded_stride(columns);
  pack_terms(p.b, p.b_stride, columns, b);
  if (p.a_depth_stride == 1) {
    packed.a_row_stride = half;
    for (Index i = 0; i < rows; ++i) {
      const float* row = p.a + p.row(i) * p.a_row_stride;
      float* pairs = a + p.row(i) * half;
      pack_pairs(row, row + half, p.depth - half, pairs);
      if (p.depth % 2) pack_pairs(row + half - 1, nullptr, 1, pairs + half - 1);
    }
  } else {
    packed.a_depth_stride = padded_stride(rows);
    pack_terms(p.a, p.a_depth_stride, rows, a);
  }
#ifdef __AVX512F__
  if (__builtin_cpu_supports("avx512bf16")) {
    return multiply_in_panels(Bfloat16Product{packed}, rows, vectors);
  }
#endif
  multiply_in_panels(EmulatedBfloat16Product{packed}, rows, vectors);
}

}  // namespace fastrl::FASTRL_ISA
