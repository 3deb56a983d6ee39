// The part of TQC's TD targets that compares a sample's quantiles with each other.
#pragma once

#include "core/tile.h"

namespace fastrl::FASTRL_ISA {

// Moves each sample's `dropped` largest features to the end of the tile, by that many passes of
// bubble sort. TQC drops only a few, and the others need no order.
inline void move_largest_last(float* tile, Index width, Index count, Index dropped) {
  for (Index row = 0; row < count; row += kLanes) {
    const auto x = features(tile, row);
    for (Index end = width; end > width - dropped; --end) {
      Floats largest = x[0];
      for (Index i = 1; i < end; ++i) {
        const Floats next = x[i];
        const auto is_larger = next > largest;
        x[i - 1] = is_larger ? largest : next;
        largest = is_larger ? next : largest;
      }
      x[end - 1] = largest;
    }
  }
}

}  // namespace fastrl::FASTRL_ISA
