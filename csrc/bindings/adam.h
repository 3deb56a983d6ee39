// Checks Adam's tensors. The CPU and CUDA bindings share this code.
#pragma once

#include <array>
#include <tuple>

#include "bindings/tensor.h"
#include "ops/adam/step_control.h"

namespace fastrl {

// The parameters, Adam's two moments, the step counts and the controls.
using AdamTensors = std::array<py::object, 5>;
// beta1, beta2, epsilon, and whether the moments' bias is corrected.
using AdamNumbers = std::tuple<double, double, double, bool>;

inline AdamState hold_adam(Arguments& args, const AdamTensors& tensors,
                           const AdamNumbers& numbers) {
  const auto [beta1, beta2, epsilon, corrects_bias] = numbers;
  require(beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1, "Adam's betas must be in [0, 1)");
  require(epsilon > 0, "Adam's epsilon must be positive, not ", epsilon);
  const Tensor parameters(tensors[0], "parameters");
  const Index members = parameters.length(0, 2), size = parameters.length(1, 2);
  return {members,
          size,
          args.write<float>(tensors[0], "parameters", {members, size}),
          args.write<float>(tensors[1], "means", {members, size}),
          args.write<float>(tensors[2], "squares", {members, size}),
          args.write<Index>(tensors[3], "step_counts", {members}),
          reinterpret_cast<StepControl*>(
              args.write<double>(tensors[4], "controls", {members, kStepControlSize})),
          {beta1, beta2, epsilon, corrects_bias}};
}

// The optimiser of one network, with the buffer that its gradient arrives in.
struct BoundAdam {
  Arguments tensors;
  AdamState state;
  const float* gradients;

  BoundAdam(const AdamTensors& given, const AdamNumbers& numbers, py::handle flat_gradients)
      : state(hold_adam(tensors, given, numbers)),
        gradients(tensors.read<float>(flat_gradients, "gradients", {state.size})) {
    require(state.members == 1, "this optimiser steps one network, not ", state.members);
  }
};

inline int checked_stat_count(Index count) {
  require(count <= StepControl::kMostStats, "a loss has at most ", StepControl::kMostStats,
          " statistics, not ", count);
  return int(count);
}

}  // namespace fastrl
