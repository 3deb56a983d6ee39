// Products with a recurrent layer's weights. A step multiplies a few rows by the whole matrix, so
// its speed is that of reading the matrix. Packing lets it read straight through memory.
#pragma once

#include "core/tile.h"
#include "nn/layers/gemm_simd.h"

namespace fastrl::FASTRL_ISA {

// A [depth, columns] matrix, in panels of 64 columns.
struct Panels {
  static constexpr Index kWidth = 64;
  // This much of a panel stays in the first-level cache while all rows are multiplied by it.
  static constexpr Index kDepthAtOnce = 64;

  const float* data;
  Index depth, columns;  // The columns are a whole number of vectors.
  Index row_stride, panel_stride;

  // One panel after another.
  static FASTRL_INLINE Panels packed(const float* data, Index depth, Index columns) {
    return {data, depth, columns, kWidth, depth * kWidth};
  }

  FASTRL_INLINE Index at(Index k, Index column) const {
    return column / kWidth * panel_stride + k * row_stride + column % kWidth;
  }
};

// Packs `weights` for a forward pass, so that a row of `width` inputs times it gives the gates.
// Each gate has `size` units, and is padded with zeros to whole vectors.
inline Panels pack_transposed(const float* weights, GateOrder order, Index size, Index width,
                              float* memory) {
  const Index padded = round_up(size, kLanes);
  const Panels packed = Panels::packed(memory, width, order.count * padded);
  for (int block = 0; block < order.count; ++block) {
    for (Index unit = 0; unit < size; unit += kLanes) {
      const float* first = weights + (block * size + unit) * width;
      transpose_in<Panels::kWidth>([=](Index r) { return first + r * width; }, width,
                                   least(kLanes, size - unit),
                                   memory + packed.at(0, order.gate(block) * padded + unit));
    }
  }
  return packed;
}

// Packs `weights` for a backward pass, so that a row of the gates' gradients times it gives the
// gradients of the `width` inputs. Weights that need no padding are used where they are.
inline Panels pack(const float* weights, GateOrder order, Index size, Index width, float* memory) {
  const Index padded = round_up(size, kLanes), whole = width / kLanes * kLanes;
  if (padded == size && whole == width && order.rotation == 0) {
    return {weights, order.count * size, width, width, Panels::kWidth};
  }
  const Panels packed = Panels::packed(memory, order.count * padded, round_up(width, kLanes));
  for (int block = 0; block < order.count; ++block) {
    for (Index unit = 0; unit < padded; ++unit) {
      const Index k = order.gate(block) * padded + unit;
      Index column = 0;
      if (unit < size) {
        const float* row = weights + (block * size + unit) * width;
        for (; column < whole; column += kLanes) store(memory + packed.at(k, column), load(row + column));
        for (; column < width; ++column) memory[packed.at(k, column)] = row[column];
      }
      for (; column < packed.columns; ++column) memory[packed.at(k, column)] = 0;
    }
  }
  return packed;
}

// C += A B for `rows` rows. Steps take turns to go `backwards` through B, so that each begins with
// the part that the last one left in the cache.
inline void add_product(const float* a, Index a_stride, Index rows, const Panels& b, float* c,
                        Index c_stride, bool backwards = false) {
  const Index panels = ceil_div(b.columns, Panels::kWidth);
  const Index pieces = ceil_div(b.depth, Panels::kDepthAtOnce);
  const bool is_packed = b.row_stride == Panels::kWidth;
  for (Index turn = 0; turn < panels * pieces; ++turn) {
    // The blocks are taken in the order in which they lie in memory.
    const Index block = backwards ? panels * pieces - 1 - turn : turn;
    const Index column = (is_packed ? block / pieces : block % panels) * Panels::kWidth;
    const Index k = (is_packed ? block % pieces : block / panels) * Panels::kDepthAtOnce;
    multiply({least(Panels::kDepthAtOnce, b.depth - k), a + k, a_stride, 1,
              b.data + b.at(k, column), b.row_stride, c + column, c_stride, nullptr, true},
             rows, least(Panels::kWidth, b.columns - column) / kLanes);
  }
}

}  // namespace fastrl::FASTRL_ISA
