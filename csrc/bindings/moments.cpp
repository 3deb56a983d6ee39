// Running means and variances.
#include "ops/moments/moments.h"
#include "bindings/bindings.h"

namespace fastrl {
namespace {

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

void bind_moments(py::module_& module) { module.def("update_moments", &update); }

}  // namespace fastrl
