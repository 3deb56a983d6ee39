// Standardising each minibatch of a field in two calls, between which the ranks add up their sums.
#include <algorithm>

#include "bindings/bindings.h"
#include "cpu/kernels.h"

namespace fastrl {
namespace {

struct BoundMinibatches {
  Arguments tensors;
  std::vector<Index> bounds;
  Index size;
  const float* values;
  const Index* order;
  math::WeightedSums* sums;
  float* out;

  BoundMinibatches(py::handle field, py::handle row_order, std::vector<Index> starts,
                   py::handle totals, py::handle standardized)
      : bounds(std::move(starts)), size(Tensor(field, "values").length(0, 1)) {
    const Index rows = Tensor(row_order, "order").length(0, 1);
    require(!bounds.empty() && bounds.front() == 0 && bounds.back() == rows &&
                std::is_sorted(bounds.begin(), bounds.end()),
            "the bounds must rise from 0 to ", rows);
    values = tensors.read<float>(field, "values", {size});
    order = tensors.read<Index>(row_order, "order", {rows});
    sums =
        reinterpret_cast<math::WeightedSums*>(tensors.write<double>(totals, "sums", {count(), 4}));
    out = tensors.write<float>(standardized, "out", {size});
  }

  Index count() const { return Index(bounds.size()) - 1; }
  Rows rows(Index i) const {
    return checked_rows(order, bounds[i], bounds[i + 1] - bounds[i], size);
  }

  void add_up() const {
    for (Index i = 0; i < count(); ++i) {
      sums[i] = kernels().f32.weighted_sums(values, nullptr, rows(i), 0);
    }
  }

  void standardize() const {
    for (Index i = 0; i < count(); ++i) {
      const auto [mean, scale] = math::standardization(sums[i], 0);
      const Rows own = rows(i);
      for (Index r = 0; r < own.count; ++r) out[own[r]] = float((values[own[r]] - mean) * scale);
    }
  }
};

}  // namespace

void bind_minibatches(py::module_& module) {
  py::class_<BoundMinibatches>(module, "MinibatchStandardizer")
      .def(py::init<py::handle, py::handle, std::vector<Index>, py::handle, py::handle>())
      .def("add_up", &BoundMinibatches::add_up)
      .def("standardize", &BoundMinibatches::standardize);
}

}  // namespace fastrl
