#pragma once

#include "bindings/tensor.h"

namespace fastrl {

void bind_scan(py::module_& module);
void bind_ppo(py::module_& module);
void bind_mlp(py::module_& module);
void bind_learning(py::module_& module);
void bind_minibatches(py::module_& module);
void bind_rollout(py::module_& module);
void bind_envs(py::module_& module);
void bind_collector(py::module_& module);

// Actions travel through the kernels as floats, which count exactly up to here.
constexpr Index kMaxActionSize = Index(1) << 24;

inline Index checked_action_size(Index size) {
  require(size >= 1 && size <= kMaxActionSize, "a policy has 1 to ", kMaxActionSize,
          " outputs, not ", size);
  return size;
}

}  // namespace fastrl
