// What the native network needs of a layer. Each kind of layer is a subclass in nn/layers, with its
// SIMD kernels beside it.
#pragma once

#include <vector>

#include "core/kernels.h"
#include "nn/blocks.h"

namespace fastrl {

// A tensor of a layer's weights or biases. Its values are null if the layer has no such tensor.
struct Weights {
  static constexpr Index kNotTrained = -1;

  const float* values = nullptr;
  Index size = 0;
  Index offset = kNotTrained;  // Where it lies in the flat parameters.

  bool is_trained() const { return offset != kNotTrained; }
  // Its part of a vector that is laid out like the parameters, or null if it has none.
  template <class T>
  T* part_of(T* flat) const {
    return flat && is_trained() ? flat + offset : nullptr;
  }
};

// What a layer reads: the outputs of an earlier layer, or the network's inputs.
struct Source {
  static constexpr int kInputs = -1;

  int layer;
  Index size;
  Index at;  // Where it begins within a tile.
  bool depends_on_parameters;
};

// The memory of one tile. `gradients` is laid out like `values`, and also holds tangents.
struct TileMemory {
  Index count;
  float *values, *gradients;
};

// The samples that go through the layers together, and their memory.
struct Workspace {
  const Kernels& simd;
  Index tile_size;
  Index count = 0;
  // If this is null there is only one tile, and each sample starts from its stored hidden state.
  const Sequences* sequences = nullptr;
  float *values = nullptr, *gradients = nullptr;
  float* saved = nullptr;  // What recurrent layers keep for their backward pass.
  float* scratch = nullptr;
  // In a forward pass, the input vectors and which of them are the samples.
  const float* inputs = nullptr;
  Index row_size = 0;
  Rows rows{};
  // Null, or what `Network::transposed_weights` returns. No backward pass may then follow.
  const float* transposed_weights = nullptr;
  float* bfloat16_scratch = nullptr;  // Null unless the products are to be in bfloat16.

  Index tiles() const { return ceil_div(count, kTileRows); }
  TileMemory tile(Index index) const {
    return {least(kTileRows, count - index * kTileRows), values + index * tile_size,
            gradients + index * tile_size};
  }
};

// What a backward pass wants of a layer for one of its sources.
struct SourceGradient {
  Index first;  // The features before this one need no gradient. It is the size if none does.
  bool add;     // Another layer has already written a gradient there.
};

struct Backward {
  float* d_parameters;  // May be null.
  bool add_to_parameters;
  const SourceGradient* sources;
};

class Layer {
 public:
  virtual ~Layer() = default;

  virtual void forward(const Workspace& work) const = 0;
  // Takes the outputs' gradient, which it may overwrite, to the parameters and the sources. That
  // gradient is zero in the lanes past a tile's last sample.
  virtual void backward(const Workspace& work, const Backward& wanted) const = 0;
  // Forward-mode differentiation: sets the outputs' gradient to their derivative along `direction`,
  // a vector in parameter space. Each source that depends on the parameters holds its own.
  virtual void tangent(const Workspace& work, const float* direction) const = 0;

  // Writes its part of a vector that is laid out like the parameters. See
  // `Network::transposed_weights`.
  virtual void write_transposed_weights(float* /*flat*/) const {}

  // The features that it takes in a tile: its outputs, and then what its backward pass needs.
  virtual Index features() const { return outputs; }
  virtual Index saved_floats_per_row() const { return 0; }
  virtual Index scratch_size(Index /*rows*/) const { return 0; }
  virtual Index bfloat16_scratch_size() const { return 0; }

  std::vector<Source> sources;
  std::vector<Weights> weights;
  Index outputs = 0;
  // The network sets these two. They say where its features begin within a tile, and how many
  // floats the layers before it save for each row.
  Index at = 0, saved_before = 0;
};

// A layer that treats each sample by itself, and so works on one tile at a time.
class TileLayer : public Layer {
 public:
  void forward(const Workspace& work) const final {
    for (Index tile = 0; tile < work.tiles(); ++tile) forward_tile(work, work.tile(tile));
  }
  void backward(const Workspace& work, const Backward& wanted) const final {
    Backward of_tile = wanted;
    for (Index tile = 0; tile < work.tiles(); ++tile) {
      backward_tile(work, work.tile(tile), of_tile);
      of_tile.add_to_parameters = true;
    }
  }
  void tangent(const Workspace& work, const float* direction) const final {
    for (Index tile = 0; tile < work.tiles(); ++tile) {
      tangent_tile(work, work.tile(tile), direction);
    }
  }

 protected:
  virtual void forward_tile(const Workspace& work, TileMemory tile) const = 0;
  virtual void backward_tile(const Workspace& work, TileMemory tile,
                             const Backward& wanted) const = 0;
  virtual void tangent_tile(const Workspace& work, TileMemory tile,
                            const float* direction) const = 0;

  static const float* tangent_of(const Source& source, TileMemory tile) {
    return source.depends_on_parameters ? tile.gradients + source.at : nullptr;
  }
};

}  // namespace fastrl
