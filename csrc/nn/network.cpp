#include "nn/network.h"

#include <algorithm>
#include <utility>

#include "nn/layers/dense.h"
#include "nn/layers/recurrent.h"
#include "nn/layers/sum.h"
#include "nn/pass.h"

namespace fastrl {
namespace {

constexpr Index kMaxWidth = Index(1) << 24, kMaxLayers = 4096;
constexpr Index kMaxGradientParts = 32;
constexpr Index kPartialGradientBudget = Index(1) << 26;  // floats
constexpr Index kForwardRowsPerTask = 2 * kTileRows;

constexpr unsigned side_bit(int index) { return 1u << (kHeadCount + index); }

}  // namespace

Graph::Graph(Index inputs) : input_size_(inputs) {
  require(inputs >= 1 && inputs <= kMaxWidth, "a network takes 1 to ", kMaxWidth, " inputs, not ",
          inputs);
  tile_size_ = inputs * kTileStride;
}

Source Graph::source(int layer) const {
  require(layer >= Source::kInputs && layer < int(nodes_.size()), "layer ", nodes_.size(),
          " reads layer ", layer, ", which does not come before it");
  if (layer == Source::kInputs) return {layer, input_size_, 0, false};
  const Node& node = nodes_[layer];
  return {layer, node.layer->outputs, node.layer->at, node.depends_on_parameters};
}

int Graph::add(std::unique_ptr<Layer> layer) {
  require(Index(nodes_.size()) < kMaxLayers, "a network has at most ", kMaxLayers, " layers");
  require(layer->outputs >= 1 && layer->outputs <= kMaxWidth, "a layer has 1 to ", kMaxWidth,
          " units, not ", layer->outputs);
  layer->at = tile_size_;
  layer->saved_before = saved_floats_per_row_;
  tile_size_ += layer->features() * kTileStride;
  saved_floats_per_row_ += layer->saved_floats_per_row();
  Node node;
  for (const Weights& tensor : layer->weights) node.depends_on_parameters |= tensor.is_trained();
  for (const Source& read : layer->sources) {
    node.depends_on_parameters |= read.depends_on_parameters;
    node.depends_on_inputs |= read.layer == Source::kInputs || nodes_[read.layer].depends_on_inputs;
  }
  node.layer = std::move(layer);
  nodes_.push_back(std::move(node));
  return int(nodes_.size()) - 1;
}

unsigned Outputs::bits() const {
  unsigned found = heads_of(heads);
  for (int index = 0; index < kSideOutputCount; ++index) found |= side[index] ? side_bit(index) : 0;
  return found;
}

Network::Network(Graph graph, PerHead<int> heads, PerSideOutput<int> side, RowLayout row,
                 Index continues, InputScaling scaling, float* gradients, Index parameter_count)
    : graph_(std::move(graph)),
      heads_(heads),
      side_outputs_(side),
      row_(row),
      continues_(continues),
      scaling_(scaling),
      gradients_(gradients),
      parameter_count_(parameter_count) {
  check_heads();
  require(row.size >= input_size() && row.size <= 4 * kMaxWidth, "a row of ", row.size,
          " cannot hold ", input_size(), " inputs");
  require(row.mask_size >= 0 && row.mask_size <= head_size(kPolicyHead) && row.first_mask >= 0 &&
              row.first_mask <= row.size - row.mask_size,
          "a mask of ", row.mask_size, " does not fit the row or the policy");
  for (int head = 0; head < kHeadCount; ++head) mark_what_feeds(heads[head], 1u << head);
  for (int index = 0; index < kSideOutputCount; ++index)
    mark_what_feeds(side[index], side_bit(index));
  for (const Node& node : graph_.nodes_) {
    const auto* layer = dynamic_cast<const Recurrent*>(node.layer.get());
    if (!layer) continue;
    require(layer->first_state() >= 0 && layer->first_state() <= row.size - layer->features() &&
                continues >= 0 && continues < row.size,
            "a row of ", row.size, " does not hold this hidden state and its sequence flag");
    recurrent_heads_ |= node.heads;
  }
  plan_backward_passes();
  tile_scratch_size_ = scratch_size(kTileRows);
}

// A mask and a loss may overwrite a head's outputs, so no backward pass may need those.
void Network::check_heads() const {
  const int count = int(graph_.nodes_.size());
  for (int head = 0; head < kHeadCount; ++head) {
    const int last = heads_[head];
    if (last == kNoHead) continue;
    require(last >= 0 && last < count && readers_of(last).empty() &&
                std::count(heads_.begin(), heads_.end(), last) == 1,
            "the ", kHeadNames[head], " head must be a last layer of its own, not layer ", last);
    const Layer* layer = graph_.nodes_[last].layer.get();
    const auto* dense = dynamic_cast<const Dense*>(layer);
    require(
        dense ? dense->activation() == Activation::kNone : bool(dynamic_cast<const Sum*>(layer)),
        "the ", kHeadNames[head], " head must be linear");
  }
  for (const int layer : side_outputs_) {
    if (layer == kNoHead) continue;
    // All that these two kinds keep in a tile is their output.
    const Layer* found = layer >= 0 && layer < count ? graph_.nodes_[layer].layer.get() : nullptr;
    require(dynamic_cast<const Recurrent*>(found) || dynamic_cast<const Sum*>(found), "layer ",
            layer, " has no hidden state, and is no sum");
  }
}

void Network::mark_what_feeds(int layer, unsigned bit) {
  std::vector<Node>& nodes = graph_.nodes_;
  if (layer != kNoHead) nodes[layer].heads |= bit;
  for (; layer >= 0; --layer) {
    if (!(nodes[layer].heads & bit)) continue;
    for (const Source& read : nodes[layer].layer->sources) {
      if (read.layer != Source::kInputs) nodes[read.layer].heads |= bit;
    }
  }
}

std::vector<Layer*> Network::readers_of(int layer) const {
  std::vector<Layer*> readers;
  for (const Node& node : graph_.nodes_) {
    for (const Source& read : node.layer->sources) {
      if (read.layer == layer) readers.push_back(node.layer.get());
    }
  }
  return readers;
}

void Network::plan_backward_passes() {
  std::vector<Node>& nodes = graph_.nodes_;
  std::vector<unsigned> readers_so_far(nodes.size() + 1);  // The inputs come first.
  std::vector<std::pair<Index, Index>> trained;
  for (int index = int(nodes.size()) - 1; index >= 0; --index) {
    Node& node = nodes[index];
    for (const Source& read : node.layer->sources) {
      node.later_readers.push_back(readers_so_far[read.layer + 1]);
      readers_so_far[read.layer + 1] |= node.heads;
    }
    for (const Weights& tensor : node.layer->weights) {
      if (tensor.is_trained()) trained.emplace_back(tensor.offset, tensor.size);
    }
    auto* dense = dynamic_cast<Dense*>(node.layer.get());
    if (!dense || dense->activation() != Activation::kRelu) continue;
    std::vector<Dense*> readers;
    for (Layer* reader : readers_of(index)) readers.push_back(dynamic_cast<Dense*>(reader));
    if (!std::count(readers.begin(), readers.end(), nullptr)) dense->leave_relu_to(readers);
  }
  std::sort(trained.begin(), trained.end());
  Index covered = 0;
  for (const auto& [offset, size] : trained) {
    if (offset != covered) return;
    covered += size;
  }
  owns_each_parameter_once_ = covered == parameter_count_;
}

Index Network::scratch_size(Index rows) const {
  Index size = 0;
  for (const Node& node : graph_.nodes_) size = std::max(size, node.layer->scratch_size(rows));
  for (int head = 0; head < kHeadCount; ++head) {
    size = std::max(size, kLossScratchTiles * head_size(head) * kTileStride);
  }
  return size;
}

void Network::use_bfloat16() {
  for (const Node& node : graph_.nodes_) {
    bfloat16_scratch_size_ = std::max(bfloat16_scratch_size_, node.layer->bfloat16_scratch_size());
  }
}

Index Network::head_size(int head) const {
  return heads_[head] == kNoHead ? 0 : graph_.nodes_[heads_[head]].layer->outputs;
}

Index Network::side_output_size(int index) const {
  return side_outputs_[index] == kNoHead ? 0
                                         : graph_.nodes_[side_outputs_[index]].layer->features();
}

bool Network::reads_inputs(unsigned heads) const {
  return std::any_of(graph_.nodes_.begin(), graph_.nodes_.end(), [&](const Node& node) {
    return node.depends_on_inputs && (node.heads & heads);
  });
}

Network::Towers Network::towers_of(const Loss& loss) const {
  const unsigned heads = loss.heads(), critic = 1u << kValueHead, actor = heads & ~critic;
  const bool can_split = actor && actor != heads && loss.has_separate_value_term();
  const auto is_shared = [&](const Node& node) {
    return (node.heads & actor) && (node.heads & critic);
  };
  const std::vector<Node>& nodes = graph_.nodes_;
  if (!can_split || std::any_of(nodes.begin(), nodes.end(), is_shared)) return heads;
  return overwrites_every_gradient(heads) ? Towers(actor, critic) : heads;
}

bool Network::overwrites_every_gradient(unsigned heads) const {
  const auto runs = [&](const Node& node) { return node.heads & heads; };
  return owns_each_parameter_once_ && std::all_of(graph_.nodes_.begin(), graph_.nodes_.end(), runs);
}

Blocks Network::blocks_of(const float* inputs, Rows rows, unsigned heads) const {
  if (heads & recurrent_heads_) return Blocks(inputs + continues_, row_.size, rows);
  return Blocks(rows.count);
}

// Each partial gradient costs a pass over the parameters, so a part takes at least two tiles where
// there are enough.
Index Network::gradient_parts(const Blocks& blocks) const {
  const Index affordable = kPartialGradientBudget / std::max<Index>(parameter_count_, 1);
  const Index wanted = std::min({blocks.tiles() / 2, affordable, kMaxGradientParts});
  return least(blocks.size(), std::max<Index>(2, wanted));
}

void Network::forward(const float* inputs, Rows range, const Outputs& outputs, int threads,
                      const float* transposed_weights) const {
  const Kernels& simd = kernels();
  parallel_for(ceil_div(range.count, kForwardRowsPerTask), threads, [&](Index task) {
    Pass pass(*this, simd, outputs.bits(), kTileRows);
    pass.use_transposed_weights(transposed_weights);
    const Rows share = range.slice(task * kForwardRowsPerTask, kForwardRowsPerTask);
    for (Index start = 0; start < share.count; start += kTileRows) {
      const Rows rows = share.slice(start, kTileRows);
      pass.begin({start, rows.count, 0, nullptr});
      pass.forward(inputs, rows);
      pass.write_outputs(outputs, rows);
    }
  });
}

std::vector<float> Network::transposed_weights(const Outputs& outputs) const {
  std::vector<float> flat(parameter_count_);
  for (const Node& node : graph_.nodes_) {
    if (node.heads & outputs.bits()) node.layer->write_transposed_weights(flat.data());
  }
  return flat;
}

void Network::forward_in_order(const float* inputs, Rows rows, PerHead<float*> outputs,
                               int threads) const {
  const unsigned heads = heads_of(outputs);
  for_each_block(blocks_of(inputs, rows, heads), heads, threads, [&](Pass& pass, const Task& task) {
    const Rows own = rows.slice(task.block.start, task.block.count);
    pass.forward(inputs, own);
    pass.write_outputs({outputs}, own);
  });
}

void Network::backward(const float* inputs, Index count, PerHead<float*> d_outputs, float* d_inputs,
                       int threads) {
  const unsigned heads = heads_of(d_outputs);
  if (d_inputs && !reads_inputs(heads)) {
    std::fill_n(std::exchange(d_inputs, nullptr), count * input_size(), 0.0f);
  }
  const Blocks blocks = blocks_of(inputs, {nullptr, 0, count}, heads);
  differentiate(blocks, heads, d_inputs, threads, [&](Pass& pass, const Task& task) {
    const Rows rows{nullptr, task.block.start, task.block.count};
    pass.forward(inputs, rows);
    pass.read_output_gradients(d_outputs, rows);
  });
}

void Network::input_gradients(const float* inputs, Index count, PerHead<float*> outputs,
                              PerHead<float*> d_outputs, Index width, float* d_inputs,
                              int threads) const {
  const unsigned heads = heads_of(outputs);
  const Blocks blocks = blocks_of(inputs, {nullptr, 0, count}, heads);
  for_each_block(blocks, heads, threads, [&](Pass& pass, const Task& task) {
    const Rows rows{nullptr, task.block.start, task.block.count};
    pass.forward(inputs, rows);
    pass.write_outputs({outputs}, rows);
    pass.read_output_gradients(d_outputs, rows);
    pass.backward(nullptr, false, input_size() - width);
    pass.write_input_gradients(width, d_inputs, rows);
  });
}

std::vector<double> Network::evaluate(const float* inputs, Rows rows, Loss& loss,
                                      bool with_gradient, int threads) {
  const unsigned heads = loss.heads();
  const bool shared_log_std =
      (heads & 1u << kLogStdHead) && !graph_.nodes_[heads_[kLogStdHead]].depends_on_inputs;
  const Blocks blocks = blocks_of(inputs, rows, heads);
  loss.begin(rows, gradient_parts(blocks));
  const auto visit = [&](Pass& pass, const Task& task) {
    const Rows own = rows.slice(task.block.start, task.block.count);
    pass.forward(inputs, own);
    for (Index tile = 0; tile < pass.tiles(); ++tile) {
      loss.add_tile({pass.simd(), task.part, own.slice(tile * kTileRows, kTileRows), task.heads,
                     pass.outputs(tile), pass.output_gradients(tile), pass.scratch(),
                     shared_log_std});
    }
  };
  // The results are the same either way, and one thread would only gather the inputs twice.
  const Towers towers = threads > 1 ? towers_of(loss) : heads;
  if (with_gradient) {
    differentiate(blocks, towers, nullptr, threads, visit);
  } else {
    for_each_block(blocks, towers, threads, visit);
  }
  return loss.finish(rows);
}

}  // namespace fastrl
