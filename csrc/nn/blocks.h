// Cuts samples into the blocks that go through the native network together. A block is one tile,
// or for a recurrent network some whole sequences, which may fill several tiles.
#pragma once

#include <vector>

#include "core/kernels.h"

namespace fastrl {

// The sequences of one block. A recurrent layer puts their samples in time-major order with the
// longest sequence first, so that the samples of each step are consecutive.
struct Sequences {
  std::vector<Index> firsts;       // Each sequence's first sample, for the longest first.
  std::vector<Index> places;       // Each sample's place in time-major order.
  std::vector<Index> step_starts;  // The first place of each step, and then the number of samples.
};

struct Block {
  Index start, count;  // Its samples.
  Index first_tile;    // How many tiles the blocks before it fill.
  const Sequences* sequences;
};

class Blocks {
 public:
  // A block for each tile of independent samples.
  explicit Blocks(Index count = 0) : count_(count) {}
  // `continues[row * stride]` is not zero where a sample follows the one before it in `rows`.
  Blocks(const float* continues, Index stride, Rows rows);

  Index samples() const { return count_; }
  Index size() const { return groups_.empty() ? tiles() : Index(groups_.size()); }
  Index tiles() const;
  Index most_rows() const { return most_rows_; }
  Block operator[](Index index) const;

 private:
  struct Group {
    Index start, first_tile;
    Sequences sequences;
  };
  void add_group(const std::vector<Index>& bounds);

  Index count_, most_rows_ = kTileRows;
  std::vector<Group> groups_;
};

}  // namespace fastrl
