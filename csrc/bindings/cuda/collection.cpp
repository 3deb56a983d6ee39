// Sampling actions, stepping the native environments, and filling and reading a rollout.
#include <utility>

#include "bindings/cuda/bindings.h"
#include "envs/envs_cuda.h"
#include "ops/distributions/sampling_cuda.h"

namespace fastrl {
namespace {

void sample(Object policy, Object log_std, std::uint64_t key, std::uint32_t first_stream,
            std::uint64_t step, Object actions, Object log_probs, Object scratch, Handle stream) {
  const Tensor table(policy, "policy");
  const Index rows = table.length(0, 2), size = checked_action_size(table.length(1, 2));
  const bool gaussian = !log_std.is_none();
  Arguments args;
  const cuda::Sampling sampling{
      rows,
      size,
      args.read<float>(policy, "policy", {rows, size}),
      args.read_optional<float>(log_std, "log_std", {rows, size}),
      {key, first_stream},
      step,
      gaussian ? nullptr : args.write<Index>(actions, "actions", {rows}),
      gaussian ? args.write<float>(actions, "actions", {rows, size}) : nullptr,
      args.write<float>(log_probs, "log_probs", {rows}),
      args.write<float>(scratch, "scratch", {2 * size, rows})};
  cuda::sample(sampling, {args.device(), stream});
}

// `state` holds the noise, the last step's `terminated` and `truncated`, the action space's centre
// and half range, and an output for the actions in the environment's units.
void explore(Object policy, Object log_std, std::uint64_t key, std::uint32_t first_stream,
             std::uint64_t step, std::uint64_t random_steps, float decay, float noise_std,
             const std::array<py::object, 6>& state, Object actions, Object log_probs,
             Handle stream) {
  const Tensor table(policy, "policy");
  const Index rows = table.length(0, 2), size = checked_action_size(table.length(1, 2));
  Arguments args;
  const cuda::Sampling sampling{rows,
                                size,
                                args.read<float>(policy, "policy", {rows, size}),
                                args.read_optional<float>(log_std, "log_std", {rows, size}),
                                {key, first_stream},
                                step,
                                nullptr,
                                args.write<float>(actions, "actions", {rows, size}),
                                args.write<float>(log_probs, "log_probs", {rows}),
                                nullptr};
  const Exploration exploration{random_steps,
                                decay,
                                noise_std,
                                args.write<float>(state[0], "noise", {rows, size}),
                                args.read<Flag>(state[1], "terminated", {rows}),
                                args.read<Flag>(state[2], "truncated", {rows}),
                                args.read<double>(state[3], "centre", {size}),
                                args.read<double>(state[4], "half_range", {size}),
                                args.write<float>(state[5], "scaled", {rows, size})};
  cuda::explore(exploration, sampling, {args.device(), stream});
}

EnvBuffers hold_step(Arguments& args, const Objects& step, bool written) {
  require(step.size() == 6, "a step has 6 tensors, not ", step.size());
  const Tensor table(step[0], "observations");
  const Shape shape{table.length(0, 2), table.length(1, 2)}, column{shape[0]};
  require(table.numel() > 0, "observations is empty");
  const auto hold = [&](int i, const char* name) {
    return args.hold(Tensor(step[i], name), written);
  };
  return {shape[0],
          shape[1],
          hold(0, "observations").data<float>(shape),
          hold(1, "final_observations").data<float>(shape),
          hold(2, "rewards").data<double>(column),
          hold(3, "terminated").data<Flag>(column),
          hold(4, "truncated").data<Flag>(column),
          hold(5, "valid").data<Flag>(column)};
}

// `fields` are in cuda::Recording's order, and all but the last two have the shape `rows`.
cuda::Recording hold_recording(Arguments& args, const Objects& fields, const Shape& rows,
                               const EnvBuffers& envs, bool keeps_every_successor) {
  require(fields.size() == 10, "a recording has 10 tensors, not ", fields.size());
  return {
      args.write<float>(fields[0], "the final observations", extended(rows, envs.observation_size)),
      args.write<float>(fields[1], "the rollout's rewards", rows),
      args.write<Flag>(fields[2], "the rollout's terminated", rows),
      args.write<Flag>(fields[3], "the rollout's truncated", rows),
      args.write<Flag>(fields[4], "the rollout's valid", rows),
      args.write<double>(fields[5], "episode_returns", rows),
      args.write<Index>(fields[6], "episode_lengths", rows),
      args.write<float>(fields[7], "faults", extended(rows, 2)),
      args.write<double>(fields[8], "running_returns", {envs.envs}),
      args.write<Index>(fields[9], "running_lengths", {envs.envs}),
      keeps_every_successor};
}

void record(const Objects& step, Object next_observations, const Objects& fields, Index packed,
            bool keeps_every_successor, Handle stream) {
  Arguments args;
  EnvBuffers envs = hold_step(args, step, false);
  envs.packed = packed;
  float* next = args.write<float>(next_observations, "the next observations",
                                  {envs.envs, envs.observation_size});
  const cuda::Recording recording =
      hold_recording(args, fields, {envs.envs}, envs, keeps_every_successor);
  cuda::record(envs, recording, next, {args.device(), stream});
}

// `fields` are in cuda::RolloutSummary's order.
void summarize(const std::array<py::object, 7>& fields, Object valid_rows, Object truncated_rows,
               Index most_episodes, Object summary, Object scratch, Handle stream) {
  using Summary = cuda::RolloutSummary;
  const Tensor log_probs(fields[0], "log_probs");
  const Index members = log_probs.length(0, 2), rows = log_probs.length(1, 2);
  require(rows > 0, "the rollout is empty");
  require(most_episodes >= 0 && most_episodes <= rows, rows, " rows cannot end ", most_episodes,
          " episodes");
  const Shape shape{members, rows};
  const Index length = Summary::kCounts + Summary::kPerEpisode * most_episodes;
  Arguments args;
  const Summary rollout{members,
                        rows,
                        most_episodes,
                        args.read<float>(fields[0], "log_probs", shape),
                        args.read<float>(fields[1], "faults", extended(shape, 2)),
                        args.read<Flag>(fields[2], "terminated", shape),
                        args.read<Flag>(fields[3], "truncated", shape),
                        args.read<Flag>(fields[4], "valid", shape),
                        args.read<double>(fields[5], "episode_returns", shape),
                        args.read<Index>(fields[6], "episode_lengths", shape),
                        args.write<Index>(valid_rows, "valid_rows", shape),
                        args.write<Index>(truncated_rows, "truncated_rows", shape),
                        args.write<double>(summary, "summary", {members, length}),
                        args.write<Index>(scratch, "scratch", {members, Summary::kScratchSize})};
  cuda::summarize(rollout, {args.device(), stream});
}

void gather(const Objects& tables, Object rows, const Objects& targets, Handle stream) {
  require(tables.size() == targets.size(), "each tensor needs one target");
  Arguments args;
  const Rows chosen = hold_rows(args, rows);
  std::vector<cuda::Gathering> launches;
  for (std::size_t i = 0; i < tables.size(); ++i) {
    const Tensor table = args.hold(Tensor(tables[i], "table"), false);
    const Tensor& target = args.hold(Tensor(targets[i], "out"), true);
    Shape shape = table.shape();
    require(!shape.empty(), "a gathered tensor must have at least one dimension");
    const Index length = std::exchange(shape[0], chosen.count);
    target.expect(table.dtype(), shape);
    require(launches.empty() || launches[0].table_rows == length, "the tensors differ in length");
    if (i % cuda::Gathering::kMostFields == 0) launches.push_back({0, {}, length, chosen});
    cuda::Gathering& last = launches.back();
    last.fields[last.count++] = {table.bytes(), target.bytes(),
                                 chosen.count ? target.nbytes() / chosen.count : 0};
  }
  for (const cuda::Gathering& gathering : launches)
    cuda::gather(gathering, {args.device(), stream});
}

const cuda::EnvDescriptor& find_descriptor(const std::string& id) {
  for (const cuda::EnvDescriptor& descriptor : cuda::env_descriptors()) {
    if (descriptor.id == id) return descriptor;
  }
  fail(id, " has no CUDA kernel");
}

struct GpuEnvs {
  const cuda::EnvDescriptor& descriptor;
  Arguments tensors;
  cuda::NativeEnvs envs;

