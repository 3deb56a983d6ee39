#include "bindings/mlp.h"

#include "bindings/ppo.h"

namespace fastrl {
namespace {

Activation parse_activation(const std::string& name) {
  if (name == "none") return Activation::kNone;
  if (name == "tanh") return Activation::kTanh;
  if (name == "relu") return Activation::kRelu;
  if (name == "elu") return Activation::kElu;
  fail("unknown activation '", name, "'");
}

int parse_head(const std::string& name) {
  for (int head = 0; head < kHeadCount; ++head) {
    if (name == kHeadNames[head]) return head;
  }
  fail("unknown head '", name, "'");
}

struct BoundPpoGradient : BoundInputs {
  const PpoBatch<float>* batch;
  Index order_size;
  const Index* order;

  BoundPpoGradient(const BoundMlp& bound, py::handle table, const BoundPpoBatch& recorded,
                   py::handle row_order)
      : BoundInputs(bound, table), batch(std::get_if<PpoBatch<float>>(&recorded.batch)) {
    require(batch, "the native network needs a float32 batch");
    require(recorded.rows == rows, "the batch has ", recorded.rows, " rows and the inputs ", rows);
    const auto expect_head = [&](int head, Index size) {
      require(bound.required_head_size(head) == size, "the ", kHeadNames[head], " head has ",
              bound.mlp->head_size(head), " outputs where the batch needs ", size);
    };
    if (batch->advantages) expect_head(kPolicyHead, batch->action_size);
    if (batch->actions) expect_head(kLogStdHead, batch->action_size);
    if (batch->returns) expect_head(kValueHead, 1);
    const Tensor& tensor = tensors.hold(Tensor(row_order, "order"), false);
    order_size = tensor.length(0, 1);
    order = tensor.data<Index>({order_size});
  }

  std::array<double, 6> run(Index start, Index stop) const {
    require(0 <= start && start < stop && stop <= order_size, "rows ", start, " to ", stop,
            " are not a part of the ", order_size, " in the order");
    const py::gil_scoped_release release;
    const Rows minibatch = checked_rows(order, start, stop - start, rows);
    return flatten(network.mlp->ppo_gradient(inputs, *batch, minibatch, network.threads));
  }
};

void backward(const BoundMlp& network, py::handle table, const HeadTensors& output_gradients,
              py::handle input_gradients) {
  BoundInputs bound(network, table);
  require(bound.rows > 0, "inputs has no rows");
  const PerHead<float*> d = bound.hold_heads(output_gradients, false);
  float* d_inputs = bound.tensors.write_optional<float>(input_gradients, "input_gradients",
                                                        {bound.rows, network.mlp->input_size()});
  const py::gil_scoped_release release;
  network.mlp->backward(bound.inputs, bound.rows, {d[0], d[1], d[2]}, d_inputs, network.threads);
}

}  // namespace

BoundMlp::BoundMlp(Index inputs, const LayerTuples& layers, const std::map<std::string, int>& heads,
                   py::handle parameters, py::handle gradients, py::handle shift, py::handle scale,
                   float clip, Index thread_count)
    : threads(checked_threads(thread_count)) {
  std::vector<LayerSpec> specs;
  for (const auto& [source, outputs, activation] : layers) {
    specs.push_back({source, outputs, parse_activation(activation)});
  }
  PerHead<int> head_layers{kNoHead, kNoHead, kNoHead};
  for (const auto& [name, layer] : heads) head_layers[parse_head(name)] = layer;
  mlp = std::make_unique<Mlp>(inputs, specs, head_layers);
  InputScaling scaling;
  if (!shift.is_none()) {
    scaling = {tensors.read<float>(shift, "shift", {inputs}),
               tensors.read<float>(scale, "scale", {inputs}), clip};
  }
  const Shape flat{mlp->parameter_count()};
  const float* weights = tensors.read<float>(parameters, "parameters", flat);
  mlp->bind(weights, tensors.write<float>(gradients, "gradients", flat), scaling);
}

Index BoundMlp::required_head_size(int head) const {
  require(mlp->head_size(head) > 0, "the network has no ", kHeadNames[head], " head");
  return mlp->head_size(head);
}

BoundInputs::BoundInputs(const BoundMlp& bound, py::handle table) : network(bound) {
  const Tensor& tensor = tensors.hold(Tensor(table, "inputs"), false);
  rows = tensor.length(0, 2);
  inputs = tensor.data<float>({rows, bound.mlp->input_size()});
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

void bind_mlp(py::module_& module) {
  py::class_<BoundMlp>(module, "Mlp")
      .def(py::init<Index, const LayerTuples&, const std::map<std::string, int>&, py::handle,
                    py::handle, py::handle, py::handle, float, Index>())
      .def("backward", &backward);
  py::class_<BoundForward>(module, "MlpForward")
      .def(py::init<const BoundMlp&, py::handle, const HeadTensors&>(), py::keep_alive<1, 2>())
      .def("run", &BoundForward::run);
  py::class_<BoundPpoGradient>(module, "MlpPpoGradient")
      .def(py::init<const BoundMlp&, py::handle, const BoundPpoBatch&, py::handle>(),
           py::keep_alive<1, 2>(), py::keep_alive<1, 4>())
      .def("run", &BoundPpoGradient::run);
  module.def("gradient_parts", [](Index rows, Index parameter_count) {
    require(rows >= 0 && rows <= Index(1) << 60, "rows is out of range: ", rows);
    return Mlp::gradient_parts(rows, parameter_count);
  });
  module.attr("INPUT") = LayerSpec::kInput;
  module.attr("NOTHING") = LayerSpec::kNothing;
}

}  // namespace fastrl
