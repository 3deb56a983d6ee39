// The native network's gradients that need no compiled loss: Fisher-vector products, a forward pass
// with saved activations and its backward pass, and input gradients.
#include "bindings/action_parts.h"
#include "bindings/network.h"
#include "nn/saved_forward.h"

namespace fastrl {
namespace {

struct BoundFisher {
  const BoundNetwork& network;
  Index log_std_size;
  BoundParts parts;
  SavedForward saved_forward;

  BoundFisher(const BoundNetwork& bound, const SegmentSizes& segments)
      : network(bound),
        log_std_size(bound.compiled->head_size(kLogStdHead)),
        parts(bound.required_head_size(kPolicyHead), log_std_size > 0, segments),
        saved_forward(*bound.compiled, heads_of(PerHead<Index>{1, log_std_size, 0})) {
    require(log_std_size == parts.dims, "the log_std head has ", log_std_size, " outputs for ",
            parts.dims, " means");
  }

  void linearize(py::handle table, py::handle rows) {
    BoundInputs bound(network, table);
    const RowOrder order(bound.tensors, rows);
    const py::gil_scoped_release release;
    saved_forward.forward(bound.inputs, order.part(0, order.size, bound.rows), {}, network.threads);
  }

  void multiply(py::handle vector) {
    // Checks that `vector` does not overlap the network's gradients.
    Arguments args = network.tensors;
    const float* values = args.read<float>(vector, "vector", {network.compiled->parameter_count()});
    const py::gil_scoped_release release;
    saved_forward.fisher_product(parts, values, network.threads);
  }
};

struct BoundForwardBackward : BoundInputs {
  PerHead<float*> outputs, d_outputs;

  BoundForwardBackward(const BoundNetwork& bound, py::handle table, const HeadTensors& heads,
                       const HeadTensors& output_gradients)
      : BoundInputs(bound, table),
        outputs(hold_heads(heads, true)),
        d_outputs(hold_heads(output_gradients, false)) {
    require(rows > 0, "inputs has no rows");
    require(heads_of(outputs) == heads_of(d_outputs), "each output needs a gradient");
  }
};

struct BoundSavedForward : BoundForwardBackward {
  using BoundForwardBackward::BoundForwardBackward;
  SavedForward saved_forward{*network.compiled, heads_of(outputs)};

  void forward() {
    const py::gil_scoped_release release;
    saved_forward.forward(inputs, {nullptr, 0, rows}, outputs, network.threads);
  }

  void backward() {
    const py::gil_scoped_release release;
    saved_forward.backward(d_outputs, network.threads);
  }
};

struct BoundInputGradients : BoundForwardBackward {
  Index width;
  float* d_inputs;

  BoundInputGradients(const BoundNetwork& bound, py::handle table, const HeadTensors& heads,
                      const HeadTensors& output_gradients, py::handle input_gradients)
      : BoundForwardBackward(bound, table, heads, output_gradients),
        width(Tensor(input_gradients, "input_gradients").length(1, 2)),
        d_inputs(tensors.write<float>(input_gradients, "input_gradients", {rows, width})) {
    require(width >= 1 && width <= bound.compiled->input_size() &&
                bound.compiled->reads_inputs(heads_of(outputs)),
            "these outputs do not depend on ", width, " inputs");
  }

  void run() const {
    const py::gil_scoped_release release;
    network.compiled->input_gradients(inputs, rows, outputs, d_outputs, width, d_inputs,
                                      network.threads);
  }
};

}  // namespace

void bind_nn_gradients(py::module_& module) {
  py::class_<BoundFisher>(module, "NetworkFisher")
      .def(py::init<const BoundNetwork&, const SegmentSizes&>(), py::keep_alive<1, 2>())
      .def("linearize", &BoundFisher::linearize)
      .def("multiply", &BoundFisher::multiply);
  py::class_<BoundInputGradients>(module, "NetworkInputGradients")
      .def(py::init<const BoundNetwork&, py::handle, const HeadTensors&, const HeadTensors&,
                    py::handle>(),
           py::keep_alive<1, 2>())
      .def("run", &BoundInputGradients::run);
  py::class_<BoundSavedForward>(module, "NetworkSavedForward")
      .def(py::init<const BoundNetwork&, py::handle, const HeadTensors&, const HeadTensors&>(),
           py::keep_alive<1, 2>())
      .def("forward", &BoundSavedForward::forward)
      .def("backward", &BoundSavedForward::backward);
}

}  // namespace fastrl
