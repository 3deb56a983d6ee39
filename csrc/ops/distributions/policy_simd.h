// The distributions of a tile's rows, part by part.
#pragma once

#include "core/tile.h"

namespace fastrl::FASTRL_ISA {

template <class T>
struct PolicyTiles {
  ActionParts parts;
  const T *outputs, *log_std;

  // Of a tile that is laid out as the outputs are.
  FASTRL_INLINE T* logits_of(T* tile, Index segment) const {
    return tile + parts.start(segment) * kTileStride;
  }
  FASTRL_INLINE T* means_of(T* tile) const { return tile + parts.logits * kTileStride; }
  // Of one that is laid out as an action is.
  FASTRL_INLINE Vec<T> class_of(const T* actions, Index segment, Index row) const {
    return load(actions + segment * kTileStride + row);
  }
  FASTRL_INLINE T* values_of(T* actions) const { return actions + parts.segments * kTileStride; }

  // `scratch` is laid out as the outputs are.
  FASTRL_INLINE math::Categorical<Vec<T>> categorical(Index segment, Index row, T* scratch) const {
    return {read_features(outputs + parts.start(segment) * kTileStride, row),
            features(logits_of(scratch, segment), row), parts.size(segment)};
  }
  // The spreads are those of `spread_row`, which rows that share a log_std may have in common.
  FASTRL_INLINE math::Gaussian<Vec<T>> gaussian(Index row, Index log_std_row,
                                                T* inverse_std) const {
    return {read_features(outputs + parts.logits * kTileStride, row),
            read_features(log_std, log_std_row), features(inverse_std, log_std_row), parts.dims};
  }
};

}  // namespace fastrl::FASTRL_ISA
