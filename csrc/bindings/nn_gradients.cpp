// The native network's ways to a gradient without a compiled loss: Fisher products, a forward pass
// with saved activations, and the gradients of its inputs.
#include "bindings/action_parts.h"
#include "bindings/mlp.h"
#include "nn/tape.h"

namespace fastrl {
namespace {

struct BoundFisher {
  const BoundMlp& network;
  Index spreads;
  BoundParts parts;
  Tape tape;

  BoundFisher(const BoundMlp& bound, const SegmentSizes& segments)
      : network(bound),
        spreads(bound.mlp->head_size(kLogStdHead)),
        parts(bound.required_head_size(kPolicyHead), spreads > 0, segments),
        tape(*bound.mlp, heads_of(PerHead<Index>{1, spreads, 0})) {
    require(spreads == parts.dims, "the log_std head has ", spreads, " outputs for ", parts.dims,
            " means");
  }

  void linearize(py::handle table, py::handle rows) {
    BoundInputs bound(network, table);
    const RowOrder order(bound.tensors, rows);
    const py::gil_scoped_release release;
    tape.forward(bound.inputs, order.part(0, order.size, bound.rows), {}, network.threads);
  }

  void multiply(py::handle vector) {
    Arguments args = network.tensors;  // It must not be the gradients' memory.
    const float* values = args.read<float>(vector, "vector", {network.mlp->parameter_count()});
    const py::gil_scoped_release release;
    tape.fisher_product(parts, values, network.threads);
  }
};

struct BoundBothWays : BoundForward {
  PerHead<float*> d_outputs;

  BoundBothWays(const BoundMlp& bound, py::handle table, const HeadTensors& heads,
                const HeadTensors& output_gradients)
      : BoundForward(bound, table, heads), d_outputs(hold_heads(output_gradients, false)) {
    require(rows > 0, "inputs has no rows");
    require(heads_of(outputs) == heads_of(d_outputs), "each output needs a gradient");
  }
};

struct BoundTape : BoundBothWays {
  using BoundBothWays::BoundBothWays;
  Tape tape{*network.mlp, heads_of(outputs)};

  void forward() {
    const py::gil_scoped_release release;
    tape.forward(inputs, {nullptr, 0, rows}, outputs, network.threads);
  }

  void backward() {
    const py::gil_scoped_release release;
    tape.backward(d_outputs, network.threads);
  }
};

struct BoundSlopes : BoundBothWays {
  Index width;
  float* d_inputs;

  BoundSlopes(const BoundMlp& bound, py::handle table, const HeadTensors& heads,
              const HeadTensors& output_gradients, py::handle input_gradients)
      : BoundBothWays(bound, table, heads, output_gradients),
        width(Tensor(input_gradients, "input_gradients").length(1, 2)),
        d_inputs(tensors.write<float>(input_gradients, "input_gradients", {rows, width})) {
    require(width >= 1 && width <= bound.mlp->input_size() &&
                bound.mlp->reads_inputs(heads_of(outputs)),
            "these outputs do not depend on ", width, " inputs");
  }

  void run() const {
    const py::gil_scoped_release release;
    network.mlp->slopes(inputs, rows, outputs, d_outputs, width, d_inputs, network.threads);
  }
};

}  // namespace

void bind_nn_gradients(py::module_& module) {
  py::class_<BoundFisher>(module, "MlpFisher")
      .def(py::init<const BoundMlp&, const SegmentSizes&>(), py::keep_alive<1, 2>())
      .def("linearize", &BoundFisher::linearize)
      .def("multiply", &BoundFisher::multiply);
  py::class_<BoundSlopes>(module, "MlpInputGradients")
      .def(py::init<const BoundMlp&, py::handle, const HeadTensors&, const HeadTensors&,
                    py::handle>(),
           py::keep_alive<1, 2>())
      .def("run", &BoundSlopes::run);
  py::class_<BoundTape>(module, "MlpSavedForward")
      .def(py::init<const BoundMlp&, py::handle, const HeadTensors&, const HeadTensors&>(),
           py::keep_alive<1, 2>())
      .def("forward", &BoundTape::forward)
      .def("backward", &BoundTape::backward);
}

}  // namespace fastrl
