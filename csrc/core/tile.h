// Moving rows into and out of tiles. Fused: the gather and the transpose.
#pragma once

#include "core/kernels.h"
#include "core/simd.h"
#include "ops/distributions/distributions_math.h"

namespace fastrl::FASTRL_ISA {

// The features of the SIMD vector of samples that starts at `row`.
template <class T>
FASTRL_INLINE math::Strided<Vec<T>> features(T* tile, Index row) {
  return {reinterpret_cast<Vec<T>*>(tile + row), kTileStride / kLanesOf<T>};
}

template <class T>
FASTRL_INLINE math::Strided<const Vec<T>> read_features(const T* tile, Index row) {
  return {reinterpret_cast<const Vec<T>*>(tile + row), kTileStride / kLanesOf<T>};
}

// `Stride` is the distance between the target's features.
template <Index Stride = kTileStride, class T, class RowAt>
FASTRL_INLINE void transpose_in(const RowAt& row_at, Index width, Index count, T* tile) {
  Index row = 0;
  if constexpr (std::is_same_v<T, float>) {
    for (; width >= 4 && row + kLanes <= count; row += kLanes) {
      const float* sources[kLanes];
      for (Index lane = 0; lane < kLanes; ++lane) sources[lane] = row_at(row + lane);
      for (Index next = 0; next < width; next += 4) {
        const Index feature = least(next, width - 4);  // A ragged end overlaps the block before.
        Floats block[4];
        for (Index i = 0; i < 4; ++i) {
          block[i] = load_quads([&](Index quad) { return sources[4 * quad + i] + feature; });
        }
        transpose_quads(block);
        for (Index i = 0; i < 4; ++i) store(tile + (feature + i) * Stride + row, block[i]);
      }
    }
  }
  if (row == count) return;
  constexpr Index lanes = kLanesOf<T>;
  for (Index feature = 0; feature < width; ++feature) {
    T* target = tile + feature * Stride;
    if (count % lanes) store(target + count / lanes * lanes, Vec<T>{});
    for (Index r = row; r < count; ++r) target[r] = row_at(r)[feature];
  }
}

template <class T>
void rows_to_tile(const T* table, Index stride, Index width, Rows rows, T* tile) {
  if (rows.count == 0) return;
  if (rows.indices) {
    const Index* indices = rows.indices + rows.first;
    transpose_in([=](Index r) { return table + indices[r] * stride; }, width, rows.count, tile);
  } else if (stride == 1 && rows.count == kTileRows) {
    std::memcpy(tile, table + rows.first, kTileRows * sizeof(T));
  } else {
    const T* first = table + rows.first * stride;
    transpose_in([=](Index r) { return first + r * stride; }, width, rows.count, tile);
  }
}

template <class T, class RowAt>
FASTRL_INLINE void transpose_out(const T* tile, Index width, Index count, const RowAt& row_at) {
  Index row = 0;
  if constexpr (std::is_same_v<T, float>) {
    for (; width >= 4 && row + kLanes <= count; row += kLanes) {
      for (Index next = 0; next < width; next += 4) {
        const Index feature = least(next, width - 4);
        Floats block[4];
        for (Index i = 0; i < 4; ++i) block[i] = load(tile + (feature + i) * kTileStride + row);
        transpose_quads(block);
        for (Index i = 0; i < 4; ++i) {
          store_quads([&](Index quad) { return row_at(row + 4 * quad + i) + feature; }, block[i]);
        }
      }
    }
  }
  for (Index feature = 0; row < count && feature < width; ++feature) {
    const T* source = tile + feature * kTileStride;
    for (Index r = row; r < count; ++r) row_at(r)[feature] = source[r];
  }
}

template <class T>
void tile_to_rows(const T* tile, Index width, Index count, T* table, Index stride) {
  if (stride == 1) {
    std::memcpy(table, tile, count * sizeof(T));
  } else {
    transpose_out(tile, width, count, [=](Index r) { return table + r * stride; });
  }
}

inline void scale_tile(float* tile, Index width, Index count, const float* shift,
                       const float* scale, const float* limit) {
  for (Index row = 0; row < count; row += kLanes) {
    const auto x = features(tile, row);
    for (Index i = 0; i < width; ++i) {
      x[i] = math::clamp((x[i] - shift[i]) * scale[i], -limit[i], limit[i]);
    }
  }
}

inline void mask_tile(float* logits, Index width, Index count, float* masks) {
  for (Index i = 0; i < width; ++i, logits += kTileStride, masks += kTileStride) {
    // A padding lane must keep at least one legal action, or its softmax would be NaN.
    for (Index r = count; r % kLanes; ++r) masks[r] = 1;
    for (Index row = 0; row < count; row += kLanes) {
      store(logits + row, load(masks + row) != 0.0f ? load(logits + row) : broadcast(-INFINITY));
    }
  }
}

}  // namespace fastrl::FASTRL_ISA
