// Statistics over all ranks. Each takes two calls: the first fills a buffer, the caller all-reduces
// (sums) that buffer, and the second reads the result.
#include <algorithm>

#include "bindings/bindings.h"
#include "core/kernels.h"

namespace fastrl {
namespace {

// Averages the gradient and the loss statistics over the ranks. The message holds both, multiplied
// by the rank's sample count, and then that count.
struct BoundGradientMean {
  Arguments tensors;
  Index size, stat_count;
  float *gradients, *message;

  BoundGradientMean(py::handle flat, py::handle buffer)
      : size(Tensor(flat, "gradients").length(0, 1)),
        stat_count(Tensor(buffer, "message").length(0, 1) - size - 1) {
    require(stat_count >= 0, "the message must be longer than the gradient");
    gradients = tensors.write<float>(flat, "gradients", {size});
    message = tensors.write<float>(buffer, "message", {size + stat_count + 1});
  }

  void pack(Index rows, const std::vector<double>& stats) const {
    require(Index(stats.size()) == stat_count, "the message holds ", stat_count, " statistics");
    const float weight = message[size + stat_count] = float(rows);
    std::transform(gradients, gradients + size, message, [=](float x) { return x * weight; });
    std::transform(stats.begin(), stats.end(), message + size,
                   [=](double x) { return float(x) * weight; });
  }

  std::vector<double> unpack() const {
    const float rows = message[size + stat_count];
    const auto mean = [=](float sum) { return sum / rows; };
    std::transform(message, message + size, gradients, mean);
    std::vector<double> stats(stat_count);
    std::transform(message + size, message + size + stat_count, stats.begin(), mean);
    return stats;
  }
};

// Merges every rank's new samples into the running moments. The message holds the sample count, and
// each column's sums of deviations and of squared deviations. Deviations are measured from the
// running mean, so that a large offset does not swamp a small variance.
struct BoundMomentsMerge {
  Arguments tensors;
  Moments all, own;
  double *rows, *distances, *squares;

  BoundMomentsMerge(const std::array<py::object, 3>& running,
                    const std::array<py::object, 3>& added, py::handle message) {
    const Index width = Tensor(running[1], "mean").length(0, 1);
    all = hold_moments(tensors, width, running[0], running[1], running[2]);
    own = hold_moments(tensors, width, added[0], added[1], added[2]);
    rows = tensors.write<double>(message, "message", {1 + 2 * width});
    distances = rows + 1;
    squares = distances + width;
  }

  void pack() const {
    *rows = *own.count;
    for (Index i = 0; i < all.width; ++i) {
      const double distance = own.mean[i] - all.mean[i];
      distances[i] = *rows * distance;
      squares[i] = *rows * (own.variance[i] + distance * distance);
    }
  }

  // If there is no running mean yet, adopts the message's mean and returns true. The caller must
  // then pack and all-reduce the message again.
  bool recentre() const {
    if (*all.count != 0 || *rows == 0) return false;
    for (Index i = 0; i < all.width; ++i) all.mean[i] += distances[i] / *rows;
    return true;
  }

  void unpack() const {
    if (*rows == 0) return;
    for (Index i = 0; i < all.width; ++i) {
      const double shift = distances[i] / *rows;
      const double squared_deviations = std::max(squares[i] - distances[i] * shift, 0.0);
      math::add_to_column(all, i, *all.count, {*rows, all.mean[i] + shift, squared_deviations});
    }
    *all.count += *rows;
  }
};

// Standardises each minibatch of a rollout field. The caller all-reduces `sums` between `add_up`
// and `standardize`.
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

void bind_ranks(py::module_& module) {
  py::class_<BoundGradientMean>(module, "GradientMean")
      .def(py::init<py::handle, py::handle>())
      .def("pack", &BoundGradientMean::pack)
      .def("unpack", &BoundGradientMean::unpack);
  using Three = const std::array<py::object, 3>&;
  py::class_<BoundMomentsMerge>(module, "MomentsMerge")
      .def(py::init<Three, Three, py::handle>())
      .def("pack", &BoundMomentsMerge::pack)
      .def("recentre", &BoundMomentsMerge::recentre)
      .def("unpack", &BoundMomentsMerge::unpack);
  py::class_<BoundMinibatches>(module, "MinibatchStandardizer")
      .def(py::init<py::handle, py::handle, std::vector<Index>, py::handle, py::handle>())
      .def("add_up", &BoundMinibatches::add_up)
      .def("standardize", &BoundMinibatches::standardize);
}

}  // namespace fastrl
