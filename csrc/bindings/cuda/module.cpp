// fastrl._cuda. Every function's last argument is the handle of a stream on its tensors' device.
// Shapes, dtypes and devices are checked here. Values are not: that would wait for the device.
#include <utility>

#include "bindings/ppo_batch.h"
#include "bindings/replay.h"
#include "bindings/scan.h"
#include "envs/envs_cuda.h"
#include "ops/adam/adam_cuda.h"
#include "ops/distributions/sampling_cuda.h"
#include "ops/moments/moments_cuda.h"
#include "ops/ppo_loss/ppo_loss_cuda.h"
#include "ops/scan/scan_cuda.h"
#include "replay/replay_cuda.h"
#include "rollout/rollout_cuda.h"

namespace fastrl {
namespace {

using Object = py::handle;
using Handle = std::uintptr_t;
using Objects = std::vector<py::object>;

double* hold_scratch(Arguments& args, Object scratch, Index size = cuda::kScratchSize) {
  return args.write<double>(scratch, "scratch", {size});
}

cuda::Segments segments_of(const ActionParts& parts) {
  require(parts.segments <= cuda::Segments::kMost, "an action has at most ", cuda::Segments::kMost,
          " discrete parts");
  cuda::Segments segments{};
  for (Index i = 0; i < parts.segments; ++i) segments.ends[i] = int(parts.start(i) + parts.size(i));
  return segments;
}

void ppo_loss(const BoundPpoBatch& bound, Object policy, Object log_std, Object values,
              Object d_policy, Object d_log_std, Object d_values, Object loss, Object stats,
              Object scratch, Handle stream) {
  std::visit(
      [&](const auto& batch) {
        using T = std::decay_t<decltype(*batch.advantages)>;
        Arguments args = bound.tensors;
        const PpoOutputs<T> outputs =
            hold_outputs(args, batch, bound.rows, {policy, log_std, values},
                         {d_policy, d_log_std, d_values}, true);
        T *loss_out = args.write<T>(loss, "loss", {}),
          *stats_out = args.write<T>(stats, "stats", {5});
        cuda::ppo_loss(batch, segments_of(batch.parts), outputs, bound.rows, loss_out, stats_out,
                       hold_scratch(args, scratch), {args.device(), stream});
      },
      bound.batch);
}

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

void record(const Objects& step, const Objects& fields, Index packed, Handle stream) {
  require(fields.size() == 11, "a recording has 11 tensors, not ", fields.size());
  Arguments args;
  EnvBuffers envs = hold_step(args, step, false);
  envs.packed = packed;
  const Shape table{envs.envs, envs.observation_size}, column{envs.envs};
  const cuda::Recording recording{args.write<float>(fields[0], "the next observations", table),
                                  args.write<float>(fields[1], "the final observations", table),
                                  args.write<float>(fields[2], "the rollout's rewards", column),
                                  args.write<Flag>(fields[3], "the rollout's terminated", column),
                                  args.write<Flag>(fields[4], "the rollout's truncated", column),
                                  args.write<Flag>(fields[5], "the rollout's valid", column),
                                  args.write<double>(fields[6], "episode_returns", column),
                                  args.write<Index>(fields[7], "episode_lengths", column),
                                  args.write<float>(fields[8], "faults", {envs.envs, 2}),
                                  args.write<double>(fields[9], "running_returns", column),
                                  args.write<Index>(fields[10], "running_lengths", column)};
  cuda::record(envs, recording, {args.device(), stream});
}

Rows hold_rows(Arguments& args, Object rows) {
  const Index count = Tensor(rows, "rows").length(0, 1);
  return {args.read<Index>(rows, "rows", {count}), 0, count};
}

void gather(const Objects& tables, Object rows, const Objects& targets, Handle stream) {
  require(tables.size() == targets.size(), "each table needs one target");
  Arguments args;
  const Rows chosen = hold_rows(args, rows);
  std::vector<cuda::Gathering> launches;
  for (std::size_t i = 0; i < tables.size(); ++i) {
    const Tensor table = args.hold(Tensor(tables[i], "table"), false);
    const Tensor& target = args.hold(Tensor(targets[i], "out"), true);
    Shape shape = table.shape();
    require(!shape.empty(), "a table must have at least one dimension");
    const Index length = std::exchange(shape[0], chosen.count);
    target.expect(table.dtype(), shape);
    require(launches.empty() || launches[0].table_rows == length, "the tables differ in length");
    if (i % cuda::Gathering::kMostFields == 0) launches.push_back({0, {}, length, chosen});
    cuda::Gathering& last = launches.back();
    last.fields[last.count++] = {table.bytes(), target.bytes(),
                                 chosen.count ? target.nbytes() / chosen.count : 0};
  }
  for (const cuda::Gathering& gathering : launches)
    cuda::gather(gathering, {args.device(), stream});
}

Index moments_scratch_size(Index rows, Index width) {
  constexpr Index kLargest = Index(1) << 36;
  require(rows >= 0 && rows <= kLargest && width >= 1 && width <= kLargest, "a table cannot have ",
          rows, " rows of ", width);
  return cuda::moments_scratch_size(rows, width);
}

void update_moments(Object count, Object mean, Object variance, Object values, Object rows,
                    Object scratch, Handle stream) {
  Arguments args;
  const Tensor table(values, "values");
  const Index width = args.hold(table, false).length(1, 2);
  const Moments moments = hold_moments(args, width, count, mean, variance);
  const Index length = table.length(0, 2);
  const Rows chosen = rows.is_none() ? Rows{nullptr, 0, length} : hold_rows(args, rows);
  double* memory = hold_scratch(args, scratch, moments_scratch_size(chosen.count, moments.width));
  with_float_type(table, [&](auto zero) {
    const auto* data = table.data<decltype(zero)>(table.shape());
    cuda::update_moments(moments, data, length, chosen, memory, {args.device(), stream});
  });
}

void adam(Object parameters, Object gradients, Object means, Object squares, Object steps,
          Object halted, const std::array<double, 7>& s, Object learning_rate, Object norm,
          Object scratch, Handle stream) {
  const Shape flat{Tensor(parameters, "parameters").length(0, 1)};
  Arguments args;
  const cuda::Adam step{flat[0],
                        args.write<float>(parameters, "parameters", flat),
                        args.write<float>(means, "means", flat),
                        args.write<float>(squares, "squares", flat),
                        args.read<float>(gradients, "gradients", flat),
                        args.write<Index>(steps, "steps", {}),
                        {s[0], s[1], s[2], s[3], s[4], s[5], s[6] != 0},
                        args.read_optional<double>(learning_rate, "learning_rate", {}),
                        args.write<Flag>(halted, "halted", {}),
                        args.write<double>(norm, "norm", {}),
                        hold_scratch(args, scratch)};
  cuda::adam(step, {args.device(), stream});
}

void step_envs(const std::string& id, Object parameters, Index max_episode_steps, Object records,
               Object actions, Object bounds, const Objects& step, Handle stream) {
  for (const cuda::EnvKind& kind : cuda::env_kinds()) {
    if (kind.id != id) continue;
    Arguments args;
    const EnvBuffers buffers = hold_step(args, step, true);
    const Index count = buffers.envs, size = kind.action_size;
    require(buffers.observation_size == kind.observation_size, id, " has ", kind.observation_size,
            " observations, not ", buffers.observation_size);
    const float* low = kind.classes ? nullptr : args.read<float>(bounds, "bounds", {2, size});
    const Shape words{count, kind.record_bytes / Index(sizeof(Index))};
    const cuda::EnvStep all{args.read<double>(parameters, "parameters", {kind.parameter_count}),
                            max_episode_steps,
                            reinterpret_cast<char*>(args.write<Index>(records, "records", words)),
                            low ? nullptr : args.read<Index>(actions, "actions", {count}),
                            low ? args.read<float>(actions, "actions", {count, size}) : nullptr,
                            low,
                            low ? low + size : nullptr,
                            buffers};
    return kind.step(all, {args.device(), stream});
  }
  fail(id, " has no CUDA kernel");
}

}  // namespace
}  // namespace fastrl

