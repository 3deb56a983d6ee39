// The scans, the loss, Adam, the running moments, the replay buffer and epsilon-greedy actions,
// which serve any network.
#include "bindings/adam.h"
#include "bindings/cuda/bindings.h"
#include "bindings/ppo_batch.h"
#include "bindings/replay.h"
#include "bindings/scan.h"
#include "ops/adam/adam_cuda.h"
#include "ops/distributions/sampling_cuda.h"
#include "ops/moments/moments_cuda.h"
#include "ops/ppo_loss/ppo_loss_cuda.h"
#include "ops/scan/scan_cuda.h"
#include "replay/replay_cuda.h"

namespace fastrl {
namespace {

double* hold_scratch(Arguments& args, Object scratch) {
  return args.write<double>(scratch, "scratch", {cuda::kScratchSize});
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

void epsilon_greedy(Object q, std::uint64_t key, std::uint32_t first_stream, std::uint64_t step,
                    std::uint64_t random_steps, float epsilon, Object actions, Object log_probs,
                    Handle stream) {
  const Tensor table(q, "q");
  const Index rows = table.length(0, 2), size = checked_action_size(table.length(1, 2));
  Arguments args;
  const cuda::Sampling sampling{rows,
                                size,
                                args.read<float>(q, "q", {rows, size}),
                                nullptr,
                                {key, first_stream},
                                step,
                                args.write<Index>(actions, "actions", {rows}),
                                nullptr,
                                args.write<float>(log_probs, "log_probs", {rows}),
                                nullptr};
  cuda::explore(EpsilonGreedy{random_steps, epsilon}, sampling, {args.device(), stream});
}

Index moments_scratch_size(Index rows, Index width) {
  constexpr Index kLargest = Index(1) << 36;
  require(rows >= 0 && rows <= kLargest && width >= 1 && width <= kLargest, "a tensor cannot have ",
          rows, " rows of ", width);
  return cuda::moments_scratch_size(rows, width);
}

void update_moments(Object count, Object mean, Object variance, Object values, Object rows,
                    Object scratch, Handle stream) {
  Arguments args;
  const Tensor tables = args.hold(Tensor(values, "values"), false);
  const Index members = tables.length(0, 3), length = tables.length(1, 3),
              width = tables.length(2, 3);
  const Moments moments{width, args.write<double>(count, "count", {members}),
                        args.write<double>(mean, "mean", {members, width}),
                        args.write<double>(variance, "variance", {members, width})};
  const Rows chosen = rows.is_none() ? Rows{nullptr, 0, length} : hold_rows(args, rows);
  double* memory =
      args.write<double>(scratch, "scratch", {members, moments_scratch_size(chosen.count, width)});
  with_float_type(tables, [&](auto zero) {
    const auto* data = tables.data<decltype(zero)>(tables.shape());
    cuda::update_moments(members, moments, data, length, chosen, memory, {args.device(), stream});
  });
}

void refresh_scaling(Object mean, Object variance, Object chosen, Object shift, Object scale,
                     Handle stream) {
  const Tensor means(mean, "mean");
  const Shape& shape = means.shape();
  Arguments args;
  const cuda::InputStandardization inputs{means.numel(),
                                          args.read<double>(mean, "mean", shape),
                                          args.read<double>(variance, "variance", shape),
                                          args.read<Flag>(chosen, "chosen", shape),
                                          args.write<float>(shift, "shift", shape),
                                          args.write<float>(scale, "scale", shape)};
  cuda::refresh_scaling(inputs, {args.device(), stream});
}

struct GpuAdam : BoundAdam {
  double* scratch;

  GpuAdam(const AdamTensors& given, const AdamNumbers& numbers, Object flat_gradients,
          Object memory)
      : BoundAdam(given, numbers, flat_gradients), scratch(hold_scratch(tensors, memory)) {}

  void step(Object stats, bool ends_epoch, Handle stream) const {
    Arguments args = tensors;
    const int count = stats.is_none() ? 0 : checked_stat_count(Tensor(stats, "stats").length(0, 1));
    cuda::adam_step(state, gradients, args.read_optional<float>(stats, "stats", {count}), count,
                    ends_epoch, scratch, {args.device(), stream});
  }
};

void add_to_replay(const BoundAdder& bound, Index step, Object scratch, Handle stream) {
  require(step >= 0 && step < bound.steps.count, "there is no step ", step);
  Arguments args = bound.tensors;
  replay::Code* places = args.write<replay::Code>(scratch, "scratch", {bound.ring.envs});
  cuda::add_to_replay(bound.ring, bound.pool, bound.steps, step, places, {args.device(), stream});
}

}  // namespace

void bind_cuda_ops(py::module_& module) {
  module.attr("SCRATCH_SIZE") = cuda::kScratchSize;
  module.attr("MOST_SEGMENTS") = cuda::Segments::kMost;
  define_scans<Handle>(module, [](const auto& scan, int device, Handle stream) {
    cuda::scan(scan, {device, stream});
  });
  py::class_<BoundPpoBatch>(module, "PpoBatch", py::module_local())
      .def(py::init(&bind_batch))
      .def("loss", &ppo_loss);
  py::class_<GpuAdam>(module, "Adam", py::module_local())
      .def(py::init<const AdamTensors&, const AdamNumbers&, Object, Object>())
      .def("step", &GpuAdam::step);
  define_adder(module).def("run", &add_to_replay);
  define_draw(module).def("run", [](const BoundDraw& bound, std::uint64_t step,
                                    const BoundDraw::Coefficients& c, Handle stream) {
    cuda::sample_replay(bound.ring, bound.at(step, c), bound.copies,
                        {bound.tensors.device(), stream});
  });
  module.def("epsilon_greedy", &epsilon_greedy);
  module.def("moments_scratch_size", &moments_scratch_size);
  module.def("update_moments", &update_moments);
  module.def("refresh_scaling", &refresh_scaling);
}

}  // namespace fastrl
