// Filling a rollout and reading it back: sampling, recording, shuffling and gathering.
#include <cstring>

#include "bindings/bindings.h"
#include "cpu/sampling.h"
#include "rollout/recorder.h"
#include "rollout/rows.h"

namespace fastrl {
namespace {

void check_step(Index step, Index steps) {
  require(step >= 0 && step < steps, "step ", step, " is outside the rollout's ", steps);
}

// Reads one step's policy outputs and writes into time-major [steps, count, ...] fields.
struct BoundSampler {
  Arguments tensors;
  PolicyOutputs outputs;
  SampledActions fields{};
  Index steps;
  std::uint64_t key;
  int threads;

  BoundSampler(py::handle policy, py::handle log_std, py::handle actions, py::handle log_probs,
               std::uint64_t noise_key, Index thread_count)
      : steps(Tensor(log_probs, "log_probs").length(0, 2)),
        key(noise_key),
        threads(checked_threads(thread_count)) {
    const Tensor table(policy, "policy");
    const Index count = table.length(0, 2), size = checked_action_size(table.length(1, 2));
    outputs = {count, size, tensors.read<float>(policy, "policy", {count, size}),
               tensors.read_optional<float>(log_std, "log_std", {count, size})};
    if (outputs.log_std) {
      fields.actions = tensors.write<float>(actions, "actions", {steps, count, size});
    } else {
      fields.classes = tensors.write<Index>(actions, "actions", {steps, count});
    }
    fields.log_probs = tensors.write<float>(log_probs, "log_probs", {steps, count});
  }

  bool sample(Index step, std::uint64_t noise_step) const {
    check_step(step, steps);
    const Index row = step * outputs.count;
    const SampledActions target{fields.classes ? fields.classes + row : nullptr,
                                fields.actions ? fields.actions + row * outputs.size : nullptr,
                                fields.log_probs + row};
    const py::gil_scoped_release release;
    return sample_actions(outputs, key, noise_step, target, threads);
  }
};

struct BoundEnvBuffers {
  Arguments tensors;
  EnvBuffers buffers;

  BoundEnvBuffers(py::handle observations, py::handle final_observations, py::handle rewards,
                  py::handle terminated, py::handle truncated, py::handle valid) {
    const Tensor table(observations, "observations");
    const Shape shape{table.length(0, 2), table.length(1, 2)}, column{shape[0]};
    require(table.numel() > 0, "observations is empty");
    buffers = {shape[0],
               shape[1],
               tensors.read<float>(observations, "observations", shape),
               tensors.read<float>(final_observations, "final_observations", shape),
               tensors.read<double>(rewards, "rewards", column),
               tensors.read<Flag>(terminated, "terminated", column),
               tensors.read<Flag>(truncated, "truncated", column),
               tensors.read<Flag>(valid, "valid", column)};
  }

  py::object not_finite() const {
    const NotFinite found = find_not_finite(buffers);
    if (found.env < 0) return py::none();
    return py::make_tuple(found.env, found.field, found.value);
  }
};

RolloutFields hold_fields(Arguments& args, const EnvBuffers& source, py::handle observations,
                          py::handle rewards, py::handle terminated, py::handle truncated,
                          py::handle valid) {
  const Shape shape{Tensor(rewards, "rewards").length(0, 2), source.envs};
  return {shape[0],
          args.write<float>(observations, "observations",
                            {shape[0], shape[1], source.observation_size}),
          args.write<float>(rewards, "rewards", shape),
          args.write<Flag>(terminated, "terminated", shape),
          args.write<Flag>(truncated, "truncated", shape),
          args.write<Flag>(valid, "valid", shape)};
}

// Keeps the GIL: a step is a short copy, and the GIL guards the lists of endings.
struct BoundRecorder {
  Arguments tensors;
  Recorder recorder;

  BoundRecorder(const BoundEnvBuffers& envs, py::handle observations, py::handle rewards,
                py::handle terminated, py::handle truncated, py::handle valid)
      : recorder(envs.buffers, hold_fields(tensors, envs.buffers, observations, rewards, terminated,
                                           truncated, valid)) {}

  void begin() {
    check_step(0, recorder.steps());
    recorder.record_observations(0);
  }

  void record(Index step) {
    check_step(step, recorder.steps());
    recorder.record_outcome(step);
  }

  py::tuple take_endings() {
    const Endings endings = recorder.take_endings();
    py::list episodes;
    for (const Episode& e : endings.episodes) {
      episodes.append(py::make_tuple(e.total_reward, e.length));
    }
    const std::vector<float>& last = endings.final_observations;
    return py::make_tuple(
        episodes, endings.truncated_rows,
        py::bytearray(reinterpret_cast<const char*>(last.data()), last.size() * sizeof(float)));
  }
};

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

void bind_rollout(py::module_& module) {
  using Object = py::handle;
  py::class_<BoundSampler>(module, "Sampler")
      .def(py::init<Object, Object, Object, Object, std::uint64_t, Index>())
      .def("sample", &BoundSampler::sample);
  py::class_<BoundEnvBuffers>(module, "EnvBuffers")
      .def(py::init<Object, Object, Object, Object, Object, Object>())
      .def("not_finite", &BoundEnvBuffers::not_finite);
  py::class_<BoundRecorder>(module, "Recorder")
      .def(py::init<const BoundEnvBuffers&, Object, Object, Object, Object, Object>(),
           py::keep_alive<1, 2>())
      .def("begin", &BoundRecorder::begin)
      .def("record", &BoundRecorder::record)
      .def("take_endings", &BoundRecorder::take_endings);
  module.def("record", &record);
  module.def("gather", &gather_rows);
  module.def("shuffle", &shuffle_rows);
}

}  // namespace fastrl
