#pragma once

#include "bindings/rollout.h"
#include "rollout/policy_inputs.h"

namespace fastrl {

struct BoundPolicyInputs {
  Arguments tensors;
  PolicyInputs inputs;

  // `copies` holds (from, to, size), and `hidden_states` each one's first column and next values.
  BoundPolicyInputs(const BoundEnvBuffers& steps, const BoundEnvBuffers& vectors, py::handle stacks,
                    Index differences, Index frame_pixels,
                    const std::vector<std::array<Index, 3>>& copies,
                    const std::vector<std::pair<Index, py::object>>& hidden_states);
};

}  // namespace fastrl
