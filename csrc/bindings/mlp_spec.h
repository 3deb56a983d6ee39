// Reads the names of heads and activations, and the layers of a GPU's fused MLP.
#pragma once

#include <map>

#include "bindings/tensor.h"
#include "nn/mlp_spec.h"

namespace fastrl {

using LayerTuples = std::vector<std::tuple<int, Index, std::string>>;
using HeadTensors = std::map<std::string, py::object>;

inline Activation parse_activation(const std::string& name) {
  if (name == "none") return Activation::kNone;
  if (name == "tanh") return Activation::kTanh;
  if (name == "relu") return Activation::kRelu;
  if (name == "elu") return Activation::kElu;
  fail("unknown activation '", name, "'");
}

inline int parse_head(const std::string& name) {
  for (int head = 0; head < kHeadCount; ++head) {
    if (name == kHeadNames[head]) return head;
  }
  fail("unknown head '", name, "'");
}

inline std::vector<LayerSpec> parse_layers(const LayerTuples& layers) {
  std::vector<LayerSpec> specs;
  for (const auto& [source, outputs, activation] : layers) {
    specs.push_back({source, outputs, parse_activation(activation)});
  }
  return specs;
}

inline PerHead<int> parse_heads(const std::map<std::string, int>& heads) {
  PerHead<int> head_layers{kNoHead, kNoHead, kNoHead};
  for (const auto& [name, layer] : heads) head_layers[parse_head(name)] = layer;
  return head_layers;
}

}  // namespace fastrl
