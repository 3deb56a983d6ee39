// The fused network, its forward pass, and one step of its policy.
#include "bindings/cuda/bindings.h"
#include "bindings/mlp_spec.h"

namespace fastrl {
namespace {

// Takes the same arguments as the CPU's `Mlp`, but each tensor has a leading axis for the members
// of a population.
BoundFusedMlp bind_fused_mlp(Index inputs, const LayerTuples& layers,
                             const std::map<std::string, int>& heads, Object parameters,
                             Object constants, Object shift, Object scale, Object limit,
                             const std::array<Index, 3>& row) {
  cuda::FusedMlp mlp =
      cuda::plan_towers(inputs, parse_layers(layers), parse_heads(heads), {row[0], row[1], row[2]});
  Arguments args;
  const Index members = mlp.members = Tensor(parameters, "parameters").length(0, 2);
  require(members > 0, "the population is empty");
  mlp.parameters = args.read<float>(parameters, "parameters", {members, mlp.parameter_count});
  if (mlp.constant_count) {
    mlp.constants = args.read<float>(constants, "constants", {members, mlp.constant_count});
  }
  if (!shift.is_none()) {
    mlp.scaling = {args.read<float>(shift, "shift", {members, inputs}),
                   args.read<float>(scale, "scale", {members, inputs}),
                   args.read<float>(limit, "limit", {members, inputs})};
  }
  const int available = cuda::shared_memory_limit(args.device());
  require(mlp.shared_bytes <= available, "the network needs ", mlp.shared_bytes,
          " bytes of shared memory, and the GPU has ", available);
  return {std::move(args), mlp};
}

void forward(const BoundFusedMlp& network, Object inputs, const HeadTensors& outputs,
             Handle stream) {
  const cuda::FusedMlp& mlp = network.mlp;
  Arguments args = network.tensors;
  const Shape rows{mlp.members, Tensor(inputs, "inputs").length(1, 3)};
  cuda::ForwardPass pass{};
  pass.rows = rows[1];
  pass.inputs = args.read<float>(inputs, "inputs", extended(rows, mlp.row_size));
  for (const auto& [name, table] : outputs) {
    const int head = parse_head(name);
    require(mlp.head_sizes[head] > 0, "the network has no ", name, " head");
    pass.outputs[head] =
        args.write<float>(table, kHeadNames[head], extended(rows, mlp.head_sizes[head]));
  }
  cuda::forward(mlp, pass, {args.device(), stream});
}

void act(const BoundFusedMlp& network, Object observations, Object keys, std::uint32_t first_env,
         std::uint64_t step, Object actions, Object log_probs, Handle stream) {
  const cuda::FusedMlp& mlp = network.mlp;
  Arguments args = network.tensors;
  const Shape rows{mlp.members, Tensor(observations, "observations").length(1, 3)};
  const float* inputs =
      args.read<float>(observations, "observations", extended(rows, mlp.row_size));
  const cuda::PolicySamples samples =
      hold_policy_samples(args, mlp, rows, keys, first_env, step, actions, log_probs);
  cuda::act(mlp, rows[1], inputs, samples, {args.device(), stream});
}

Index tower_shared_bytes(const std::vector<Index>& widths) {
  for (const Index width : widths) {
    require(width >= 1 && width <= Index(1) << 26, "a layer cannot have ", width, " units");
  }
  require(widths.size() <= cuda::Tower::kMostLayers + 1, "a fused network is at most ",
          cuda::Tower::kMostLayers, " layers deep");
  return cuda::tower_shared_bytes(widths);
}

}  // namespace

cuda::PolicySamples hold_policy_samples(Arguments& args, const cuda::FusedMlp& mlp,
                                        const Shape& leading, Object keys, std::uint32_t first_env,
                                        std::uint64_t step, Object actions, Object log_probs) {
  require(mlp.head_sizes[kPolicyHead] > 0, "the network has no policy head");
  const Index dims = mlp.head_sizes[kLogStdHead];
  return {args.read<Index>(keys, "keys", {mlp.members}),
          first_env,
          step,
          dims ? nullptr : args.write<Index>(actions, "actions", leading),
          dims ? args.write<float>(actions, "actions", extended(leading, dims)) : nullptr,
          args.write<float>(log_probs, "log_probs", leading)};
}

void bind_cuda_fused_mlp(py::module_& module) {
  module.attr("MOST_FUSED_LAYERS") = cuda::Tower::kMostLayers;
  module.def("shared_memory_limit", &cuda::shared_memory_limit);
  module.def("tower_shared_bytes", &tower_shared_bytes);
  py::class_<BoundFusedMlp>(module, "FusedMlp", py::module_local())
      .def(py::init(&bind_fused_mlp))
      .def("forward", &forward)
      .def("act", &act);
}

}  // namespace fastrl
