// Builds the native network's graph. Each method checks a layer, adds it and returns its index.
#include "bindings/graph.h"

#include <algorithm>

#include "bindings/bindings.h"
#include "bindings/mlp_spec.h"
#include "nn/layers/dense.h"
#include "nn/layers/elementwise.h"
#include "nn/layers/layer_norm.h"
#include "nn/layers/recurrent.h"
#include "nn/layers/sde_log_std.h"
#include "nn/layers/sum.h"

namespace fastrl {
namespace {

int add_dense(BoundGraph& bound, int source, py::handle weight, py::handle bias,
              const std::string& activation) {
  const Source x = bound.graph().source(source);
  const Index outputs = Tensor(weight, "weight").length(0, 2);
  return bound.graph().add(
      std::make_unique<Dense>(x, outputs, bound.hold(weight, "weight", {outputs, x.size}),
                              bound.hold(bias, "bias", {outputs}), parse_activation(activation)));
}

int add_bias(BoundGraph& bound, py::handle bias) {
  const Index outputs = Tensor(bias, "bias").length(0, 1);
  return bound.graph().add(std::make_unique<Dense>(
      std::nullopt, outputs, Weights{}, bound.hold(bias, "bias", {outputs}), Activation::kNone));
}

int add_elementwise(BoundGraph& bound, int source, const std::string& name, float coefficient) {
  static const std::map<std::string, Function> functions{{"tanh", Function::kTanh},
                                                         {"sigmoid", Function::kSigmoid},
                                                         {"relu", Function::kRelu},
                                                         {"leaky_relu", Function::kLeakyRelu},
                                                         {"elu", Function::kElu},
                                                         {"gelu", Function::kGelu},
                                                         {"tanh_gelu", Function::kTanhGelu},
                                                         {"silu", Function::kSilu},
                                                         {"hardtanh", Function::kHardTanh}};
  require(functions.count(name), "unknown activation '", name, "'");
  return bound.graph().add(
      std::make_unique<Elementwise>(bound.graph().source(source), functions.at(name), coefficient));
}

int add_layer_norm(BoundGraph& bound, int source, py::handle gain, py::handle bias, float epsilon) {
  require(epsilon > 0, "a layer norm's epsilon must be positive, not ", epsilon);
  const Source x = bound.graph().source(source);
  return bound.graph().add(std::make_unique<LayerNorm>(
      x, bound.hold(gain, "weight", {x.size}), bound.hold(bias, "bias", {x.size}), epsilon));
}

int add_sde_log_std(BoundGraph& bound, int source, py::handle log_std, bool uses_expln,
                    bool learns_features) {
  const Source x = bound.graph().source(source);
  const Index outputs = Tensor(log_std, "log_std").length(1, 2);
  return bound.graph().add(std::make_unique<SdeLogStd>(
      x, outputs, bound.hold(log_std, "log_std", {x.size, outputs}), uses_expln, learns_features));
}

// Each term is a `Term`, with the index of a layer as its source.
int add_sum(BoundGraph& bound, Index outputs,
            const std::vector<std::tuple<int, Index, Index, Index, float>>& given) {
  require(outputs >= 1, "a sum has 1 or more units, not ", outputs);
  std::vector<Source> sources;
  std::vector<Term> terms;
  for (const auto& [layer, first, target, size, scale] : given) {
    const Source source = bound.graph().source(layer);
    require(size >= 1 && first >= 0 && first <= source.size - size && target >= 0 &&
                target <= outputs - size,
            "a term of ", size, " does not fit its source or the sum");
    const auto is_it = [&](const Source& other) { return other.layer == source.layer; };
    const Index index = std::find_if(sources.begin(), sources.end(), is_it) - sources.begin();
    if (index == Index(sources.size())) sources.push_back(source);
    terms.push_back({index, first, target, size, scale});
  }
  return bound.graph().add(std::make_unique<Sum>(sources, terms, outputs));
}

int add_recurrent(BoundGraph& bound, int source, const std::string& kind, Index first_state,
                  py::handle input_weight, py::handle hidden_weight, py::handle input_bias,
                  py::handle hidden_bias) {
  require(kind == "lstm" || kind == "gru", "unknown recurrent layer '", kind, "'");
  const Cell cell = kind == "lstm" ? Cell::kLstm : Cell::kGru;
  const Source x = bound.graph().source(source);
  const Index size = Tensor(hidden_weight, "weight_hh").length(1, 2);
  require(size <= 1 << 20, "a recurrent layer cannot have ", size, " units");
  const Index gates = input_gates(cell).count * size;
  const std::vector<Weights> tensors{bound.hold(input_weight, "weight_ih", {gates, x.size}),
                                     bound.hold(hidden_weight, "weight_hh", {gates, size}),
                                     bound.hold(input_bias, "bias_ih", {gates}),
                                     bound.hold(hidden_bias, "bias_hh", {gates})};
  for (const Weights& tensor : tensors) {
    require(tensor.is_trained(), "all four tensors of a recurrent layer must be trained");
  }
  return bound.graph().add(std::make_unique<Recurrent>(x, cell, size, tensors, first_state));
}

}  // namespace

BoundGraph::BoundGraph(Index inputs, py::handle flat)
    : parameter_count(Tensor(flat, "parameters").length(0, 1)), unused(inputs) {
  parameters = tensors.read<float>(flat, "parameters", {parameter_count});
}

Graph& BoundGraph::graph() {
  require(unused.has_value(), "this graph already belongs to a network");
  return *unused;
}

Weights BoundGraph::hold(py::handle object, const char* name, const Shape& shape) {
  if (object.is_none()) return {};
  Tensor tensor(object, name);
  Weights found{tensor.data<float>(shape), tensor.numel()};
  const auto address = [](const float* data) {
    return Index(reinterpret_cast<std::uintptr_t>(data));
  };
  const Index offset = (address(found.values) - address(parameters)) / Index(sizeof(float));
  if (offset + found.size <= 0 || offset >= parameter_count) {
    tensors.hold(std::move(tensor), false);
    return found;
  }
  require(offset >= 0 && offset + found.size <= parameter_count, name,
          " lies partly outside the parameters");
  found.offset = offset;
  return found;
}

void bind_graph(py::module_& module) {
  py::class_<BoundGraph>(module, "Graph")
      .def(py::init<Index, py::handle>())
      .def("add_dense", &add_dense)
      .def("add_bias", &add_bias)
      .def("add_elementwise", &add_elementwise)
      .def("add_layer_norm", &add_layer_norm)
      .def("add_sde_log_std", &add_sde_log_std)
      .def("add_sum", &add_sum)
      .def("add_recurrent", &add_recurrent);
  module.attr("INPUT") = Source::kInputs;
  module.attr("NOTHING") = LayerSpec::kNothing;
  module.attr("CONSTANT") = LayerSpec::kConstant;
}

}  // namespace fastrl
