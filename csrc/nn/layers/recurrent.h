// An LSTM or a GRU. On sequences it backpropagates through time, and each sequence starts from the
// hidden state in its first input vector. Otherwise each sample takes one step from its own hidden
// state, and the layer's features are then the next one.
#pragma once

#include <algorithm>

#include "nn/layer.h"

namespace fastrl {

class Recurrent final : public Layer {
 public:
  // `tensors` are in the order of `RecurrentWeights`. An input vector holds the hidden state from
  // its column `first_state` on.
  Recurrent(Source source, Cell kind, Index size, const std::vector<Weights>& tensors,
            Index first_state)
      : cell_{kind,
              source.size,
              size,
              {tensors[0].values, tensors[1].values, tensors[2].values, tensors[3].values}},
        first_state_(first_state) {
    sources = {source};
    weights = tensors;
    outputs = size;
  }

  Index first_state() const { return first_state_; }
  Index features() const override { return cell_.state_size(); }

  Index saved_floats_per_row() const override {
    return Unrolled::saved_floats_per_row(cell_.inputs, cell_.size);
  }

  // The kernels lay out a packed matrix, a gradient for each saved float, and one more tile.
  Index scratch_size(Index rows) const override {
    return Unrolled::packed_size(cell_.inputs, cell_.size) + rows * saved_floats_per_row() +
           std::max(cell_.inputs, kGates * cell_.size) * kTileStride;
  }

  void forward(const Workspace& work) const override {
    const float *x = work.values + sources[0].at, *states = work.inputs + first_state_;
    float* const y = work.values + at;
    if (work.sequences) {
      work.simd.recurrent_forward(unrolled(work), x, states, work.row_size, work.rows,
                                  work.sequences->firsts.data(), y);
    } else {
      work.simd.f32.rows_to_tile(states, work.row_size, cell_.state_size(), work.rows, y);
      work.simd.recurrent_step(cell_, work.count, x, y, work.scratch);
    }
  }

  void backward(const Workspace& work, const Backward& wanted) const override {
    const SourceGradient of_x = wanted.sources[0];
    const auto gradient = [&](int tensor) { return weights[tensor].part_of(wanted.d_parameters); };
    float* const d_x = of_x.first < cell_.inputs ? work.gradients + sources[0].at : nullptr;
    work.simd.recurrent_backward(
        unrolled(work), {work.gradients + at, gradient(0), gradient(1), gradient(2), gradient(3),
                         wanted.add_to_parameters, d_x, of_x.add});
  }

  void tangent(const Workspace& work, const float* direction) const override {
    const auto part = [&](int tensor) { return weights[tensor].part_of(direction); };
    const float* d_x = sources[0].depends_on_parameters ? work.gradients + sources[0].at : nullptr;
    work.simd.recurrent_tangent(unrolled(work), {part(0), part(1), part(2), part(3)}, d_x,
                                work.gradients + at);
  }

 private:
  Unrolled unrolled(const Workspace& work) const {
    const Sequences& sequences = *work.sequences;
    return {cell_,
            work.count,
            Index(sequences.step_starts.size()) - 1,
            sequences.places.data(),
            sequences.step_starts.data(),
            work.tile_size,
            work.saved + saved_before * work.count,
            work.scratch};
  }

  RecurrentCell cell_;
  Index first_state_;
};

}  // namespace fastrl
