#pragma once

#include <memory>

#include "bindings/bindings.h"
#include "bindings/mlp_spec.h"
#include "nn/mlp.h"

namespace fastrl {

struct BoundMlp {
  Arguments tensors;
  std::unique_ptr<Mlp> mlp;
  int threads;

  BoundMlp(Index inputs, const LayerTuples& layers, const std::map<std::string, int>& heads,
           py::handle parameters, py::handle gradients, py::handle constants, py::handle shift,
           py::handle scale, py::handle limit, const std::array<Index, 3>& row, Index thread_count);
  Index required_head_size(int head) const;
};

// A tensor of inputs, bound to the network that it feeds.
struct BoundInputs {
  const BoundMlp& network;
  Arguments tensors;
  Index rows;
  const float* inputs;

  BoundInputs(const BoundMlp& bound, py::handle table);
  PerHead<float*> hold_heads(const HeadTensors& tables, bool written);
};

// The order in which samples are visited. The caller may rewrite the indices between calls.
struct RowOrder {
  Index size;
  const Index* indices;

  RowOrder(Arguments& tensors, py::handle order);
  Rows part(Index start, Index stop, Index table_rows) const;
};

struct BoundForward : BoundInputs {
  PerHead<float*> outputs;

  BoundForward(const BoundMlp& bound, py::handle table, const HeadTensors& heads)
      : BoundInputs(bound, table), outputs(hold_heads(heads, true)) {}

  void run() const {
    const py::gil_scoped_release release;
    network.mlp->forward(inputs, {nullptr, 0, rows}, outputs, network.threads);
  }
};

}  // namespace fastrl
