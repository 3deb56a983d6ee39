// Products with a recurrent layer's weights. A step multiplies a few rows by the whole matrix, so
// its speed is that of reading the matrix. Packing lets it read straight through memory.
#pragma once

#include "core/tile.h"
#include "nn/layers/gemm_simd.h"

namespace fastrl::FASTRL_ISA {

// A [depth, columns] matrix, stored as one panel of 64 columns after another.
struct Packed {
  static constexpr Index kPanel = 64;
  // This much of a panel stays in the first-level cache while all rows are multiplied by it.
  static constexpr Index kDepthAtOnce = 64;

  float* data;
  Index depth, columns;  // The columns are a whole number of vectors.

  FASTRL_INLINE float* at(Index k, Index column) const {
    return data + (column / kPanel * depth + k) * kPanel + column % kPanel;
  }
};

// Packs `weights` for a forward pass, so that a row of `width` inputs times it gives the gates.
// Each gate has `size` units, and is padded with zeros to whole vectors.
inline Packed pack_transposed(const float* weights, GateOrder order, Index size, Index width,
                              float* memory) {
  const Index padded = round_up(size, kLanes);
  const Packed packed{memory, width, order.count * padded};
  for (int block = 0; block < order.count; ++block) {
    for (Index unit = 0; unit < size; unit += kLanes) {
      const float* first = weights + (block * size + unit) * width;
      // The transpose reads many rows at once, which the processor's own prefetching cannot follow.
      for (Index at = 0; unit + 2 * kLanes <= size && at < kLanes * width; at += kMaxLanes) {
        __builtin_prefetch(first + kLanes * width + at, 0, 2);
      }
      transpose_in<Packed::kPanel>([=](Index r) { return first + r * width; }, width,
                                   least(kLanes, size - unit),
                                   packed.at(0, order.gate(block) * padded + unit));
    }
  }
  return packed;
}

// Packs `weights` for a backward pass, so that a row of the gates' gradients times it gives the
// gradients of the `width` inputs.
inline Packed pack(const float* weights, GateOrder order, Index size, Index width, float* memory) {
  const Index padded = round_up(size, kLanes), whole = width / kLanes * kLanes;
  const Packed packed{memory, order.count * padded, round_up(width, kLanes)};
  for (int block = 0; block < order.count; ++block) {
    for (Index unit = 0; unit < padded; ++unit) {
      const Index k = order.gate(block) * padded + unit;
      Index column = 0;
      if (unit < size) {
        const float* row = weights + (block * size + unit) * width;
        for (; column < whole; column += kLanes) store(packed.at(k, column), load(row + column));
        for (; column < width; ++column) *packed.at(k, column) = row[column];
      }
      for (; column < packed.columns; ++column) *packed.at(k, column) = 0;
    }
  }
  return packed;
}

// One whole panel, for so few rows that one block takes them all. B is then read only once.
template <int Height = kBlockRows>
__attribute__((noinline)) void multiply_few_rows(const Product& p, Index rows) {
  if constexpr (Height > 1) {
    if (rows < Height) return multiply_few_rows<Height - 1>(p, rows);
  }
  multiply_strip<Height, least(widest_block(Height), Packed::kPanel / kLanes)>(
      p, 0, 0, Packed::kPanel / kLanes);
}

// C += A B for `rows` rows. Steps take turns to go `backwards` through B, so that each begins with
// the part that the last one left in the cache.
inline void add_product(const float* a, Index a_stride, Index rows, const Packed& b, float* c,
                        Index c_stride, bool backwards = false) {
  const Index panels = ceil_div(b.columns, Packed::kPanel);
  const Index pieces = ceil_div(b.depth, Packed::kDepthAtOnce);
  for (Index panel = 0; panel < panels; ++panel) {
    const Index column = (backwards ? panels - 1 - panel : panel) * Packed::kPanel;
    const Index width = least(Packed::kPanel, b.columns - column);
    for (Index piece = 0; piece < pieces; ++piece) {
      const Index k = (backwards ? pieces - 1 - piece : piece) * Packed::kDepthAtOnce;
      const Product product{least(Packed::kDepthAtOnce, b.depth - k),
                            a + k,
                            a_stride,
                            1,
                            b.at(k, column),
                            Packed::kPanel,
                            c + column,
                            c_stride,
                            nullptr,
                            true};
      if (rows <= kBlockRows && width == Packed::kPanel) {
        multiply_few_rows(product, rows);
      } else {
        multiply(product, rows, width / kLanes);
      }
    }
  }
}

}  // namespace fastrl::FASTRL_ISA
