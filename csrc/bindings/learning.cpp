// The optimiser and the running statistics.
#include <limits>

#include "bindings/bindings.h"
#include "ops/adam/adam.h"
#include "ops/moments/moments.h"

namespace fastrl {
namespace {

struct BoundAdam {
  Arguments tensors;
  Adam adam;
  int threads;

  BoundAdam(py::handle parameters, py::handle gradients, py::handle means, py::handle squares,
            py::handle steps, double beta1, double beta2, double epsilon, bool corrects_bias,
            Index thread_count)
      : threads(checked_threads(thread_count)) {
    require(beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1, "Adam's betas must be in [0, 1)");
    require(epsilon > 0, "Adam's epsilon must be positive, not ", epsilon);
    const Shape flat{Tensor(parameters, "parameters").length(0, 1)};
    adam = {flat[0],
            tensors.write<float>(parameters, "parameters", flat),
            tensors.write<float>(means, "means", flat),
            tensors.write<float>(squares, "squares", flat),
            tensors.read<float>(gradients, "gradients", flat),
            tensors.write<Index>(steps, "steps", {}),
            beta1,
            beta2,
            epsilon,
            corrects_bias};
  }

  double step(double learning_rate, double max_norm, double weight_decay) const {
    require(learning_rate >= 0 && max_norm >= 0 && weight_decay >= 0,
            "the learning rate, the largest norm and the weight decay must not be negative");
    require(*adam.steps >= 0 && *adam.steps < std::numeric_limits<Index>::max(),
            "Adam's step count is out of range: ", *adam.steps);
    const py::gil_scoped_release release;
    return adam.step(learning_rate, max_norm, weight_decay, threads);
  }
};

void update(py::handle count, py::handle mean, py::handle variance, py::handle values,
            py::handle rows) {
  Arguments args;
  const Tensor table(values, "values");
  const Index width = args.hold(table, false).length(1, 2);
  const Moments moments = hold_moments(args, width, count, mean, variance);
  const Index length = table.length(0, 2);
  Rows chosen{nullptr, 0, length};
  if (!rows.is_none()) {
    const Tensor& indices = args.hold(Tensor(rows, "rows"), false);
    chosen = checked_rows(indices.data<Index>({indices.numel()}), 0, indices.numel(), length);
  }
  with_float_type(table, [&](auto zero) {
    const auto* data = table.data<decltype(zero)>(table.shape());
    const py::gil_scoped_release release;
    update_moments(moments, data, chosen);
  });
}

}  // namespace

void bind_learning(py::module_& module) {
  py::class_<BoundAdam>(module, "Adam")
      .def(py::init<py::handle, py::handle, py::handle, py::handle, py::handle, double, double,
                    double, bool, Index>())
      .def("step", &BoundAdam::step);
  module.def("update_moments", &update);
}

}  // namespace fastrl