PYBIND11_MODULE(_cuda, module) {
  using namespace fastrl;
  translate_input_errors();
  module.attr("build") = FASTRL_CUDA_BUILD;
  module.attr("SCRATCH_SIZE") = cuda::kScratchSize;
  module.attr("MOST_SEGMENTS") = cuda::Segments::kMost;
  py::list ids;
  for (const cuda::EnvKind& kind : cuda::env_kinds()) ids.append(kind.id);
  module.attr("ENV_IDS") = ids;
  define_scans<Handle>(module, [](const auto& scan, int device, Handle stream) {
    cuda::scan(scan, {device, stream});
  });
  py::class_<BoundPpoBatch>(module, "PpoBatch", py::module_local())
      .def(py::init(&bind_batch))
      .def("loss", &ppo_loss);
  define_draw(module).def("run", [](const BoundDraw& bound, std::uint64_t step,
                                    const BoundDraw::Coefficients& c, Handle stream) {
    cuda::sample_replay(bound.ring, bound.at(step, c), bound.copies,
                        {bound.tensors.device(), stream});
  });
  module.def("sample", &sample);
  module.def("record", &record);
  module.def("gather", &gather);
  module.def("moments_scratch_size", &moments_scratch_size);
  module.def("update_moments", &update_moments);
  module.def("adam", &adam);
  module.def("step_envs", &step_envs);
}
