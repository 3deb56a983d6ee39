#include "bindings/mlp.h"

namespace fastrl {
namespace {

void run_on(const BoundForward& bound, py::handle order, Index start, Index stop) {
  Arguments args;
  const Rows chosen = RowOrder(args, order).part(start, stop, bound.rows);
  const py::gil_scoped_release release;
  bound.network.mlp->forward(bound.inputs, chosen, bound.outputs, bound.network.threads);
}

void backward(const BoundMlp& network, py::handle table, const HeadTensors& output_gradients,
              py::handle input_gradients) {
  BoundInputs bound(network, table);
  require(bound.rows > 0, "inputs has no rows");
  const PerHead<float*> d = bound.hold_heads(output_gradients, false);
  float* d_inputs = bound.tensors.write_optional<float>(input_gradients, "input_gradients",
                                                        {bound.rows, network.mlp->input_size()});
  const py::gil_scoped_release release;
  network.mlp->backward(bound.inputs, bound.rows, d, d_inputs, network.threads);
}

}  // namespace

BoundMlp::BoundMlp(Index inputs, const LayerTuples& layers, const std::map<std::string, int>& heads,
                   py::handle parameters, py::handle gradients, py::handle constants,
                   py::handle shift, py::handle scale, py::handle limit,
                   const std::array<Index, 3>& row, Index thread_count)
    : threads(checked_threads(thread_count)) {
  mlp = std::make_unique<Mlp>(inputs, parse_layers(layers), parse_heads(heads),
                              RowLayout{row[0], row[1], row[2]});
  InputScaling scaling;
  if (!shift.is_none()) {
    scaling = {tensors.read<float>(shift, "shift", {inputs}),
               tensors.read<float>(scale, "scale", {inputs}),
               tensors.read<float>(limit, "limit", {inputs})};
  }
  const Shape flat{mlp->parameter_count()};
  const float* weights = tensors.read<float>(parameters, "parameters", flat);
  const Index fixed = mlp->constant_count();
  mlp->bind(weights, tensors.write<float>(gradients, "gradients", flat),
            fixed ? tensors.read<float>(constants, "constants", {fixed}) : nullptr, scaling);
}

Index BoundMlp::required_head_size(int head) const {
  require(mlp->head_size(head) > 0, "the network has no ", kHeadNames[head], " head");
  return mlp->head_size(head);
}

BoundInputs::BoundInputs(const BoundMlp& bound, py::handle table) : network(bound) {
  const Tensor& tensor = tensors.hold(Tensor(table, "inputs"), false);
  rows = tensor.length(0, 2);
  inputs = tensor.data<float>({rows, bound.mlp->row_size()});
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

void bind_mlp(py::module_& module) {
  py::class_<BoundMlp>(module, "Mlp")
      .def(py::init<Index, const LayerTuples&, const std::map<std::string, int>&, py::handle,
                    py::handle, py::handle, py::handle, py::handle, py::handle,
                    const std::array<Index, 3>&, Index>())
      .def("activation_bytes_per_row",
           [](const BoundMlp& bound) {
             return bound.mlp->tile_size() * Index(sizeof(float)) / kTileRows;
           })
      .def("backward", &backward);
  py::class_<BoundForward>(module, "MlpForward")
      .def(py::init<const BoundMlp&, py::handle, const HeadTensors&>(), py::keep_alive<1, 2>())
      .def("run", &BoundForward::run)
      .def("run_on", &run_on);
  module.attr("INPUT") = LayerSpec::kInput;
  module.attr("NOTHING") = LayerSpec::kNothing;
  module.attr("CONSTANT") = LayerSpec::kConstant;
}

}  // namespace fastrl
