// Lists the native environments, and steps a batch of instances of one of them or of a CompiledEnv.
#include "bindings/envs.h"

#include <algorithm>
#include <functional>

#include "core/kernels.h"
#include "core/threads.h"

namespace fastrl {
namespace {

using envs::Autoreset;
using envs::Kind;
using Values = std::vector<double>;
using Pairs = std::vector<std::pair<double, double>>;

// Returns the index of the descriptor of environment `id`, and checks the number of parameters.
int find_descriptor(const std::string& id, const Values& parameters) {
  const envs::Kinds& descriptors = *kernels().envs;
  for (int index = 0; index < descriptors.count; ++index) {
    const Kind& descriptor = descriptors.first[index];
    if (id != descriptor.id) continue;
    require(int(parameters.size()) == descriptor.parameter_count, id, " takes ",
            descriptor.parameter_count, " parameters, not ", parameters.size());
    return index;
  }
  fail("there is no native ", id);
}

py::list describe_envs() {
  static const char* const uses[] = {"number", "switch", "reset option"};
  const envs::Kinds& descriptors = *kernels().envs;
  py::list described;
  for (const Kind* descriptor = descriptors.first;
       descriptor < descriptors.first + descriptors.count; ++descriptor) {
    py::list parameters;
    for (int i = 0; i < descriptor->parameter_count; ++i) {
      const envs::Parameter& p = descriptor->parameters[i];
      parameters.append(
          py::make_tuple(p.name, p.fallback, uses[p.use], p.allowed.low, p.allowed.high));
    }
    described.append(
        py::make_tuple(descriptor->id, descriptor->classes, descriptor->max_episode_steps,
                       descriptor->record_bytes / sizeof(Index), py::tuple(parameters)));
  }
  return described;
}

py::tuple describe_bounds(const std::string& id, const Values& parameters) {
  const Kind& descriptor = kernels().envs->first[find_descriptor(id, parameters)];
  const auto pairs = [](const std::vector<envs::Interval>& intervals) {
    py::list list;
    for (const auto [low, high] : intervals) list.append(py::make_tuple(low, high));
    return list;
  };
  const envs::Bounds bounds = envs::bounds_of(descriptor, parameters.data());
  return py::make_tuple(pairs(bounds.observations), pairs(bounds.actions));
}

envs::Batch make_batch(Arguments& tensors, int index, const Values& parameters, Index limit,
                       py::handle records, const EnvBuffers& buffers) {
  const Kind& descriptor = kernels().envs->first[index];
  require(buffers.observation_size == descriptor.observation_size, descriptor.id, " has ",
          descriptor.observation_size, " observations, not ", buffers.observation_size);
  require(limit >= 0, "max_episode_steps is negative");
  const Shape shape{buffers.envs, descriptor.record_bytes / Index(sizeof(Index))};
  return {index, parameters, limit,
          reinterpret_cast<char*>(tensors.write<Index>(records, "records", shape)), buffers};
}

envs::Batch make_user_batch(Arguments& tensors, std::uintptr_t function, py::handle shared,
                            int classes, const Pairs& action_bounds, Index limit,
                            py::handle records, py::handle actions, py::handle failures,
                            const EnvBuffers& buffers) {
  const int action_size = int(action_bounds.size());
  require(function != 0, "the function's address is null");
  require(limit >= 0, "max_episode_steps is negative");
  require(action_size > 0, "an action has no entries");
  require(classes == 0 || (classes > 0 && action_size == 1), "an action of ", action_size,
          " entries cannot be one of ", classes, " classes");
  const Index words = Tensor(records, "records").length(1, 2);
  require(words * sizeof(Index) >= sizeof(envs::RecordHeader), "a record of ", words,
          " words is shorter than its header");
  Kind descriptor{};
  descriptor.id = "a CompiledEnv";
  descriptor.observation_size = int(buffers.observation_size);
  descriptor.action_size = action_size;
  descriptor.classes = classes;
  descriptor.record_bytes = words * sizeof(Index);
  std::vector<envs::Interval> bounds;
  for (const auto& [low, high] : action_bounds) bounds.push_back({low, high});
  envs::UserEnv user_env(
      reinterpret_cast<envs::UserEnv::Function>(function),
      tensors.read<Index>(shared, "shared", {Tensor(shared, "shared").length(0, 1)}), descriptor,
      bounds, tensors.write<double>(actions, "actions", {buffers.envs, action_size}),
      tensors.write<Index>(failures, "failures", {buffers.envs}), buffers.envs);
  char* first =
      reinterpret_cast<char*>(tensors.write<Index>(records, "records", {buffers.envs, words}));
  return {std::move(user_env), limit, first, buffers};
}

template <class Body>
void for_shares(const BoundEnvs& bound, Rows rows, const Body& body) {
  const py::gil_scoped_release release;
  parallel_for(ceil_div(rows.count, envs::kMostCopies), bound.threads,
               [&](Index task) { body(rows.slice(task * envs::kMostCopies, envs::kMostCopies)); });
}

Rows distinct_rows(const BoundEnvs& bound, const std::vector<Index>& rows) {
  require(std::adjacent_find(rows.begin(), rows.end(), std::greater_equal<>()) == rows.end(),
          "rows must be in rising order");
  return checked_rows(rows.data(), 0, Index(rows.size()), bound.batch.buffers().envs);
}

void seed(BoundEnvs& bound, const std::vector<Index>& rows, py::handle words) {
  const BoundEnvs::Claim claim(bound);
  const Tensor table(words, "words");
  const auto* first = reinterpret_cast<std::uint64_t*>(table.data<Index>({Index(rows.size()), 4}));
  const Rows chosen = distinct_rows(bound, rows);
  for (Index r = 0; r < chosen.count; ++r) bound.batch.header(chosen[r]).random.seed(first + 4 * r);
}

void reset(BoundEnvs& bound, const std::vector<Index>& rows, const Values& parameters) {
  const BoundEnvs::Claim claim(bound);
  if (!bound.batch.is_user_env()) find_descriptor(bound.batch.descriptor().id, parameters);
  for_shares(bound, distinct_rows(bound, rows),
             [&](Rows share) { bound.batch.reset(share, parameters.data()); });
}

Autoreset parse_autoreset(const std::string& name) {
  if (name == "SameStep") return Autoreset::kSameStep;
  if (name == "NextStep") return Autoreset::kNextStep;
  if (name == "Disabled") return Autoreset::kDisabled;
  fail("unknown autoreset mode '", name, "'");
}

void step(BoundEnvs& bound, const std::string& autoreset) {
  const BoundEnvs::Claim claim(bound);
  const Autoreset mode = parse_autoreset(autoreset);
  const Rows all{nullptr, 0, bound.batch.buffers().envs};
  for (Index env = 0; mode == Autoreset::kDisabled && env < all.count; ++env) {
    require(bound.batch.header(env).running, "environment ", env,
            ": its episode has ended, and autoreset is disabled, so reset it first");
  }
  bound.batch.check_actions(bound.actions);
  for_shares(bound, all, [&](Rows share) { bound.batch.step(share, mode); });
}

}  // namespace

BoundEnvs::BoundEnvs(const std::string& id, const Values& parameters, Index max_episode_steps,
                     py::handle records, py::handle action_table, const BoundEnvBuffers& buffers,
                     Index thread_count)
    : batch(make_batch(tensors, find_descriptor(id, parameters), parameters, max_episode_steps,
                       records, buffers.buffers)),
      actions(tensors.read<double>(action_table, "actions",
                                   {buffers.buffers.envs, batch.descriptor().action_size})),
      threads(checked_threads(thread_count)) {}

BoundEnvs::BoundEnvs(std::uintptr_t function, py::handle shared, int classes,
                     const Pairs& action_bounds, Index max_episode_steps, py::handle records,
                     py::handle action_table, py::handle failures, const BoundEnvBuffers& buffers,
                     Index thread_count)
    : batch(make_user_batch(tensors, function, shared, classes, action_bounds, max_episode_steps,
                            records, action_table, failures, buffers.buffers)),
      actions(nullptr),
      threads(checked_threads(thread_count)) {}

void bind_envs(py::module_& module) {
  module.def("env_kinds", &describe_envs);
  module.def("env_bounds", &describe_bounds);
  py::class_<BoundEnvs>(module, "Envs")
      .def(py::init<const std::string&, const Values&, Index, py::handle, py::handle,
                    const BoundEnvBuffers&, Index>(),
           py::keep_alive<1, 7>())
      .def(py::init<std::uintptr_t, py::handle, int, const Pairs&, Index, py::handle, py::handle,
                    py::handle, const BoundEnvBuffers&, Index>(),
           py::keep_alive<1, 10>())
      .def("seed", &seed)
      .def("reset", &reset)
      .def("step", &step);
}

}  // namespace fastrl
