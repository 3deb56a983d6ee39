#pragma once

#include "bindings/tensor.h"
#include "ops/moments/moments_math.h"

namespace fastrl {

void bind_scan(py::module_& module);
void bind_ppo(py::module_& module);
void bind_graph(py::module_& module);
void bind_network(py::module_& module);
void bind_nn_losses(py::module_& module);
void bind_nn_gradients(py::module_& module);
void bind_adam(py::module_& module);
void bind_moments(py::module_& module);
void bind_ranks(py::module_& module);
void bind_shared_sum(py::module_& module);
void bind_rollout(py::module_& module);
void bind_policy_inputs(py::module_& module);
void bind_replay(py::module_& module);
void bind_td(py::module_& module);
void bind_envs(py::module_& module);
void bind_collector(py::module_& module);

// The kernels hold class indices as floats, which represent every integer up to this one exactly.
constexpr Index kMaxActionSize = Index(1) << 24;

inline Index checked_action_size(Index size) {
  require(size >= 1 && size <= kMaxActionSize, "a policy has 1 to ", kMaxActionSize,
          " outputs, not ", size);
  return size;
}

inline Moments hold_moments(Arguments& args, Index width, py::handle count, py::handle mean,
                            py::handle variance) {
  return {width, args.write<double>(count, "count", {}), args.write<double>(mean, "mean", {width}),
          args.write<double>(variance, "variance", {width})};
}

}  // namespace fastrl
