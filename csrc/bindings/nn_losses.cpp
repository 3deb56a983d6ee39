// The compiled losses that the native network trains on. Each is a BoundLoss that checks its own
// tensors, and makes its Loss for each minibatch.
#include "bindings/network.h"
#include "bindings/ppo_batch.h"
#include "ops/ppo_loss/ppo_loss.h"
#include "ops/quantile_loss/quantile_loss.h"
#include "ops/value_loss/value_loss.h"

namespace fastrl {
namespace {

// A network, its inputs, and the order in which minibatches take their samples.
struct BoundLoss : BoundInputs {
  RowOrder order;

  BoundLoss(const BoundNetwork& bound, py::handle table, py::handle row_order)
      : BoundInputs(bound, table), order(tensors, row_order) {}
  virtual ~BoundLoss() = default;

  virtual std::unique_ptr<Loss> make_loss() const = 0;

  void expect_head(int head, Index size) const {
    require(network.required_head_size(head) == size, "the ", kHeadNames[head], " head has ",
            network.compiled->head_size(head), " outputs where the batch needs ", size);
  }

  template <bool WithGradient>
  std::vector<double> run(Index start, Index stop) const {
    const std::unique_ptr<Loss> loss = make_loss();
    const py::gil_scoped_release release;
    return network.compiled->evaluate(inputs, order.part(start, stop, rows), *loss, WithGradient,
                                      network.threads);
  }
};

struct BoundValueLoss : BoundLoss {
  ValueTargets<float> targets;

  BoundValueLoss(const BoundNetwork& bound, py::handle table, py::handle row_order,
                 py::handle returns, py::handle old_values, std::optional<double> clip_range,
                 double coefficient)
      : BoundLoss(bound, table, row_order) {
    require(clip_range.value_or(0) >= 0, "the clip range must not be negative");
    require(!std::isnan(coefficient), "the coefficient must not be NaN");
    const Index size = bound.required_head_size(kValueHead);
    const Shape shape = values_shape(rows, size);
    const float* old = tensors.read_optional<float>(old_values, "old_values", shape);
    require(old || !clip_range, "a clip range needs old_values");
    targets = {size, tensors.read<float>(returns, "returns", shape), clip_range ? old : nullptr,
               clip_range.value_or(0), coefficient};
  }

  std::unique_ptr<Loss> make_loss() const override { return std::make_unique<ValueLoss>(targets); }
};

struct BoundQuantileLoss : BoundLoss {
  QuantileTargets targets;

  BoundQuantileLoss(const BoundNetwork& bound, py::handle table, py::handle row_order,
                    py::handle returns, py::handle actions, py::handle weights, py::handle errors,
                    Index quantiles, double coefficient, float huber_limit)
      : BoundLoss(bound, table, row_order) {
    require(huber_limit > 0, "the Huber limit must be positive");
    require(!std::isnan(coefficient), "the coefficient must not be NaN");
    const Index size = bound.required_head_size(kValueHead);
    const Index count = Tensor(returns, "returns").length(1, 2);
    require(count > 0, "returns is empty");
    require(quantiles > 0 && size % quantiles == 0, "the value head's ", size, " outputs are not ",
            quantiles, " quantiles for each action");
    require(size == quantiles || !actions.is_none(),
            "the quantiles of several actions need actions");
    targets = {quantiles,
               size / quantiles,
               count,
               tensors.read<float>(returns, "returns", {rows, count}),
               tensors.read_optional<Index>(actions, "actions", {rows}),
               tensors.read_optional<float>(weights, "weights", {rows}),
               tensors.write_optional<float>(errors, "errors", {rows}),
               coefficient,
               huber_limit};
  }

  std::unique_ptr<Loss> make_loss() const override {
    return std::make_unique<QuantileLoss>(targets);
  }
};

struct BoundPpoLoss : BoundLoss {
  const PpoBatch<float>* batch;
  Penalties penalties;
  const double* kl_coef = nullptr;  // The caller may change it between calls.

  BoundPpoLoss(const BoundNetwork& bound, py::handle table, py::handle row_order,
               const BoundPpoBatch& recorded)
      : BoundLoss(bound, table, row_order), batch(std::get_if<PpoBatch<float>>(&recorded.batch)) {
    require(batch, "the native network needs a float32 batch");
    require(recorded.rows == rows, "the batch has ", recorded.rows, " rows and the inputs ", rows);
    if (batch->advantages) expect_policy();
    if (batch->returns) expect_head(kValueHead, batch->value_size);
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

  void add_reference(py::handle policy, py::handle log_std, py::handle coefficient,
                     bool is_proximal) {
    require(batch->advantages || !is_proximal, "a proximal policy needs a batch with actions");
    expect_penalty(!log_std.is_none());
    kl_coef = tensors.read<double>(coefficient, "kl_coef", {});
    penalties.reference_log_std =
        tensors.read_optional<float>(log_std, "the reference's log_std", {rows, batch->parts.dims});
    penalties.reference_policy =
        tensors.read<float>(policy, "the reference's policy", {rows, batch->parts.outputs()});
    penalties.reference_is_proximal = is_proximal;
  }

  void add_bounds(py::handle centre, py::handle scale, double coefficient) {
    expect_penalty(true);
    const Shape shape{batch->parts.dims};
    penalties.bounds_scale = tensors.read<float>(scale, "the bounds' scale", shape);
    penalties.bounds_centre = tensors.read<float>(centre, "the bounds' centre", shape);
    penalties.bounds_coef = coefficient;
  }

  std::unique_ptr<Loss> make_loss() const override {
    Penalties now = penalties;
    if (kl_coef) now.kl_coef = *kl_coef;
    return std::make_unique<PpoLoss>(*batch, now);
  }
};

}  // namespace

void bind_nn_losses(py::module_& module) {
  using Object = py::handle;
  py::class_<BoundLoss>(module, "NetworkLoss")
      .def("differentiate", &BoundLoss::run<true>)
      .def("measure", &BoundLoss::run<false>);
  py::class_<BoundValueLoss, BoundLoss>(module, "NetworkValueLoss")
      .def(py::init<const BoundNetwork&, Object, Object, Object, Object, std::optional<double>,
                    double>(),
           py::keep_alive<1, 2>());
  py::class_<BoundQuantileLoss, BoundLoss>(module, "NetworkQuantileLoss")
      .def(py::init<const BoundNetwork&, Object, Object, Object, Object, Object, Object, Index,
                    double, float>(),
           py::keep_alive<1, 2>());
  py::class_<BoundPpoLoss, BoundLoss>(module, "NetworkPpoLoss")
      .def(py::init<const BoundNetwork&, Object, Object, const BoundPpoBatch&>(),
           py::keep_alive<1, 2>(), py::keep_alive<1, 5>())
      .def("add_reference", &BoundPpoLoss::add_reference)
      .def("add_bounds", &BoundPpoLoss::add_bounds);
}

}  // namespace fastrl
