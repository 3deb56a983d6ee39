#pragma once

#include "core/common.h"

namespace fastrl {

// A policy's outputs are the logits of `segments` categoricals, and then the means of `dims`
// normals. An action has a class number for each of the former, and then a value for each mean.
struct ActionParts {
  Index segments = 0, logits = 0, dims = 0;
  // Where each segment's logits end, in host memory. It may be null for a single segment.
  const int* ends = nullptr;

  FASTRL_INLINE Index outputs() const { return logits + dims; }
  FASTRL_INLINE Index entries() const { return segments + dims; }
  FASTRL_INLINE Index start(Index segment) const { return segment ? ends[segment - 1] : 0; }
  FASTRL_INLINE Index size(Index segment) const {
    return (ends ? ends[segment] : logits) - start(segment);
  }
};

}  // namespace fastrl