  GpuEnvs(const std::string& id, Object parameters, Index max_episode_steps, Object records,
          Object bounds, const Objects& step)
      : descriptor(find_descriptor(id)) {
    const EnvBuffers buffers = hold_step(tensors, step, true);
    require(buffers.observation_size == descriptor.observation_size, id, " has ",
            descriptor.observation_size, " observations, not ", buffers.observation_size);
    const float* low = descriptor.classes
                           ? nullptr
                           : tensors.read<float>(bounds, "bounds", {2, descriptor.action_size});
    const Shape words{buffers.envs, descriptor.record_bytes / Index(sizeof(Index))};
    envs = {tensors.read<double>(parameters, "parameters", {descriptor.parameter_count}),
            max_episode_steps,
            reinterpret_cast<char*>(tensors.write<Index>(records, "records", words)),
            low,
            low ? low + descriptor.action_size : nullptr,
            buffers};
  }

  void step(Object actions, Handle stream) const {
    Arguments args = tensors;
    const Index count = envs.buffers.envs;
    const Index* classes =
        descriptor.classes ? args.read<Index>(actions, "actions", {count}) : nullptr;
    const float* values =
        descriptor.classes ? nullptr
                           : args.read<float>(actions, "actions", {count, descriptor.action_size});
    descriptor.step(envs, classes, values, {args.device(), stream});
  }

