// The action distributions of a tile's samples: a categorical for each segment, and one Gaussian.
#pragma once

#include "core/tile.h"

namespace fastrl::FASTRL_ISA {

template <class T>
struct PolicyTiles {
  ActionParts parts;
  const T *outputs, *log_std;

  // These find the logits and the means in a tile that has the layout of the policy's outputs.
  FASTRL_INLINE T* logits_of(T* tile, Index segment) const {
    return tile + parts.start(segment) * kTileStride;
  }
  FASTRL_INLINE T* means_of(T* tile) const { return tile + parts.logits * kTileStride; }
  // These find a class and the continuous values in a tile that has the layout of an action.
  FASTRL_INLINE Vec<T> class_of(const T* actions, Index segment, Index row) const {
    return load(actions + segment * kTileStride + row);
  }
  FASTRL_INLINE T* values_of(T* actions) const { return actions + parts.segments * kTileStride; }

  // `scratch` is laid out as the outputs are.
  FASTRL_INLINE math::Categorical<Vec<T>> categorical(Index segment, Index row, T* scratch) const {
    return {read_features(outputs + parts.start(segment) * kTileStride, row),
            features(logits_of(scratch, segment), row), parts.size(segment)};
  }
  // The log_std is read at `log_std_row`, so that samples that share a log_std can all use one row.
  FASTRL_INLINE math::Gaussian<Vec<T>> gaussian(Index row, Index log_std_row,
                                                T* inverse_std) const {
    return {read_features(outputs + parts.logits * kTileStride, row),
            read_features(log_std, log_std_row), features(inverse_std, log_std_row), parts.dims};
  }
};

}  // namespace fastrl::FASTRL_ISA
