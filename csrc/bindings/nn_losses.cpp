// The native network's ways to a gradient: PPO's loss, Fisher products, a kept forward pass,
// and the slopes of its outputs.
#include "bindings/mlp.h"
#include "bindings/ppo.h"
#include "nn/tape.h"

namespace fastrl {
namespace {

struct BoundPpoLoss : BoundInputs {
  const PpoBatch<float>* batch;
  RowOrder order;
  Penalties penalties;
  const double* kl_coef = nullptr;  // The caller may change it between calls.

  BoundPpoLoss(const BoundMlp& bound, py::handle table, const BoundPpoBatch& recorded,
               py::handle row_order)
      : BoundInputs(bound, table),
        batch(std::get_if<PpoBatch<float>>(&recorded.batch)),
        order(tensors, row_order) {
    require(batch, "the native network needs a float32 batch");
    require(recorded.rows == rows, "the batch has ", recorded.rows, " rows and the inputs ", rows);
    if (batch->advantages) expect_policy();
    if (batch->returns) expect_head(kValueHead, batch->value_size);
  }

  void expect_head(int head, Index size) const {
    require(network.required_head_size(head) == size, "the ", kHeadNames[head], " head has ",
            network.mlp->head_size(head), " outputs where the batch needs ", size);
  }

  void expect_policy() const {
    expect_head(kPolicyHead, batch->parts.outputs());
    if (batch->parts.dims) expect_head(kLogStdHead, batch->parts.dims);
  }

  void expect_penalty(bool gaussian) const {
    require(!batch->action_masks, "penalties take no action_masks");
    require(gaussian == (batch->parts.dims > 0),
            "the penalty and the batch are for different kinds of action");
    expect_policy();
  }

  void add_anchor(py::handle policy, py::handle log_std, py::handle coefficient, bool is_proximal) {
    require(batch->advantages || !is_proximal, "a proximal policy needs a batch with actions");
    expect_penalty(!log_std.is_none());
    kl_coef = tensors.read<double>(coefficient, "kl_coef", {});
    penalties.anchor_log_std =
        tensors.read_optional<float>(log_std, "the anchor's log_std", {rows, batch->parts.dims});
    penalties.anchor_policy =
        tensors.read<float>(policy, "the anchor's policy", {rows, batch->parts.outputs()});
    penalties.anchor_is_proximal = is_proximal;
  }

  void add_bounds(py::handle centre, py::handle scale, double coefficient) {
    expect_penalty(true);
    const Shape shape{batch->parts.dims};
    penalties.bounds_scale = tensors.read<float>(scale, "the bounds' scale", shape);
    penalties.bounds_centre = tensors.read<float>(centre, "the bounds' centre", shape);
    penalties.bounds_coef = coefficient;
  }

  // The penalties' statistics follow the loss's.
  template <bool WithGradient>
  std::vector<double> run(Index start, Index stop) const {
    Penalties now = penalties;
    if (kl_coef) now.kl_coef = *kl_coef;
    const py::gil_scoped_release release;
    const PpoResult result = network.mlp->ppo_loss(
        inputs, *batch, now, order.part(start, stop, rows), WithGradient, network.threads);
    const auto plain = flatten(result);
    std::vector<double> stats(plain.begin(), plain.end());
    if (now.anchor_policy) stats.push_back(result.stats.kl);
    if (now.bounds_centre) stats.push_back(result.stats.bounds);
    return stats;
  }
};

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

void bind_mlp_objectives(py::module_& module) {
  py::class_<BoundPpoLoss>(module, "MlpPpoLoss")
      .def(py::init<const BoundMlp&, py::handle, const BoundPpoBatch&, py::handle>(),
           py::keep_alive<1, 2>(), py::keep_alive<1, 4>())
      .def("add_anchor", &BoundPpoLoss::add_anchor)
      .def("add_bounds", &BoundPpoLoss::add_bounds)
      .def("differentiate", &BoundPpoLoss::run<true>)
      .def("measure", &BoundPpoLoss::run<false>);
  py::class_<BoundFisher>(module, "MlpFisher")
      .def(py::init<const BoundMlp&, const SegmentSizes&>(), py::keep_alive<1, 2>())
      .def("linearize", &BoundFisher::linearize)
      .def("multiply", &BoundFisher::multiply);
  py::class_<BoundSlopes>(module, "MlpSlopes")
      .def(py::init<const BoundMlp&, py::handle, const HeadTensors&, const HeadTensors&,
                    py::handle>(),
           py::keep_alive<1, 2>())
      .def("run", &BoundSlopes::run);
  py::class_<BoundTape>(module, "MlpTape")
      .def(py::init<const BoundMlp&, py::handle, const HeadTensors&, const HeadTensors&>(),
           py::keep_alive<1, 2>())
      .def("forward", &BoundTape::forward)
      .def("backward", &BoundTape::backward);
}

}  // namespace fastrl
