#include <algorithm>

#include "bindings/bindings.h"
#include "bindings/ppo_batch.h"
#include "ops/ppo_loss/ppo_loss.h"

namespace fastrl {
namespace {

template <class T>
void run_loss(const PpoBatch<T>& batch, Index rows, const std::array<py::handle, 3>& outputs,
              const std::array<py::handle, 3>& gradients, py::handle loss, py::handle stats,
              int threads) {
  Arguments args;
  const PpoOutputs<T> out = hold_outputs(args, batch, rows, outputs, gradients, false);
  T *loss_out = args.write<T>(loss, "loss", {}), *stats_out = args.write<T>(stats, "stats", {5});

  const py::gil_scoped_release release;
  const PpoResult result = ppo_loss(batch, out, rows, threads);
  *loss_out = T(result[0]);
  std::copy(result.begin() + 1, result.end(), stats_out);
}

}  // namespace

void bind_ppo(py::module_& module) {
  py::class_<BoundPpoBatch>(module, "PpoBatch")
      .def(py::init(&bind_batch))
      .def("loss", [](const BoundPpoBatch& bound, py::handle policy, py::handle log_std,
                      py::handle values, py::handle d_policy, py::handle d_log_std,
                      py::handle d_values, py::handle loss, py::handle stats, Index threads) {
        std::visit(
            [&](const auto& batch) {
              run_loss(batch, bound.rows, {policy, log_std, values},
                       {d_policy, d_log_std, d_values}, loss, stats, checked_threads(threads));
            },
            bound.batch);
      });
}

}  // namespace fastrl
