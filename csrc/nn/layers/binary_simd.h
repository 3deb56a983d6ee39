// A matrix product whose left factor holds only zeros and ones, by the method of the Four Russians
// (Arlazarov et al. 1970): a table holds all 16 sums of each four rows of the right factor, so one
// addition does the work of four multiply-adds.
//
// The backward pass of a ReLU layer has this form if only a single unit reads the layer, as in a
// critic. With that unit's weights w and gradient d, d_y[i, s] = w[i] * (y[i, s] > 0) * d[s].
#pragma once

#include "nn/layers/gemm_simd.h"

namespace fastrl::FASTRL_ISA {

constexpr Index kTermsPerWord = 32, kTermsPerGroup = 4;

// C[i] = row_scales[i] * (the sum of term_scales[k] * B[k] over the k whose bit is set for i)
struct BinaryProduct {
  PickedProduct shape;  // It gives B, C, the depth and what is picked. Its A is not read.
  Index rows;
  const std::uint32_t* bits;  // [words, rows]: a word has the bits of 32 picked terms.
  const float *row_scales, *term_scales;
};

// Sets sums[m] to the sum of those of the group's four terms whose bit is set in m.
template <int Vectors>
FASTRL_INLINE void tabulate(const BinaryProduct& p, Index first_term, Index column,
                            Floats (&sums)[16][Vectors]) {
  const float* rows[kTermsPerGroup];
  float scales[kTermsPerGroup];
  for (Index i = 0; i < kTermsPerGroup; ++i) {
    // No bit is set for a term past the last, so any row may stand in for it.
    const Index k = p.shape.term(least(first_term + i, p.shape.depth - 1));
    rows[i] = p.shape.b + k * p.shape.b_stride + column;
    scales[i] = p.term_scales[k];
  }
  FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) {
    const auto term = [&](int i) { return scales[i] * load(rows[i] + j * kLanes); };
    const Floats low[4] = {Floats{}, term(0), term(1), term(0) + term(1)};
    const Floats high[4] = {Floats{}, term(2), term(3), term(2) + term(3)};
    _Pragma("GCC unroll 16") for (int m = 0; m < 16; ++m) sums[m][j] = low[m % 4] + high[m / 4];
  }
}

template <int Vectors>
__attribute__((noinline)) void multiply_binary_strip(const BinaryProduct& shared, Index column) {
  constexpr Index kGroups = kTermsPerWord / kTermsPerGroup;
  const BinaryProduct p = shared;
  alignas(64) Floats table[kGroups][16][Vectors];
  for (Index first = 0; first < p.shape.depth; first += kTermsPerWord) {
    const Index groups = least(kGroups, ceil_div(p.shape.depth - first, kTermsPerGroup));
    for (Index g = 0; g < groups; ++g) tabulate(p, first + g * kTermsPerGroup, column, table[g]);
    const std::uint32_t* words = p.bits + first / kTermsPerWord * p.rows;
    const bool add = p.shape.add || first > 0;
    for (Index i = 0; i < p.rows; ++i) {
      const std::uint32_t word = words[i];
      Floats sums[Vectors];
      FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) sums[j] = table[0][word & 15][j];
      FASTRL_UNROLLED for (Index g = 1; g < kGroups; ++g) {
        if (g == groups) break;
        const Floats* entry = table[g][word >> g * kTermsPerGroup & 15];
        FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j) sums[j] += entry[j];
      }
      const Index row = p.shape.row(i);
      const float scale = p.row_scales[row];
      float* c = p.shape.c + row * p.shape.c_stride + column;
      FASTRL_UNROLLED for (int j = 0; j < Vectors; ++j, c += kLanes) {
        store(c, add ? scale * sums[j] + load(c) : scale * sums[j]);
      }
    }
  }
}

// The depth must not be zero.
inline void multiply_binary(const BinaryProduct& p, Index vectors) {
  constexpr int kStrip = 32 / kLanes;  // The table then fills half of a first-level cache.
  Index done = 0;
  for (; done + kStrip <= vectors; done += kStrip) multiply_binary_strip<kStrip>(p, done * kLanes);
  for (; done < vectors; ++done) multiply_binary_strip<1>(p, done * kLanes);
}

// Makes the bits of a product whose rows are the picked units of the tile y, and whose terms are
// its samples.
inline void bits_by_unit(const PickedProduct& p, Index units, const float* y, std::uint32_t* bits) {
  for (Index i = 0; i < units; ++i) {
    const float* outputs = y + p.row(i) * kTileStride;
    std::uint64_t is_on = 0;
    for (Index row = 0; row < p.depth; row += kLanes) {
      is_on |= std::uint64_t(positive_lanes(load(outputs + row))) << row;
    }
    is_on &= ~std::uint64_t(0) >> (kTileRows - p.depth);
    bits[i] = std::uint32_t(is_on);
    bits[units + i] = std::uint32_t(is_on >> kTermsPerWord);
  }
}

// Likewise where the rows are the samples, and the terms are the picked units. It may write
// kTileRows words past the end.
inline void bits_by_sample(const PickedProduct& p, Index samples, const float* y,
                           std::uint32_t* bits) {
  for (Index first = 0; first < p.depth; first += kTermsPerWord, bits += samples) {
    Words words[kTileRows / kLanes]{};
    for (Index k = least(first + kTermsPerWord, p.depth) - 1; k >= first; --k) {
      const float* outputs = y + p.term(k) * kTileStride;
      _Pragma("GCC unroll 16") for (Index v = 0; v < kTileRows / kLanes; ++v) {
        if (v * kLanes >= samples) break;
        words[v] = words[v] + words[v] - (Words)(load(outputs + v * kLanes) > 0.0f);  // True is -1.
      }
    }
    std::memcpy(bits, words, sizeof(words));
  }
}

}  // namespace fastrl::FASTRL_ISA
