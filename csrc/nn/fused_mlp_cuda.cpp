// Lays the fused network out in shared memory. This runs on the host.
#include <algorithm>
#include <climits>

#include "nn/fused_mlp_cuda.h"

namespace fastrl::cuda {
namespace {

constexpr Index kMostWidth = 1 << 12;

// A tree of layers, with each one's inputs and the place of its parameters.
struct LayerTree {
  const std::vector<LayerSpec>& layers;
  std::vector<Index> inputs, first_parameters;
  Index parameter_count = 0, constant_count = 0;

  LayerTree(Index network_inputs, const std::vector<LayerSpec>& specs) : layers(specs) {
    require(layers.size() <= FusedMlp::kMostTowers * Tower::kMostLayers + kHeadCount,
            "a fused network cannot have ", layers.size(), " layers");
    for (const LayerSpec& layer : layers) {
      require(layer.source >= LayerSpec::kConstant && layer.source < int(inputs.size()), "layer ",
              inputs.size(), " reads layer ", layer.source, ", which does not come before it");
      require(layer.outputs >= 1 && layer.outputs <= kMostWidth, "a fused layer has 1 to ",
              kMostWidth, " units, not ", layer.outputs);
      Index width = layer.source == LayerSpec::kInput ? network_inputs : 0;
      if (layer.source >= 0) width = layers[layer.source].outputs;
      Index& count = layer.source == LayerSpec::kConstant ? constant_count : parameter_count;
      inputs.push_back(width);
      first_parameters.push_back(count);
      count += layer.outputs * (width + 1);
    }
  }

  OutputGroup group(int layer, int first_output) const {
    const int count = int(layers[layer].outputs), first = int(first_parameters[layer]);
    return {first_output, count, inputs[layer] ? first : OutputGroup::kNone,
            first + count * int(inputs[layer]), layers[layer].source == LayerSpec::kConstant};
  }
};

// Appends a layer whose outputs are those of the tree's `parts`, side by side.
void add_layer(Tower& tower, const LayerTree& tree, const std::vector<int>& parts) {
  require(tower.depth < Tower::kMostLayers, "a fused network is at most ", Tower::kMostLayers,
          " layers deep");
  FusedLayer layer{};
  layer.inputs = int(tree.inputs[parts[0]]);
  layer.activation = tree.layers[parts[0]].activation;
  int outputs = 0;
  for (const int part : parts) {
    layer.groups[layer.group_count++] = tree.group(part, outputs);
    outputs += int(tree.layers[part].outputs);
  }
  layer.padded_inputs = int(round_up(layer.inputs, 4));
  layer.padded_outputs = int(round_up(outputs, 4));
  if (tower.depth > 0) {
    layer.weights_at = tower.weight_floats();
    layer.inputs_at = tower.last().outputs_at();
  }
  tower.layers[tower.depth++] = layer;
}

// Plans the tower that ends in these `heads`, and increments `uses` for each layer that it takes.
Tower plan_tower(const LayerTree& tree, const PerHead<int>& head_layers,
                 const std::vector<int>& heads, std::vector<int>& uses) {
  Tower tower{};
  std::vector<int> hidden, last;
  int source = tree.layers[head_layers[heads[0]]].source;
  for (; source >= 0; source = tree.layers[source].source) hidden.insert(hidden.begin(), source);
  require(source == LayerSpec::kInput, "the ", kHeadNames[heads[0]], " head reads no inputs");
  for (const int layer : hidden) {
    add_layer(tower, tree, {layer});
    ++uses[layer];
  }
  for (const int head : heads) {
    const int layer = head_layers[head];
    require(tree.layers[layer].activation == Activation::kNone, "the ", kHeadNames[head],
            " head must be linear");
    last.push_back(layer);
    ++uses[layer];
  }
  add_layer(tower, tree, last);
  std::fill_n(tower.head_at, kHeadCount, kNoHead);
  for (std::size_t i = 0; i < heads.size(); ++i)
    tower.head_at[heads[i]] = tower.last().groups[i].first;
  return tower;
}

Index shared_bytes_of(const Tower& tower) {
  std::vector<Index> widths{tower.layers[0].inputs};
  for (int i = 0; i < tower.depth; ++i) widths.push_back(tower.layers[i].padded_outputs);
  return tower_shared_bytes(widths);
}

}  // namespace

Index tower_shared_bytes(const std::vector<Index>& widths) {
  Index weights = 0, features = 0, previous = 0;
  for (const Index width : widths) {
    const Index padded = round_up(width, 4);
    if (previous) weights += padded * (previous + 1);
    features += padded;
    previous = padded;
  }
  return (weights + (features + previous) * kTilePitch) * sizeof(float) +
         kTileSamples * sizeof(Index);
}

FusedMlp plan_towers(Index inputs, const std::vector<LayerSpec>& layers, PerHead<int> heads,
                     RowLayout row) {
  require(inputs >= 1 && inputs <= kMostWidth, "a fused network takes 1 to ", kMostWidth,
          " inputs, not ", inputs);
  const LayerTree tree(inputs, layers);
  FusedMlp mlp{};
  for (int head = 0; head < kHeadCount; ++head) {
    if (heads[head] == kNoHead) continue;
    require(heads[head] >= 0 && heads[head] < int(layers.size()), "there is no layer ",
            heads[head]);
    mlp.head_sizes[head] = int(layers[heads[head]].outputs);
  }
  const auto source_of = [&](int head) { return layers[heads[head]].source; };

  std::vector<std::vector<int>> heads_of_towers;
  if (heads[kPolicyHead] != kNoHead) heads_of_towers.push_back({kPolicyHead});
  if (heads[kLogStdHead] != kNoHead) {
    require(mlp.head_sizes[kLogStdHead] == mlp.head_sizes[kPolicyHead] &&
                (tree.inputs[heads[kLogStdHead]] == 0 ||
                 source_of(kLogStdHead) == source_of(kPolicyHead)),
            "the log_std head must have the policy's size, and read what that reads or nothing");
    heads_of_towers[0].push_back(kLogStdHead);
  }
  if (heads[kValueHead] != kNoHead) {
    const bool shares_trunk =
        !heads_of_towers.empty() && source_of(kValueHead) == source_of(kPolicyHead);
    if (!shares_trunk) heads_of_towers.emplace_back();
    heads_of_towers.back().push_back(kValueHead);
  }
  require(!heads_of_towers.empty(), "the network has no heads");

  std::vector<int> uses(layers.size());
  for (const std::vector<int>& own : heads_of_towers) {
    const Tower& tower = mlp.towers[mlp.tower_count++] = plan_tower(tree, heads, own, uses);
    mlp.shared_bytes = std::max(mlp.shared_bytes, int(shared_bytes_of(tower)));
  }
  require(std::all_of(uses.begin(), uses.end(), [](int count) { return count == 1; }),
          "every layer of a fused network must belong to exactly one tower");

  require(row.size >= inputs && row.size <= INT_MAX, "a row of ", row.size, " cannot hold ", inputs,
          " inputs");
  require(row.mask_size >= 0 && row.mask_size <= mlp.head_sizes[kPolicyHead] &&
              row.first_mask >= 0 && row.first_mask <= row.size - row.mask_size,
          "a mask of ", row.mask_size, " does not fit the row or the policy");
  mlp.inputs = int(inputs);
  mlp.row_size = int(row.size);
  mlp.first_mask = int(row.first_mask);
  mlp.mask_size = int(row.mask_size);
  mlp.parameter_count = int(tree.parameter_count);
  mlp.constant_count = int(tree.constant_count);
  return mlp;
}

}  // namespace fastrl::cuda
