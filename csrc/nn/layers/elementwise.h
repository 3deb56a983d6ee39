// An activation function as a layer of its own. It saves the function's derivative beside each
// output, so that its backward pass and its tangent are each one multiplication.
#pragma once

#include "nn/layer.h"

namespace fastrl {

class Elementwise final : public TileLayer {
 public:
  Elementwise(Source source, Function function, float coefficient)
      : function_(function), coefficient_(coefficient) {
    sources = {source};
    outputs = source.size;
  }

  Index features() const override { return 2 * outputs; }

 private:
  float* derivatives(TileMemory tile) const { return tile.values + at + outputs * kTileStride; }

  void forward_tile(const Workspace& work, TileMemory tile) const override {
    work.simd.elementwise_forward(function_, coefficient_, outputs, tile.count,
                                  tile.values + sources[0].at, tile.values + at, derivatives(tile));
  }

  void backward_tile(const Workspace& work, TileMemory tile,
                     const Backward& wanted) const override {
    work.simd.multiply_tiles(outputs, tile.count, derivatives(tile), tile.gradients + at,
                             tile.gradients + sources[0].at, wanted.sources[0].add);
  }

  void tangent_tile(const Workspace& work, TileMemory tile, const float*) const override {
    work.simd.multiply_tiles(outputs, tile.count, derivatives(tile), tangent_of(sources[0], tile),
                             tile.gradients + at, false);
  }

  Function function_;
  float coefficient_;
};

}  // namespace fastrl
