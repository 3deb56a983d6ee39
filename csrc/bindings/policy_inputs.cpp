#include "bindings/policy_inputs.h"

#include "bindings/bindings.h"

namespace fastrl {
namespace {

PolicyInputs checked_policy_inputs(Arguments& tensors, const EnvBuffers& steps,
                                   const EnvBuffers& vectors, py::handle stacks, Index differences,
                                   Index pixels, const std::vector<std::array<Index, 3>>& copies,
                                   const std::vector<std::pair<Index, py::object>>& states) {
  require(steps.envs == vectors.envs && steps.rewards == vectors.rewards &&
              steps.terminated == vectors.terminated && steps.truncated == vectors.truncated &&
              steps.valid == vectors.valid,
          "the steps and the input vectors must share their rewards and flags");
  const Tensor shaped(stacks, "stacks");
  const Index depth = shaped.length(1, 3), size = shaped.length(2, 3);
  float* const frames = tensors.write<float>(stacks, "stacks", {steps.envs, depth, size});
  require(differences >= 0 && differences <= 2 && differences < depth, "a stack of ", depth,
          " cannot give ", differences, " differences");
  require(pixels >= 0 && pixels <= size && !(pixels && differences), "a frame of ", size,
          " cannot have ", pixels, " pixels and ", differences, " differences");
  InputLayout layout{depth - differences, differences, size, pixels, {}, {}};
  const Index width = vectors.observation_size;
  require(size <= steps.observation_size && layout.features_end() <= width,
          "the frames do not fit the steps or the input vectors");
  const auto fits = [](Index first, Index count, Index total) {
    return first >= 0 && count >= 0 && first <= total - count;
  };
  for (const auto& [from, to, count] : copies) {
    require(fits(from, count, steps.observation_size) && fits(to, count, width), "a copy of ",
            count, " columns does not fit the steps or the input vectors");
    if (count) layout.copies.push_back({from, to, count});
  }
  for (const auto& [to, next] : states) {
    const Index count = Tensor(next, "a hidden state").length(1, 2);
    require(fits(to, count, width), "a hidden state of ", count, " does not fit an input vector");
    layout.hidden_states.push_back(
        {to, count, tensors.read<float>(next, "a hidden state", {steps.envs, count})});
  }
  return {steps, vectors, std::move(layout), frames};
}

template <void (PolicyInputs::*Method)(Rows) const>
void on_all_envs(const BoundPolicyInputs& bound) {
  (bound.inputs.*Method)({nullptr, 0, bound.inputs.steps().envs});
}

}  // namespace

BoundPolicyInputs::BoundPolicyInputs(const BoundEnvBuffers& steps, const BoundEnvBuffers& vectors,
                                     py::handle stacks, Index differences, Index frame_pixels,
                                     const std::vector<std::array<Index, 3>>& copies,
                                     const std::vector<std::pair<Index, py::object>>& hidden_states)
    : inputs(checked_policy_inputs(tensors, steps.buffers, vectors.buffers, stacks, differences,
                                   frame_pixels, copies, hidden_states)) {}

void bind_policy_inputs(py::module_& module) {
  py::class_<BoundPolicyInputs>(module, "PolicyInputs")
      .def(py::init<const BoundEnvBuffers&, const BoundEnvBuffers&, py::handle, Index, Index,
                    const std::vector<std::array<Index, 3>>&,
                    const std::vector<std::pair<Index, py::object>>&>(),
           py::keep_alive<1, 2>(), py::keep_alive<1, 3>())
      .def("start", &on_all_envs<&PolicyInputs::start>)
      .def("resume", &on_all_envs<&PolicyInputs::resume>)
      .def("advance", &on_all_envs<&PolicyInputs::advance>);
}

}  // namespace fastrl
