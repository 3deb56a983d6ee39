#pragma once

#include <optional>

#include "bindings/tensor.h"
#include "nn/network.h"

namespace fastrl {

// A graph of layers that Python is building, with the tensors that those layers read.
struct BoundGraph {
  Arguments tensors;
  const float* parameters;
  Index parameter_count;
  std::optional<Graph> unused;  // A network takes the graph away.

  BoundGraph(Index inputs, py::handle flat);
  Graph& graph();
  // A tensor that is a view of the flat parameters is trained, and any other is a constant.
  Weights hold(py::handle object, const char* name, const Shape& shape);
};

}  // namespace fastrl
