// The native network: a graph of layers over one flat parameter buffer. Samples go through it a
// block at a time, so that gather, forward, loss and backward all find their data in cache.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <vector>

#include "core/aligned_buffer.h"
#include "nn/layer.h"
#include "nn/loss.h"

namespace fastrl {

// Layers in the order in which they run. Each reads the inputs, or layers before it.
class Graph {
 public:
  explicit Graph(Index inputs);

  // Describes the outputs of a layer, or the inputs, to a layer that is about to read them.
  Source source(int layer) const;
  // Returns the layer's index.
  int add(std::unique_ptr<Layer> layer);

 private:
  friend class Network;

  struct Node {
    std::unique_ptr<Layer> layer;
    bool depends_on_parameters = false, depends_on_inputs = false;
    unsigned heads = 0;  // A bit for each head that depends on it, and one for each side output.
    // For each of its sources, the bits of the later layers that read that source too.
    std::vector<unsigned> later_readers;
  };

  Index input_size_, tile_size_, saved_floats_per_row_ = 0;
  std::vector<Node> nodes_;
};

// Outputs that only acting reads, and that get no gradient: the next hidden states of the actor's
// and the critic's recurrent layers, and the features on which gSDE's noise depends.
constexpr int kSideOutputCount = 3;
constexpr const char* kSideOutputNames[kSideOutputCount] = {"actor_memory", "critic_memory",
                                                            "sde_features"};
template <class T>
using PerSideOutput = std::array<T, kSideOutputCount>;

// Row-major tensors for the heads and for the side outputs. Null ones are not evaluated.
struct Outputs {
  PerHead<float*> heads{};
  PerSideOutput<float*> side{};

  unsigned bits() const;
};

class Network {
 public:
  static constexpr Index kNoSequences = -1;

  // `heads` and `side` give the layer of each output, or kNoHead. With recurrent layers, the
  // column `continues` of an input vector says whether that sample follows the one before it.
  Network(Graph graph, PerHead<int> heads, PerSideOutput<int> side, RowLayout row, Index continues,
          InputScaling scaling, float* gradients, Index parameter_count);

  Index input_size() const { return graph_.input_size_; }
  Index row_size() const { return row_.size; }
  Index parameter_count() const { return parameter_count_; }
  // The floats that hold the inputs and activations of one tile's samples.
  Index floats_per_tile() const {
    return graph_.tile_size_ + kTileRows * graph_.saved_floats_per_row_;
  }
  // Zero for an output that the network lacks.
  Index head_size(int head) const;
  Index side_output_size(int index) const;
  bool reads_inputs(unsigned heads) const;

  // From now on, wide dense layers multiply in bfloat16, except in `forward`.
  void use_bfloat16();

  // Evaluates only the layers that the outputs need. Each sample starts from its own hidden state.
  void forward(const float* inputs, Rows range, const Outputs& outputs, int threads,
               const float* transposed_weights = nullptr) const;
  // A copy of the dense layers' weights that speeds up `forward` on a few samples, by putting the
  // outputs along the lanes. It is valid until the parameters change.
  std::vector<float> transposed_weights(const Outputs& outputs) const;
  // This and all that follow run over sequences, if the network is recurrent.
  void forward_in_order(const float* inputs, Rows rows, PerHead<float*> outputs, int threads) const;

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
  class Pass;
  using Node = Graph::Node;

  // The heads of a pass, in one or two groups that share no layer. If the actor and the critic each
  // have their own threads, no weights or gradients move between the cores' caches.
  struct Towers {
    Index count;
    unsigned heads[2];

    Towers(unsigned all) : count(1), heads{all, 0} {}
    Towers(unsigned first, unsigned second) : count(2), heads{first, second} {}
    unsigned all() const { return heads[0] | heads[1]; }
  };

  // Blocks are grouped into parts. One thread takes a part's blocks in order, through one tower.
  struct Task {
    unsigned heads;
    Index part;
    bool begins_part;
    Block block;
  };

  void mark_what_feeds(int layer, unsigned bit);
  void check_heads() const;
  void plan_backward_passes();
  std::vector<Layer*> readers_of(int layer) const;
  Index scratch_size(Index rows) const;

  Towers towers_of(const Loss& loss) const;
  // Whether a backward pass from those heads writes the gradient of each parameter just once.
  bool overwrites_every_gradient(unsigned heads) const;
  Blocks blocks_of(const float* inputs, Rows rows, unsigned heads) const;
  // How many copies of the gradient a pass over those blocks holds at once.
  Index gradient_parts(const Blocks& blocks) const;
  template <class Visit>
  void for_each_block(const Blocks& blocks, Towers towers, int threads, const Visit& visit) const;
  // `seed(pass, task)` sets a block's activations and the gradients of its outputs.
  template <class Seed>
  void differentiate(const Blocks& blocks, Towers towers, float* d_inputs, int threads,
                     const Seed& seed);

  Graph graph_;
  PerHead<int> heads_;
  PerSideOutput<int> side_outputs_;
  RowLayout row_;
  Index continues_;
  InputScaling scaling_;
  float* gradients_;
  Index parameter_count_, tile_scratch_size_ = 0;
  Index bfloat16_scratch_size_ = 0;  // Zero unless bfloat16 is in use.
  unsigned recurrent_heads_ = 0;
  // Whether each parameter belongs to exactly one layer, which may then overwrite its gradient.
  bool owns_each_parameter_once_ = false;
  std::mutex gradient_mutex_;
  AlignedBuffer<float> partial_gradients_;
};

}  // namespace fastrl