  void collect(const BoundFusedMlp& policy, Object keys, std::uint32_t first_env,
               std::uint64_t first_step, Object observations, Object actions, Object log_probs,
               const Objects& fields, Handle stream) const {
    const cuda::FusedMlp& mlp = policy.mlp;
    const bool is_gaussian = mlp.head_sizes[kLogStdHead] != 0;
    require(mlp.row_size == descriptor.observation_size &&
                is_gaussian == (descriptor.classes == 0) &&
                mlp.head_sizes[kPolicyHead] ==
                    (is_gaussian ? descriptor.action_size : descriptor.classes),
            "the policy does not fit the spaces of ", descriptor.id);
    require(policy.tensors.device() == tensors.device(), "the policy is on another device");
    require(envs.buffers.envs % mlp.members == 0, mlp.members, " members cannot share ",
            envs.buffers.envs, " environments equally");
    const Index steps = Tensor(log_probs, "log_probs").length(1, 3);
    const Shape rows{mlp.members, steps, envs.buffers.envs / mlp.members};
    Arguments args = tensors;
    const cuda::FusedRollout rollout{
        steps, args.write<float>(observations, "observations", extended(rows, mlp.row_size)),
        hold_policy_samples(args, mlp, rows, keys, first_env, first_step, actions, log_probs),
        hold_recording(args, fields, rows, envs.buffers, false)};
    descriptor.collect(mlp, envs, rollout, {args.device(), stream});
  }
};

}  // namespace

void bind_cuda_collection(py::module_& module) {
  py::list ids;
  for (const cuda::EnvDescriptor& descriptor : cuda::env_descriptors()) ids.append(descriptor.id);
  module.attr("ENV_IDS") = ids;
  module.attr("SUMMARY_SCRATCH_SIZE") = cuda::RolloutSummary::kScratchSize;
  py::class_<GpuEnvs>(module, "Envs", py::module_local())
      .def(py::init<const std::string&, Object, Index, Object, Object, const Objects&>())
      .def("step", &GpuEnvs::step)
      .def("collect", &GpuEnvs::collect);
  module.def("sample", &sample);
  module.def("explore", &explore);
  module.def("record", &record);
  module.def("summarize", &summarize);
  module.def("gather", &gather);
}

}  // namespace fastrl
