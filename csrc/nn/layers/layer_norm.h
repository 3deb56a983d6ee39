// Layer normalisation (Ba et al. 2016): y = gain * (x - mean) / sqrt(variance + epsilon) + bias,
// with the mean and the variance of each sample's features. The gain and the bias are optional.
#pragma once

#include "nn/layer.h"

namespace fastrl {

class LayerNorm final : public TileLayer {
 public:
  LayerNorm(Source source, Weights gain, Weights bias, float epsilon) : epsilon_(epsilon) {
    sources = {source};
    weights = {gain, bias};
    outputs = source.size;
  }

  // It saves the normalised inputs, and each sample's inverse standard deviation.
  Index features() const override { return 2 * outputs + 1; }

 private:
  LayerNormTile on(TileMemory tile) const {
    float* const y = tile.values + at;
    return {outputs,
            tile.count,
            epsilon_,
            weights[0].values,
            weights[1].values,
            tile.values + sources[0].at,
            y,
            y + outputs * kTileStride,
            y + 2 * outputs * kTileStride};
  }

  void forward_tile(const Workspace& work, TileMemory tile) const override {
    work.simd.layer_norm_forward(on(tile));
  }

  void backward_tile(const Workspace& work, TileMemory tile,
                     const Backward& wanted) const override {
    const SourceGradient of_x = wanted.sources[0];
    float* const d_x = of_x.first < outputs ? tile.gradients + sources[0].at : nullptr;
    work.simd.layer_norm_backward(
        on(tile),
        {tile.gradients + at, weights[0].part_of(wanted.d_parameters),
         weights[1].part_of(wanted.d_parameters), wanted.add_to_parameters, d_x, of_x.add});
  }

  void tangent_tile(const Workspace& work, TileMemory tile, const float* direction) const override {
    work.simd.layer_norm_tangent(on(tile),
                                 {weights[0].part_of(direction), weights[1].part_of(direction),
                                  tangent_of(sources[0], tile), tile.gradients + at});
  }

  float epsilon_;
};

}  // namespace fastrl
