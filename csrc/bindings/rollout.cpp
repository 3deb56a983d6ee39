// Filling a rollout and reading it back: sampling, recording, shuffling and gathering.
#include "bindings/rollout.h"

#include <cstring>

#include "rollout/rows.h"

namespace fastrl {
namespace {

void check_step(Index step, Index steps) {
  require(step >= 0 && step < steps, "step ", step, " is outside the rollout's ", steps);
}

Rows all_envs(const EnvBuffers& buffers) { return {nullptr, 0, buffers.envs}; }

RolloutFields hold_fields(Arguments& args, const EnvBuffers& source, py::handle observations,
                          py::handle rewards, py::handle terminated, py::handle truncated,
                          py::handle valid, py::handle running_returns,
                          py::handle running_lengths) {
  const Shape shape{Tensor(rewards, "rewards").length(0, 2), source.envs};
  return {shape[0],
          args.write<float>(observations, "observations",
                            {shape[0], shape[1], source.observation_size}),
          args.write<float>(rewards, "rewards", shape),
          args.write<Flag>(terminated, "terminated", shape),
          args.write<Flag>(truncated, "truncated", shape),
          args.write<Flag>(valid, "valid", shape),
          args.write<double>(running_returns, "running_returns", {source.envs}),
          args.write<Index>(running_lengths, "running_lengths", {source.envs})};
}

// The shape of one entry along the first axis.
Shape entry_shape(const Tensor& table) {
  require(!table.shape().empty(), table.name(), " must have at least one dimension");
  return {table.shape().begin() + 1, table.shape().end()};
}

void record(py::handle field, Index step, py::handle value, const std::string& name) {
  const Tensor target(field, "field"), source(value, name.c_str());
  source.expect(target.dtype(), entry_shape(target));
  check_step(step, target.shape()[0]);
  const py::gil_scoped_release release;
  std::memmove(target.bytes() + step * source.nbytes(), source.bytes(), source.nbytes());
}

void gather_rows(py::handle table, py::handle rows, py::handle out, Index threads) {
  Arguments args;
  const Tensor source = args.hold(Tensor(table, "table"), false);
  const Tensor indices = args.hold(Tensor(rows, "rows"), false);
  const Tensor& target = args.hold(Tensor(out, "out"), true);
  const Index count = indices.numel();
  Shape shape = entry_shape(source);
  shape.insert(shape.begin(), count);
  target.expect(source.dtype(), shape);
  const Rows chosen = checked_rows(indices.data<Index>({count}), 0, count, source.shape()[0]);
  const py::gil_scoped_release release;
  gather(source.bytes(), count ? target.nbytes() / count : 0, chosen, target.bytes(),
         checked_threads(threads));
}

void shuffle_rows(py::handle rows, std::uint64_t key, std::uint64_t step) {
  const Tensor indices(rows, "rows");
  Index* data = indices.data<Index>({indices.numel()});
  const py::gil_scoped_release release;
  shuffle(data, indices.numel(), key, step);
}

}  // namespace

BoundSampler::BoundSampler(py::handle policy, py::handle log_std, py::handle actions,
                           py::handle log_probs, std::uint64_t noise_key, Index thread_count,
                           const std::optional<std::array<py::object, 6>>& exploring,
                           const SegmentSizes& segments)
    : steps(Tensor(log_probs, "log_probs").length(0, 2)),
      noise{noise_key, 0},
      threads(checked_threads(thread_count)) {
  const Tensor table(policy, "policy");
  rows = table.length(0, 2);
  const Index size = table.length(1, 2);
  require(!exploring || segments.empty(), "only continuous actions are explored with noise");
  parts = {size, !log_std.is_none() || exploring, segments};
  outputs = {parts, tensors.read<float>(policy, "policy", {rows, size}),
             tensors.read_optional<float>(log_std, "log_std", {rows, parts.dims})};
  if (!parts.is_one_class()) {
    fields.actions = tensors.write<float>(actions, "actions", {steps, rows, parts.entries()});
  } else {
    fields.classes = tensors.write<Index>(actions, "actions", {steps, rows});
  }
  fields.log_probs = tensors.write<float>(log_probs, "log_probs", {steps, rows});
  if (!exploring) return;
  const auto& [state, terminated, truncated, centre, half_range, scaled] = *exploring;
  exploration = {0,
                 0,
                 0,
                 tensors.write<float>(state, "noise", {rows, size}),
                 tensors.read<Flag>(terminated, "terminated", {rows}),
                 tensors.read<Flag>(truncated, "truncated", {rows}),
                 tensors.read<double>(centre, "centre", {size}),
                 tensors.read<double>(half_range, "half_range", {size}),
                 tensors.write<float>(scaled, "scaled", {rows, size})};
}

void BoundSampler::use_sde(py::handle features, py::handle std, std::uint64_t key,
                           Index sample_freq, py::handle episode_steps) {
  require(outputs.log_std, "gSDE needs a Gaussian policy");
  require(!sde_noise, "this sampler already has gSDE's noise");
  const Index size = Tensor(features, "features").length(1, 2);
  sde_noise = std::make_unique<SdeNoise>(SdeNoise::Spec{
      rows, size, parts.dims, tensors.read<float>(features, "features", {rows, size}),
      tensors.read<float>(std, "std", {size, parts.dims}), key, sample_freq,
      tensors.read_optional<Index>(episode_steps, "episode_steps", {rows})});
}

bool BoundSampler::sample(Index step, std::uint64_t noise_step) const {
  check_step(step, steps);
  const py::gil_scoped_release release;
  const Rows all{nullptr, 0, rows};
  const SampledActions sampled = fields.from_row(step * rows, parts);
  const PolicyOutputs given =
      sde_noise ? sde_noise->with_normals(outputs, all, noise.first_stream, step, noise_step)
                : outputs;
  if (exploration) return explore(*exploration, given, all, noise, noise_step, sampled.actions);
  if (epsilon_greedy)
    return explore(*epsilon_greedy, given, all, noise, noise_step, sampled.classes);
  return sample_actions(given, all, noise, noise_step, sampled, threads);
}

BoundEnvBuffers::BoundEnvBuffers(py::handle observations, py::handle final_observations,
                                 py::handle rewards, py::handle terminated, py::handle truncated,
                                 py::handle valid, Index packed) {
  const Tensor table(observations, "observations");
  const Shape shape{table.length(0, 2), table.length(1, 2)}, column{shape[0]};
  require(table.numel() > 0, "observations is empty");
  buffers = {shape[0],
             shape[1],
             tensors.write<float>(observations, "observations", shape),
             tensors.write<float>(final_observations, "final_observations", shape),
             tensors.write<double>(rewards, "rewards", column),
             tensors.write<Flag>(terminated, "terminated", column),
             tensors.write<Flag>(truncated, "truncated", column),
             tensors.write<Flag>(valid, "valid", column),
             packed};
  require(packed >= 0 && packed <= shape[1], "a row of ", shape[1], " cannot have ", packed,
          " packed");
}

py::object cast(const NotFinite& found) {
  if (found.env < 0) return py::none();
  return py::make_tuple(found.env, found.field, found.value);
}

BoundRecorder::BoundRecorder(const BoundEnvBuffers& envs, py::handle observations,
                             py::handle rewards, py::handle terminated, py::handle truncated,
                             py::handle valid, py::handle running_returns,
                             py::handle running_lengths)
    : recorder(envs.buffers, hold_fields(tensors, envs.buffers, observations, rewards, terminated,
                                         truncated, valid, running_returns, running_lengths)) {}

void BoundRecorder::keep_next_observations(py::handle table) {
  const EnvBuffers& envs = recorder.buffers();
  const Shape shape{recorder.steps(), envs.envs, envs.observation_size};
  recorder.keep_next_observations(tensors.write<float>(table, "next_observations", shape));
}

std::vector<std::pair<Index, bool>> BoundRecorder::places() const {
  std::vector<std::pair<Index, bool>> found;
  for (const FinishedEpisode& entry : finished) {
    found.emplace_back(entry.row % recorder.buffers().envs, entry.final_observation.empty());
  }
  return found;
}

void BoundRecorder::begin() {
  check_step(0, recorder.steps());
  recorder.record_observations(0, all_envs(recorder.buffers()));
}

void BoundRecorder::record(Index step) {
  check_step(step, recorder.steps());
  recorder.record_outcome(step, all_envs(recorder.buffers()), finished);
}

py::tuple BoundRecorder::take_episodes() {
  py::list episodes, truncated_rows;
  std::vector<float> last;
  for (const FinishedEpisode& entry : std::exchange(finished, {})) {
    episodes.append(py::make_tuple(entry.episode.total_reward, entry.episode.length));
    if (entry.final_observation.empty()) continue;
    truncated_rows.append(entry.row);
    last.insert(last.end(), entry.final_observation.begin(), entry.final_observation.end());
  }
  return py::make_tuple(
      episodes, truncated_rows,
      py::bytearray(reinterpret_cast<const char*>(last.data()), last.size() * sizeof(float)));
}

void bind_rollout(py::module_& module) {
  using Object = py::handle;
  py::class_<BoundSampler>(module, "Sampler")
      .def(py::init<Object, Object, Object, Object, std::uint64_t, Index,
                    const std::optional<std::array<py::object, 6>>&, const SegmentSizes&>())
      .def("explore_with",
           [](BoundSampler& sampler, std::uint64_t random_steps, float decay, float noise_std) {
             require(bool(sampler.exploration), "this sampler does not explore");
             Exploration& e = *sampler.exploration;
             std::tie(e.random_steps, e.decay, e.noise_std) =
                 std::tie(random_steps, decay, noise_std);
           })
      .def("act_epsilon_greedily",
           [](BoundSampler& sampler, std::uint64_t random_steps, float epsilon) {
             require(sampler.parts.is_one_class(), "only a Discrete action can be epsilon-greedy");
             sampler.epsilon_greedy = {random_steps, epsilon};
           })
      .def("use_sde", &BoundSampler::use_sde)
      .def("start_streams_at",
           [](BoundSampler& sampler, std::uint32_t first) { sampler.noise.first_stream = first; })
      .def("sample", &BoundSampler::sample);
  py::class_<BoundEnvBuffers>(module, "EnvBuffers")
      .def(py::init<Object, Object, Object, Object, Object, Object, Index>())
      .def("not_finite", [](const BoundEnvBuffers& bound) {
        return cast(find_not_finite(bound.buffers, all_envs(bound.buffers)));
      });
  py::class_<BoundRecorder>(module, "Recorder")
      .def(py::init<const BoundEnvBuffers&, Object, Object, Object, Object, Object, Object,
                    Object>(),
           py::keep_alive<1, 2>())
      .def("keep_next_observations", &BoundRecorder::keep_next_observations)
      .def("count_episodes", [](const BoundRecorder& bound) { return bound.finished.size(); })
      .def("places", &BoundRecorder::places)
      .def("begin", &BoundRecorder::begin)
      .def("record", &BoundRecorder::record)
      .def("take_episodes", &BoundRecorder::take_episodes);
  module.def("record", &record);
  module.def("gather", &gather_rows);
  module.def("shuffle", &shuffle_rows);
}

}  // namespace fastrl
