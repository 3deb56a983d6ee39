// The small ops between the network passes of the Q-learning algorithms. They are short, so they
// keep the GIL.
#include "ops/td/td.h"

#include "bindings/bindings.h"
#include "core/kernels.h"
#include "ops/distributions/sampling.h"

namespace fastrl {
namespace {

using Object = py::handle;

// The shape of a non-empty matrix, such as the critics' stacked values, [critics, rows].
Shape stacked_shape(Object values, const char* name) {
  const Tensor table(values, name);
  require(table.numel() > 0, name, " is empty");
  return {table.length(0, 2), table.length(1, 2)};
}

struct BoundTdTargets {
  Arguments tensors;
  TdTargets targets;

  BoundTdTargets(Object rewards, Object discounts, Object next_values, Object log_probs,
                 Object log_alpha, Object returns) {
    const Shape stack = stacked_shape(next_values, "next_values"), column{stack[1]};
    targets = {stack[0],
               stack[1],
               tensors.read<float>(rewards, "rewards", column),
               tensors.read<float>(discounts, "discounts", column),
               tensors.read<float>(next_values, "next_values", stack),
               tensors.read_optional<float>(log_probs, "log_probs", column),
               log_probs.is_none() ? nullptr : tensors.read<float>(log_alpha, "log_alpha", {1}),
               tensors.write<float>(returns, "returns", column)};
  }
};

struct BoundGreedyTargets {
  Arguments tensors;
  GreedyTargets targets;

  BoundGreedyTargets(Object rewards, Object discounts, Object next_q, Object next_quantiles,
                     Object returns) {
    const Shape shape = stacked_shape(next_q, "next_q"), column{shape[0]};
    const Index rows = shape[0], actions = shape[1],
                quantiles = stacked_shape(returns, "returns")[1];
    targets = {rows,
               quantiles,
               actions,
               tensors.read<float>(rewards, "rewards", column),
               tensors.read<float>(discounts, "discounts", column),
               tensors.read<float>(next_q, "next_q", shape),
               tensors.read<float>(next_quantiles, "next_quantiles", {rows, quantiles * actions}),
               tensors.write<float>(returns, "returns", {rows, quantiles})};
  }
};

struct BoundTruncatedTargets {
  Arguments tensors;
  TruncatedTargets targets;

  BoundTruncatedTargets(Object rewards, Object discounts, Object next_quantiles, Object log_probs,
                        Object log_alpha, Object returns) {
    const Tensor stack(next_quantiles, "next_quantiles");
    const Index critics = stack.length(0, 3), rows = stack.length(1, 3),
                quantiles = stack.length(2, 3);
    const Index kept = stacked_shape(returns, "returns")[1];
    require(kept <= critics * quantiles, "returns has ", kept,
            " targets for each sample, but there are only ", critics * quantiles, " quantiles");
    targets = {critics,
               rows,
               quantiles,
               kept,
               tensors.read<float>(rewards, "rewards", {rows}),
               tensors.read<float>(discounts, "discounts", {rows}),
               tensors.read<float>(next_quantiles, "next_quantiles", stack.shape()),
               tensors.read<float>(log_probs, "log_probs", {rows}),
               tensors.read<float>(log_alpha, "log_alpha", {1}),
               tensors.write<float>(returns, "returns", {rows, kept})};
  }
};

// The actions are the last columns of `table`.
struct BoundTanhGaussian {
  Arguments tensors;
  Shape shape;
  bool gaussian;
  std::uint64_t key;
  std::optional<TanhGaussianActions> actions;
  ActorLoss loss{};

  BoundTanhGaussian(Object mean, Object log_std, Object table, Object log_probs,
                    std::uint64_t noise_key)
      : shape(stacked_shape(mean, "mean")), gaussian(!log_std.is_none()), key(noise_key) {
    const Index rows = shape[0], size = shape[1], width = Tensor(table, "table").length(1, 2);
    require(width >= size, "the tensor has no room for ", size, " actions");
    actions.emplace(rows, size, tensors.read<float>(mean, "mean", shape),
                    tensors.read_optional<float>(log_std, "log_std", shape),
                    tensors.write<float>(table, "table", {rows, width}) + width - size, width,
                    tensors.write<float>(log_probs, "log_probs", {rows}));
  }

  void bind_loss(Object values, Object d_actions, Object log_alpha, Object d_mean,
                 Object d_log_std) {
    const Index critics = stacked_shape(values, "values")[0];
    Arguments all = tensors;
    loss = {critics,
            all.read<float>(values, "values", {critics, shape[0]}),
            all.read<float>(d_actions, "d_actions", {critics, shape[0], shape[1]}),
            gaussian ? all.read<float>(log_alpha, "log_alpha", {1}) : nullptr,
            all.write<float>(d_mean, "d_mean", shape),
            gaussian ? all.write<float>(d_log_std, "d_log_std", shape) : nullptr};
    tensors = all;
  }
};

struct BoundPolyakUpdate {
  Arguments tensors;
  Shape flat;
  float* target;
  const float* source;

  BoundPolyakUpdate(Object average, Object original)
      : flat{Tensor(average, "average").length(0, 1)},
        target(tensors.write<float>(average, "average", flat)),
        source(tensors.read<float>(original, "original", flat)) {}

  void run(double tau) const {
    if (tau == 1) {
      std::copy_n(source, flat[0], target);
    } else {
      kernels().lerp(target, source, float(tau), flat[0]);
    }
  }
};

}  // namespace

void bind_td(py::module_& module) {
  py::class_<BoundTdTargets>(module, "TdTargets")
      .def(py::init<Object, Object, Object, Object, Object, Object>())
      .def("run", [](const BoundTdTargets& bound) { bound.targets.run(); });
  py::class_<BoundGreedyTargets>(module, "GreedyTargets")
      .def(py::init<Object, Object, Object, Object, Object>())
      .def("run", [](const BoundGreedyTargets& bound) { bound.targets.run(); });
  py::class_<BoundTruncatedTargets>(module, "TruncatedTargets")
      .def(py::init<Object, Object, Object, Object, Object, Object>())
      .def("run", [](const BoundTruncatedTargets& bound) { bound.targets.run(); });
  py::class_<BoundTanhGaussian>(module, "TanhGaussianActions")
      .def(py::init<Object, Object, Object, Object, std::uint64_t>())
      .def("bind_loss", &BoundTanhGaussian::bind_loss)
      .def("draw",
           [](BoundTanhGaussian& bound, std::uint64_t step, float noise_std, float noise_clip) {
             return bound.actions->draw(bound.key, step, noise_std, noise_clip);
           })
      .def("differentiate", [](const BoundTanhGaussian& bound) {
        require(bound.loss.critics > 0, "differentiate needs bind_loss first");
        return bound.actions->differentiate(bound.loss);
      });
  py::class_<BoundPolyakUpdate>(module, "PolyakUpdate")
      .def(py::init<Object, Object>())
      .def("run", &BoundPolyakUpdate::run);
  module.def("draw_normals", [](Object out, std::uint64_t key, std::uint64_t step) {
    const Tensor table(out, "out");
    draw_normals(key, step, table.data<float>(table.shape()), table.numel());
  });
}

}  // namespace fastrl
