// The forward and backward passes of one block through the native network, and the reduction of
// many blocks to one gradient.
#pragma once

#include <algorithm>

#include "core/threads.h"
#include "nn/network.h"

namespace fastrl {

// One thread's workspace. It runs blocks through the layers that the chosen heads need.
class Network::Pass {
 public:
  // `most_rows` is a whole number of tiles.
  Pass(const Network& network, const Kernels& simd, unsigned heads, Index most_rows)
      : network_(network),
        nodes_(network.graph_.nodes_),
        heads_(heads),
        work_{simd, network.graph_.tile_size_} {
    thread_local AlignedBuffer<float> memory;
    const Index tiles = most_rows / kTileRows;
    const Index scratch = tiles == 1 ? network.tile_scratch_size_ : network.scratch_size(most_rows);
    own_values_ = memory.reserve(tiles * (network.floats_per_tile() + work_.tile_size) + scratch);
    work_.gradients = own_values_ + tiles * network.floats_per_tile();
    work_.scratch = work_.gradients + tiles * work_.tile_size;
    work_.row_size = network.row_.size;
  }

  // Moves on to a block. Its activations go to `values`, if that is given, which needs
  // floats_per_tile() floats for each tile.
  void begin(const Block& block, float* values = nullptr) {
    work_.count = block.count;
    work_.sequences = block.sequences;
    work_.values = values ? values : own_values_;
    work_.saved = work_.values + tiles() * work_.tile_size;
  }

  void use_transposed_weights(const float* weights) { work_.transposed_weights = weights; }

  void use_any_bfloat16() {
    thread_local AlignedBuffer<float> memory;
    if (const Index size = network_.bfloat16_scratch_size_)
      work_.bfloat16_scratch = memory.reserve(size);
  }

  const Kernels& simd() const { return work_.simd; }
  Index tiles() const { return work_.tiles(); }
  float* scratch() const { return work_.scratch; }
  PerHead<float*> outputs(Index tile) const { return heads_in(work_.tile(tile).values); }
  PerHead<float*> output_gradients(Index tile) const {
    return heads_in(work_.tile(tile).gradients);
  }

  void forward(const float* inputs, Rows rows) {
    const Index width = network_.input_size();
    const InputScaling& scaling = network_.scaling_;
    const RowLayout& row = network_.row_;
    work_.inputs = inputs;
    work_.rows = rows;
    each_tile(rows, [&](TileMemory tile, Rows own) {
      simd().f32.rows_to_tile(inputs, row.size, width, own, tile.values);
      if (!scaling.shift) return;
      simd().scale_tile(tile.values, width, own.count, scaling.shift, scaling.scale, scaling.limit);
    });
    for (const Node& node : nodes_) {
      if (node.heads & heads_) node.layer->forward(work_);
    }
    if (!row.mask_size || !(heads_ & 1u << kPolicyHead)) return;
    each_tile(rows, [&](TileMemory tile, Rows own) {
      simd().f32.rows_to_tile(inputs + row.first_mask, row.size, row.mask_size, own, scratch());
      simd().mask_tile(tile.values + head_at(kPolicyHead), row.mask_size, own.count, scratch());
    });
  }

  void write_outputs(const Outputs& tensors, Rows rows) const {
    for (int head = 0; head < kHeadCount; ++head) {
      if (float* tensor = tensors.heads[head]) {
        write(work_.values + head_at(head), network_.head_size(head), tensor, rows);
      }
    }
    for (int index = 0; index < kSideOutputCount; ++index) {
      if (float* tensor = tensors.side[index]) {
        const Layer& layer = *nodes_[network_.side_outputs_[index]].layer;
        write(work_.values + layer.at, layer.features(), tensor, rows);
      }
    }
  }

  // Writes the gradient of the last `width` inputs.
  void write_input_gradients(Index width, float* tensor, Rows rows) const {
    write(work_.gradients + (network_.input_size() - width) * kTileStride, width, tensor, rows);
  }

  void read_output_gradients(const PerHead<float*>& tensors, Rows rows) const {
    for (int head = 0; head < kHeadCount; ++head) {
      if (!tensors[head]) continue;
      const Index width = network_.head_size(head);
      each_tile(rows, [&](TileMemory tile, Rows own) {
        simd().f32.rows_to_tile(tensors[head], width, width, own, tile.gradients + head_at(head));
      });
    }
  }

  // Forward-mode differentiation: sets each output's gradient buffer to that output's derivative
  // along `direction`, a vector in parameter space.
  void tangent(const float* direction) const {
    for (const Node& node : nodes_) {
      if (!(node.heads & heads_)) continue;
      const Layer& layer = *node.layer;
      if (node.depends_on_parameters) {
        layer.tangent(work_, direction);
        continue;
      }
      for (Index tile = 0; tile < tiles(); ++tile) {
        std::fill_n(work_.tile(tile).gradients + layer.at, layer.outputs * kTileStride, 0.0f);
      }
    }
  }

