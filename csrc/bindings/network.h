#pragma once

#include <memory>

#include "bindings/bindings.h"
#include "bindings/graph.h"
#include "bindings/mlp_spec.h"

namespace fastrl {

struct BoundNetwork {
  Arguments tensors;
  std::unique_ptr<Network> compiled;
  int threads;

  // `outputs` gives the layer of each head and of each side output, by name.
  BoundNetwork(BoundGraph& graph, std::map<std::string, int> outputs, py::handle gradients,
               py::handle shift, py::handle scale, py::handle limit,
               const std::array<Index, 3>& row, std::optional<Index> continues, Index thread_count);
  Index required_head_size(int head) const;
};

// A tensor of inputs, bound to the network that it feeds.
struct BoundInputs {
  const BoundNetwork& network;
  Arguments tensors;
  Index rows;
  const float* inputs;

  BoundInputs(const BoundNetwork& bound, py::handle table);
  PerHead<float*> hold_heads(const HeadTensors& tables, bool written);
  // These may include the side outputs.
  Outputs hold_outputs(HeadTensors tables);
};

// The order in which samples are visited. The caller may rewrite the indices between calls.
struct RowOrder {
  Index size;
  const Index* indices;

  RowOrder(Arguments& tensors, py::handle order);
  Rows part(Index start, Index stop, Index table_rows) const;
};

struct BoundForward : BoundInputs {
  Outputs outputs;

  BoundForward(const BoundNetwork& bound, py::handle table, const HeadTensors& heads)
      : BoundInputs(bound, table), outputs(hold_outputs(heads)) {}

  void run() const {
    const py::gil_scoped_release release;
    network.compiled->forward(inputs, {nullptr, 0, rows}, outputs, network.threads);
  }
};

}  // namespace fastrl
