#include "bindings/adam.h"

#include <algorithm>
#include <limits>

#include "bindings/bindings.h"
#include "ops/adam/adam.h"

namespace fastrl {
namespace {

struct CpuAdam : BoundAdam {
  int threads;

  CpuAdam(const AdamTensors& given, const AdamNumbers& numbers, py::handle flat_gradients,
          Index thread_count)
      : BoundAdam(given, numbers, flat_gradients), threads(checked_threads(thread_count)) {}

  bool step(const std::vector<double>& stats, bool ends_epoch) const {
    const StepControl& control = *state.controls;
    require(control.learning_rate >= 0 && control.max_norm >= 0 && control.weight_decay >= 0,
            "the learning rate, the largest norm and the weight decay must not be negative");
    require(*state.step_counts >= 0 && *state.step_counts < std::numeric_limits<Index>::max(),
            "Adam's step count is out of range: ", *state.step_counts);
    MinibatchResult minibatch{0, {}, ends_epoch};
    std::copy_n(stats.begin(), checked_stat_count(stats.size()), minibatch.stats);
    const py::gil_scoped_release release;
    return adam_step(state, gradients, minibatch, threads);
  }
};

}  // namespace

void bind_adam(py::module_& module) {
  py::class_<CpuAdam>(module, "Adam")
      .def(py::init<const AdamTensors&, const AdamNumbers&, py::handle, Index>())
      .def("step", &CpuAdam::step);
}

}  // namespace fastrl
