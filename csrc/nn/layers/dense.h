// y = activation(W x + b). Without a source it is its biases alone, as a learned log-std is.
#pragma once

#include <optional>

#include "nn/layer.h"

namespace fastrl {

class Dense final : public TileLayer {
 public:
  Dense(std::optional<Source> source, Index size, Weights matrix, Weights bias,
        Activation activation)
      : x_(source.value_or(Source{Source::kInputs, 0, 0, false})), activation_(activation) {
    if (source) sources = {*source};
    weights = {matrix, bias};
    outputs = size;
  }

  Activation activation() const { return activation_; }

  // A ReLU's derivative then costs no pass of its own: the `readers` of this layer, which must be
  // all of them, apply it within their products.
  void leave_relu_to(const std::vector<Dense*>& readers) {
    readers_apply_relu_ = true;
    for (Dense* reader : readers) reader->applies_relu_of_x_ = true;
    if (readers.size() == 1 && readers[0]->outputs == 1) single_reader_ = readers[0];
  }

  Index scratch_size(Index) const override { return dense_scratch_size(x_.size, outputs); }
  Index bfloat16_scratch_size() const override { return dense_bfloat16_size(x_.size, outputs); }

  void write_transposed_weights(float* flat) const override {
    float* const target = can_transpose() ? weights[0].part_of(flat) : nullptr;
    for (Index i = 0; target && i < x_.size; ++i) {
      for (Index j = 0; j < outputs; ++j)
        target[i * outputs + j] = weights[0].values[j * x_.size + i];
    }
  }

 private:
  bool can_transpose() const { return outputs % kTransposedOutputs == 0; }

  DenseTile on(const Workspace& work, TileMemory tile) const {
    return {x_.size,
            outputs,
            tile.count,
            activation_,
            weights[0].values,
            weights[1].values,
            tile.values + x_.at,
            tile.values + at,
            nullptr,
            work.bfloat16_scratch};
  }

  void forward_tile(const Workspace& work, TileMemory tile) const override {
    DenseTile layer = on(work, tile);
    if (can_transpose()) layer.transposed_weights = weights[0].part_of(work.transposed_weights);
    work.simd.dense_forward(layer);
  }

  void backward_tile(const Workspace& work, TileMemory tile,
                     const Backward& wanted) const override {
    const SourceGradient of_x = sources.empty() ? SourceGradient{0, false} : wanted.sources[0];
    work.simd.dense_backward(
        on(work, tile),
        {tile.gradients + at, readers_apply_relu_, weights[0].part_of(wanted.d_parameters),
         weights[1].part_of(wanted.d_parameters), wanted.add_to_parameters, tile.gradients + x_.at,
         of_x.first, of_x.add, applies_relu_of_x_, work.scratch,
         single_reader_ ? single_reader_->weights[0].values : nullptr,
         single_reader_ ? tile.gradients + single_reader_->at : nullptr});
  }

  void tangent_tile(const Workspace& work, TileMemory tile, const float* direction) const override {
    work.simd.dense_tangent(on(work, tile),
                            {weights[0].part_of(direction), weights[1].part_of(direction),
                             tangent_of(x_, tile), tile.gradients + at});
  }

  Source x_;
  Activation activation_;
  bool readers_apply_relu_ = false, applies_relu_of_x_ = false;
  const Dense* single_reader_ = nullptr;
};

}  // namespace fastrl
