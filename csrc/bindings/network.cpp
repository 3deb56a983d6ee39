#include "bindings/network.h"

namespace fastrl {
namespace {

void run_on(const BoundForward& bound, py::handle order, Index start, Index stop) {
  Arguments args;
  const Rows chosen = RowOrder(args, order).part(start, stop, bound.rows);
  require(bound.outputs.side == PerSideOutput<float*>{}, "sequences give no next hidden states");
  const py::gil_scoped_release release;
  bound.network.compiled->forward_in_order(bound.inputs, chosen, bound.outputs.heads,
                                           bound.network.threads);
}

void backward(const BoundNetwork& network, py::handle table, const HeadTensors& output_gradients,
              py::handle input_gradients) {
  BoundInputs bound(network, table);
  require(bound.rows > 0, "inputs has no rows");
  const PerHead<float*> d = bound.hold_heads(output_gradients, false);
  float* d_inputs = bound.tensors.write_optional<float>(
      input_gradients, "input_gradients", {bound.rows, network.compiled->input_size()});
  const py::gil_scoped_release release;
  network.compiled->backward(bound.inputs, bound.rows, d, d_inputs, network.threads);
}

}  // namespace

BoundNetwork::BoundNetwork(BoundGraph& graph, std::map<std::string, int> outputs,
                           py::handle gradients, py::handle shift, py::handle scale,
                           py::handle limit, const std::array<Index, 3>& row,
                           std::optional<Index> continues, Index thread_count)
    : tensors(graph.tensors), threads(checked_threads(thread_count)) {
  const Index inputs = graph.graph().source(Source::kInputs).size;
  InputScaling scaling;
  if (!shift.is_none()) {
    scaling = {tensors.read<float>(shift, "shift", {inputs}),
               tensors.read<float>(scale, "scale", {inputs}),
               tensors.read<float>(limit, "limit", {inputs})};
  }
  float* const flat = tensors.write<float>(gradients, "gradients", {graph.parameter_count});
  PerSideOutput<int> side;
  for (int index = 0; index < kSideOutputCount; ++index) {
    const auto found = outputs.extract(kSideOutputNames[index]);
    side[index] = found ? found.mapped() : kNoHead;
  }
  const PerHead<int> heads = parse_heads(outputs);
  compiled = std::make_unique<Network>(
      *std::exchange(graph.unused, std::nullopt), heads, side, RowLayout{row[0], row[1], row[2]},
      continues.value_or(Network::kNoSequences), scaling, flat, graph.parameter_count);
}

Index BoundNetwork::required_head_size(int head) const {
  require(compiled->head_size(head) > 0, "the network has no ", kHeadNames[head], " head");
  return compiled->head_size(head);
}

BoundInputs::BoundInputs(const BoundNetwork& bound, py::handle table) : network(bound) {
  const Tensor& tensor = tensors.hold(Tensor(table, "inputs"), false);
  rows = tensor.length(0, 2);
  inputs = tensor.data<float>({rows, bound.compiled->row_size()});
}

PerHead<float*> BoundInputs::hold_heads(const HeadTensors& tables, bool written) {
  PerHead<float*> data{};
  for (const auto& [name, table] : tables) {
    const int head = parse_head(name);
    const Shape shape{rows, network.required_head_size(head)};
    data[head] = tensors.hold(Tensor(table, kHeadNames[head]), written).data<float>(shape);
  }
  return data;
}

Outputs BoundInputs::hold_outputs(HeadTensors tables) {
  Outputs outputs;
  for (int index = 0; index < kSideOutputCount; ++index) {
    const auto found = tables.extract(kSideOutputNames[index]);
    if (!found) continue;
    const Index size = network.compiled->side_output_size(index);
    require(size > 0, "the network has no ", kSideOutputNames[index]);
    outputs.side[index] =
        tensors.write<float>(found.mapped(), kSideOutputNames[index], {rows, size});
  }
  outputs.heads = hold_heads(tables, true);
  return outputs;
}

RowOrder::RowOrder(Arguments& tensors, py::handle order) {
  const Tensor& tensor = tensors.hold(Tensor(order, "order"), false);
  size = tensor.length(0, 1);
  indices = tensor.data<Index>({size});
}

Rows RowOrder::part(Index start, Index stop, Index table_rows) const {
  require(0 <= start && start < stop && stop <= size, "rows ", start, " to ", stop,
          " are not a part of the ", size, " in the order");
  return checked_rows(indices, start, stop - start, table_rows);
}

void bind_network(py::module_& module) {
  py::class_<BoundNetwork>(module, "Network")
      .def(py::init<BoundGraph&, std::map<std::string, int>, py::handle, py::handle, py::handle,
                    py::handle, const std::array<Index, 3>&, std::optional<Index>, Index>())
      .def("activation_bytes_per_row",
           [](const BoundNetwork& bound) {
             return bound.compiled->floats_per_tile() * Index(sizeof(float)) / kTileRows;
           })
      .def("use_bfloat16", [](BoundNetwork& bound) { bound.compiled->use_bfloat16(); })
      .def("backward", &backward);
  py::class_<BoundForward>(module, "NetworkForward")
      .def(py::init<const BoundNetwork&, py::handle, const HeadTensors&>(), py::keep_alive<1, 2>())
      .def("run", &BoundForward::run)
      .def("run_on", &run_on);
}

}  // namespace fastrl