  // `d_parameters` may be null. The inputs get their gradient from `first_input` on.
  void backward(float* d_parameters, bool add, Index first_input) const {
    const bool to_inputs = first_input < network_.input_size();
    const auto needs_gradient = [&](const Node& node) {
      return (d_parameters && node.depends_on_parameters) || (to_inputs && node.depends_on_inputs);
    };
    thread_local std::vector<SourceGradient> wanted;
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
      if (!(node->heads & heads_) || !needs_gradient(*node)) continue;
      wanted.clear();
      for (const Source& source : node->layer->sources) {
        Index first = first_input;
        if (source.layer != Source::kInputs) {
          first = needs_gradient(nodes_[source.layer]) ? 0 : source.size;
        }
        wanted.push_back({first, bool(node->later_readers[wanted.size()] & heads_)});
      }
      node->layer->backward(work_, {d_parameters, add, wanted.data()});
    }
  }

 private:
  Index head_at(int head) const { return nodes_[network_.heads_[head]].layer->at; }

  PerHead<float*> heads_in(float* memory) const {
    PerHead<float*> found{};
    for (int head = 0; head < kHeadCount; ++head) {
      if (network_.heads_[head] != kNoHead) found[head] = memory + head_at(head);
    }
    return found;
  }

  template <class Visit>
  void each_tile(Rows rows, const Visit& visit) const {
    for (Index tile = 0; tile < tiles(); ++tile) {
      visit(work_.tile(tile), rows.slice(tile * kTileRows, kTileRows));
    }
  }

  // Copies features of every tile into the `rows` of a tensor. `first` is their first tile.
  void write(const float* first, Index width, float* tensor, Rows rows) const {
    for (Index index = 0; index < tiles(); ++index) {
      const float* tile = first + index * work_.tile_size;
      const Rows own = rows.slice(index * kTileRows, kTileRows);
      if (!own.indices) {
        simd().f32.tile_to_rows(tile, width, own.count, tensor + own.first * width, width);
        continue;
      }
      for (Index r = 0; r < own.count; ++r) {
        for (Index i = 0; i < width; ++i) tensor[own[r] * width + i] = tile[i * kTileStride + r];
      }
    }
  }

  const Network& network_;
  const std::vector<Node>& nodes_;
  unsigned heads_;
  Workspace work_;
  float* own_values_;
};

template <class Visit>
void Network::for_each_block(const Blocks& blocks, Towers towers, int threads,
                             const Visit& visit) const {
  const Kernels& simd = kernels();
  const Index parts = gradient_parts(blocks);
  parallel_for(towers.count * parts, threads, [&](Index number) {
    const Index part = number % parts;
    const unsigned heads = towers.heads[number / parts];
    Pass pass(*this, simd, heads, blocks.most_rows());
    pass.use_any_bfloat16();
    const Index first = blocks.size() * part / parts, last = blocks.size() * (part + 1) / parts;
    for (Index index = first; index < last; ++index) {
      const Task task{heads, part, index == first, blocks[index]};
      pass.begin(task.block);
      visit(pass, task);
    }
  });
}

template <class Seed>
void Network::differentiate(const Blocks& blocks, Towers towers, float* d_inputs, int threads,
                            const Seed& seed) {
  const std::lock_guard lock(gradient_mutex_);
  const Kernels& simd = kernels();
  const Index parts = gradient_parts(blocks);
  const Index stride = round_up(parameter_count_, kMaxLanes);
  float* partial = partial_gradients_.reserve((parts - 1) * stride);
  const bool overwrites = overwrites_every_gradient(towers.all());

  for_each_block(blocks, towers, threads, [&](Pass& pass, const Task& task) {
    seed(pass, task);
    float* d_parameters = task.part == 0 ? gradients_ : partial + (task.part - 1) * stride;
    if (task.begins_part && !overwrites) std::fill_n(d_parameters, parameter_count_, 0.0f);
    pass.backward(d_parameters, !(task.begins_part && overwrites), d_inputs ? 0 : input_size());
    if (!d_inputs) return;
    pass.write_input_gradients(input_size(), d_inputs,
                               {nullptr, task.block.start, task.block.count});
  });
  if (parts == 1) return;
  const ParameterBlocks sums(parameter_count_);
  parallel_for(sums.count(), threads, [&](Index block) {
    const Index start = sums.start(block), size = sums.size(block);
    for (Index part = 1; part < parts; ++part) {
      simd.add(gradients_ + start, partial + (part - 1) * stride + start, size);
    }
  });
}

}  // namespace fastrl
