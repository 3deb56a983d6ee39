// Per-sample numbers beside a tile: the recorded fields that a loss reads, and its weighted sums.
#pragma once

#include "core/tile.h"

namespace fastrl::FASTRL_ISA {

// One number for each row of a tile.
template <class T>
struct alignas(64) Column {
  T values[kTileRows];
  FASTRL_INLINE Vec<T> operator[](Index row) const { return load(values + row); }
  FASTRL_INLINE void set(Index row, Vec<T> value) { store(values + row, value); }
};

// A rollout field's values for a tile's rows. They are read in place if the rows are consecutive
// and fill the tile, and are gathered otherwise.
template <class T>
class Field {
 public:
  FASTRL_INLINE Field(const T* field, Rows rows, Index stride = 1) : values_(gathered_.values) {
    if (!rows.indices && rows.count == kTileRows && stride == 1) {
      values_ = field + rows.first;
    } else {
      rows_to_tile(field, stride, 1, rows, gathered_.values);
    }
  }
  FASTRL_INLINE Vec<T> operator[](Index row) const { return load(values_ + row); }

 private:
  Column<T> gathered_;
  const T* values_;
};

// Weighted sums over a tile's rows. A row of weight zero adds nothing, whatever it holds.
template <class T>
struct WeightedTotal {
  Vec<T> lanes{};
  FASTRL_INLINE void add(Vec<T> weight, Vec<T> value) {
    lanes += weight > T(0) ? weight * value : Vec<T>{};
  }
  FASTRL_INLINE double total() const { return sum_lanes<T>(lanes); }
};

template <class T>
void clear_unweighted_rows(T* tile, Index width, Index count, const Column<T>& weights) {
  for (Index row = 0; row < count; row += kLanesOf<T>) {
    const auto x = features(tile, row);
    for (Index i = 0; i < width; ++i) x[i] = weights[row] > T(0) ? x[i] : Vec<T>{};
  }
}

// Gives each of the first `count` rows that weight, and the rest of the tile none.
template <class T>
FASTRL_INLINE void fill_weights(T weight, Index count, Column<T>& weights) {
  for (T& entry : weights.values) entry = weight;
  for (Index r = count; r < kTileRows; ++r) weights.values[r] = 0;
}

}  // namespace fastrl::FASTRL_ISA
