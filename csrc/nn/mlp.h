// The native network: a tree of dense layers over one flat parameter buffer. Rows go through it a
// tile at a time, so that gather, forward, loss and backward all find their data in cache.
#pragma once

#include <array>
#include <mutex>
#include <vector>

#include "core/aligned_buffer.h"
#include "core/kernels.h"
#include "nn/loss.h"
#include "nn/mlp_spec.h"

namespace fastrl {

class Mlp {
 public:
  // `heads` gives the layer of each output. The parameters are, layer after layer, the weights as
  // [outputs, inputs] and then the biases.
  Mlp(Index inputs, const std::vector<LayerSpec>& layers, PerHead<int> heads, RowLayout row);

  void bind(const float* parameters, float* gradients, const float* constants,
            InputScaling scaling);

  Index input_size() const { return input_size_; }
  Index row_size() const { return row_.size; }
  Index parameter_count() const { return parameter_count_; }
  Index constant_count() const { return constant_count_; }
  // The floats that hold one tile's inputs and activations.
  Index tile_size() const { return feature_count_ * kTileStride; }
  // Zero for a head that the network lacks.
  Index head_size(int head) const;
  bool reads_inputs(unsigned heads) const;

  // Evaluates the heads whose outputs are not null, and only the layers that they need.
  void forward(const float* inputs, Rows range, PerHead<float*> outputs, int threads) const;

  // Computes the parameters' gradients from the outputs' gradients. `d_inputs` may be null. With
  // input scaling, it receives the gradient with respect to the scaled inputs.
  void backward(const float* inputs, Index count, PerHead<float*> d_outputs, float* d_inputs,
                int threads);

  // Computes the outputs, and backpropagates `d_outputs` to the last `width` scaled inputs, as
  // dQ/da needs. The parameters' gradients are left alone.
  void input_gradients(const float* inputs, Index count, PerHead<float*> outputs,
                       PerHead<float*> d_outputs, Index width, float* d_inputs, int threads) const;

  // Returns the loss on the given rows, and its statistics. If asked, it also sets the gradients.
  std::vector<double> evaluate(const float* inputs, Rows rows, Loss& loss, bool with_gradient,
                               int threads);

 private:
  friend class SavedForward;

  struct Layer : LayerSpec {
    Index inputs;
    Index first_parameter;
    Index first_feature;  // Where its output lies among the workspace's features.
    unsigned heads;       // A bit for each head that depends on it.
  };
  class Pass;
  // Tiles are grouped into parts, each of which one thread takes in order.
  struct Tile {
    Index part, index;
    bool begins_part;
    Rows rows;
  };

  // How many copies of the gradient a pass over `rows` rows holds at once.
  static Index gradient_parts(Index rows, Index parameter_count);

  template <class Visit>
  void for_each_tile(Rows rows, unsigned heads, int threads, const Visit& visit) const;
  // `seed(pass, tile)` sets a tile's activations and the gradients of its outputs.
  template <class Seed>
  void differentiate(Rows rows, unsigned heads, float* d_inputs, int threads, const Seed& seed);

  Index input_size_, parameter_count_ = 0, constant_count_ = 0, feature_count_ = 0,
                     scratch_size_ = 0;
  std::vector<Layer> layers_;
  PerHead<int> heads_;
  RowLayout row_;
  const float *parameters_ = nullptr, *constants_ = nullptr;
  float* gradients_ = nullptr;
  InputScaling scaling_;
  std::mutex gradient_mutex_;
  AlignedBuffer<float> partial_gradients_;
};

}  // namespace fastrl
