// A sum of scaled ranges of other layers' outputs. This one layer is a residual connection, a
// slice, a concatenation, and a multiplication by a constant.
#pragma once

#include <algorithm>

#include "nn/layer.h"

namespace fastrl {

// outputs[target : target + size] += scale * source[first : first + size]
struct Term {
  Index source;  // An index into the layer's sources.
  Index first, target, size;
  float scale;
};

class Sum final : public TileLayer {
 public:
  Sum(std::vector<Source> read, std::vector<Term> terms, Index size) : terms_(std::move(terms)) {
    sources = std::move(read);
    outputs = size;
  }

 private:
  void forward_tile(const Workspace& work, TileMemory tile) const override {
    add_up(work, tile.count, tile.values, false);
  }

  void tangent_tile(const Workspace& work, TileMemory tile, const float*) const override {
    add_up(work, tile.count, tile.gradients, true);
  }

  void add_up(const Workspace& work, Index count, float* memory, bool are_tangents) const {
    Index written = 0;  // The outputs before this one have a value.
    const auto clear_up_to = [&](Index end) {
      if (end > written) {
        std::fill_n(memory + at + written * kTileStride, (end - written) * kTileStride, 0.0f);
      }
    };
    for (const Term& term : terms_) {
      const Source& source = sources[term.source];
      if (are_tangents && !source.depends_on_parameters) continue;
      const bool add = term.target != written;
      if (add) clear_up_to(term.target + term.size);
      work.simd.scale_into_tile(term.size, count, term.scale,
                                memory + source.at + term.first * kTileStride,
                                memory + at + term.target * kTileStride, add);
      written = std::max(written, term.target + term.size);
    }
    clear_up_to(outputs);
  }

  void backward_tile(const Workspace& work, TileMemory tile,
                     const Backward& wanted) const override {
    for (Index index = 0; index < Index(sources.size()); ++index) {
      const Source& source = sources[index];
      if (wanted.sources[index].first == source.size) continue;
      float* const d_x = tile.gradients + source.at;
      bool add = wanted.sources[index].add;
      for (const Term& term : terms_) {
        if (term.source != index) continue;
        const bool overwrites_all = !add && term.size == source.size;
        if (!add && !overwrites_all) std::fill_n(d_x, source.size * kTileStride, 0.0f);
        work.simd.scale_into_tile(term.size, tile.count, term.scale,
                                  tile.gradients + at + term.target * kTileStride,
                                  d_x + term.first * kTileStride, !overwrites_all);
        add = true;
      }
    }
  }

  std::vector<Term> terms_;
};

}  // namespace fastrl
