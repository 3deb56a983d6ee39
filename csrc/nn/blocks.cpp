#include "nn/blocks.h"

#include <algorithm>
#include <numeric>

namespace fastrl {
namespace {

// A step reads all of the recurrent weights for just one sample of each sequence, so a block wants
// several sequences. It also wants enough samples to pay for packing those weights.
constexpr Index kEnoughSequences = 8, kEnoughSamples = 2 * kTileRows;
// With very long sequences, memory matters more.
constexpr Index kManySamples = 16 * kTileRows;

}  // namespace

Blocks::Blocks(const float* continues, Index stride, Rows rows) : count_(rows.count) {
  std::vector<Index> bounds{0};
  for (Index end = 1; end <= count_; ++end) {
    if (end < count_ && continues[rows[end] * stride] != 0) continue;
    bounds.push_back(end);
    const Index sequences = Index(bounds.size()) - 1, samples = end - bounds.front();
    const bool is_enough = sequences >= kEnoughSequences && samples >= kEnoughSamples;
    const bool leaves_enough = count_ - end >= kTileRows;
    if (end == count_ || (leaves_enough && (is_enough || samples >= kManySamples))) {
      add_group(bounds);
      bounds = {end};
    }
  }
}

// `bounds` holds the first sample of each sequence, and then the end of the last.
void Blocks::add_group(const std::vector<Index>& bounds) {
  const Index start = bounds.front(), count = bounds.back() - start;
  const auto length = [&](Index sequence) { return bounds[sequence + 1] - bounds[sequence]; };
  std::vector<Index> by_length(bounds.size() - 1);
  std::iota(by_length.begin(), by_length.end(), 0);
  std::stable_sort(by_length.begin(), by_length.end(),
                   [&](Index a, Index b) { return length(a) > length(b); });

  Sequences found;
  for (const Index sequence : by_length) found.firsts.push_back(bounds[sequence] - start);
  found.places.resize(count);
  Index place = 0;
  for (Index step = 0; place < count; ++step) {
    found.step_starts.push_back(place);
    for (const Index sequence : by_length) {
      if (length(sequence) <= step) break;
      found.places[bounds[sequence] - start + step] = place++;
    }
  }
  found.step_starts.push_back(count);
  const Index first_tile = groups_.empty() ? 0 : tiles();
  groups_.push_back({start, first_tile, std::move(found)});
  most_rows_ = std::max(most_rows_, round_up(count, kTileRows));
}

Index Blocks::tiles() const {
  if (groups_.empty()) return ceil_div(count_, kTileRows);
  const Group& last = groups_.back();
  return last.first_tile + ceil_div(Index(last.sequences.places.size()), kTileRows);
}

Block Blocks::operator[](Index index) const {
  if (groups_.empty()) {
    return {index * kTileRows, least(kTileRows, count_ - index * kTileRows), index, nullptr};
  }
  const Group& group = groups_[index];
  return {group.start, Index(group.sequences.places.size()), group.first_tile, &group.sequences};
}

}  // namespace fastrl
