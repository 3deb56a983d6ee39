#pragma once

#include "bindings/tensor.h"
#include "math/moments.h"

namespace fastrl {

void bind_scan(py::module_& module);
void bind_ppo(py::module_& module);
void bind_mlp(py::module_& module);
void bind_mlp_objectives(py::module_& module);
void bind_learning(py::module_& module);
void bind_ranks(py::module_& module);
void bind_rollout(py::module_& module);
void bind_replay(py::module_& module);
void bind_q_learning(py::module_& module);
void bind_envs(py::module_& module);
void bind_collector(py::module_& module);

// Actions travel through the kernels as floats, which count exactly up to here.
constexpr Index kMaxActionSize = Index(1) << 24;

inline Index checked_action_size(Index size) {
  require(size >= 1 && size <= kMaxActionSize, "a policy has 1 to ", kMaxActionSize,
          " outputs, not ", size);
  return size;
}

// Of the columns of `table`.
inline Moments hold_moments(Arguments& args, const Tensor& table, py::handle count, py::handle mean,
                            py::handle variance) {
  const Index width = args.hold(table, false).length(1, 2);
  return {width, args.write<double>(count, "count", {}), args.write<double>(mean, "mean", {width}),
          args.write<double>(variance, "variance", {width})};
}

}  // namespace fastrl
