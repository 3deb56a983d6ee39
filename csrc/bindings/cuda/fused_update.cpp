// The fused update: advantages and value targets, and then PPO's epochs.
#include "bindings/adam.h"
#include "bindings/cuda/bindings.h"
#include "ops/advantages/advantages_cuda.h"
#include "ops/ppo_update/ppo_update_cuda.h"

namespace fastrl {
namespace {

// The rewards, terminated, truncated, and the coefficients.
using RewardTensors = std::array<py::object, 4>;
// A normaliser's mean and variance, or None.
using NormalizerTensors = std::optional<std::array<py::object, 2>>;

cuda::Rewards hold_rewards(Arguments& args, const RewardTensors& given) {
  const Tensor rewards(given[0], "rewards");
  const Shape shape{rewards.length(0, 3), rewards.length(1, 3), rewards.length(2, 3)};
  return {shape[0],
          shape[1],
          shape[2],
          args.read<float>(given[0], "rewards", shape),
          args.read<Flag>(given[1], "terminated", shape),
          args.read<Flag>(given[2], "truncated", shape),
          reinterpret_cast<const cuda::ReturnCoefficients*>(
              args.read<double>(given[3], "coefficients", {shape[0], cuda::kReturnCoefficients}))};
}

cuda::Normalizer hold_normalizer(Arguments& args, const NormalizerTensors& given, Index members) {
  if (!given) return {};
  return {args.read<double>((*given)[0], "mean", {members}),
          args.read<double>((*given)[1], "variance", {members})};
}

void discount_rewards(const RewardTensors& given, Object running, Object sums, Handle stream) {
  Arguments args;
  const cuda::Rewards r = hold_rewards(args, given);
  double* running_sums = args.write<double>(running, "running", {r.members, r.envs});
  double* out = args.write<double>(sums, "sums", {r.members, r.steps, r.envs});
  cuda::discount_rewards(r, running_sums, out, {args.device(), stream});
}

void estimate_advantages(const RewardTensors& given, const NormalizerTensors& of_rewards,
                         const NormalizerTensors& of_values,
                         const std::array<py::object, 3>& values, Object advantages, Object returns,
                         Object returns_and_errors, Handle stream) {
  Arguments args;
  const cuda::Rewards r = hold_rewards(args, given);
  const Shape shape{r.members, r.steps, r.envs};
  const cuda::AdvantageEstimation estimation{
      hold_normalizer(args, of_rewards, r.members),
      hold_normalizer(args, of_values, r.members),
      args.read<float>(values[0], "values", shape),
      args.read<float>(values[1], "last_values", {r.members, r.envs}),
      args.read<float>(values[2], "final_values", shape),
      args.write<float>(advantages, "advantages", shape),
      args.write_optional<float>(returns, "returns", shape),
      returns.is_none()
          ? nullptr
          : args.write<float>(returns_and_errors, "returns_and_errors", extended(shape, 2))};
  cuda::estimate_advantages(r, estimation, {args.device(), stream});
}

void standardize_returns(Object returns, const std::array<py::object, 2>& of_values,
                         Handle stream) {
  const Tensor table(returns, "returns");
  const Index members = table.length(0, 2), rows = table.length(1, 2);
  Arguments args;
  float* data = args.write<float>(returns, "returns", {members, rows});
  const cuda::Normalizer normalizer = hold_normalizer(args, of_values, members);
  cuda::standardize_returns(members, rows, data, normalizer, {args.device(), stream});
}

// `numbers` holds this rank's sample count, the largest sample count of any rank, and the minibatch
// size of the rank that has it.
cuda::Minibatches checked_minibatches(const std::array<Index, 3>& numbers) {
  const auto [rows, most_rows, size] = numbers;
  constexpr Index kMostRows = Index(1) << 30;
  require(most_rows <= kMostRows, "an update takes at most ", kMostRows, " rows, not ", most_rows);
  require(rows >= 0 && rows <= most_rows && size >= 1 && size <= most_rows, rows, " of ", most_rows,
          " rows cannot be split into minibatches of ", size);
  return {rows, most_rows, size};
}

// The shapes of cuda::PpoUpdate's working memory, in its order.
std::array<Shape, 5> workspace_shapes(const BoundFusedMlp& network,
                                      const std::array<Index, 3>& minibatches, Index stat_count) {
  const cuda::FusedMlp& mlp = network.mlp;
  const cuda::Minibatches split = checked_minibatches(minibatches);
  const Index parts = cuda::Minibatches::gradient_parts(split.size);
  return {{{mlp.members, split.rows},
           {mlp.members, split.count(), split.advantage_parts(), 4},
           {mlp.members, parts, mlp.parameter_count},
           {mlp.members, parts, mlp.tower_count, cuda::PpoTables::kMostStats},
           {mlp.members, mlp.parameter_count + stat_count + 1}}};
}

// `given` has the observations, actions, old log-probabilities, advantages, returns and old values,
// then the centre and the scale of the actions' bounds, and the coefficients.
cuda::PpoTables hold_tables(Arguments& args, const cuda::FusedMlp& mlp,
                            const std::array<py::object, 9>& given, bool normalize_advantage) {
  const Shape rows{mlp.members, Tensor(given[0], "observations").length(1, 3)};
  const Index dims = mlp.head_sizes[kLogStdHead];
  cuda::PpoTables tables{};
  tables.rows = rows[1];
  tables.observations = args.read<float>(given[0], "observations", extended(rows, mlp.row_size));
  if (!given[3].is_none()) {
    require(mlp.head_sizes[kPolicyHead] > 0, "the network has no policy head");
    if (dims) {
      tables.actions = args.read<float>(given[1], "actions", extended(rows, dims));
    } else {
      tables.classes = args.read<Index>(given[1], "actions", rows);
    }
    tables.old_log_probs = args.read<float>(given[2], "old_log_probs", rows);
    tables.advantages = args.read<float>(given[3], "advantages", rows);
    tables.normalize_advantage = normalize_advantage;
  }
  if (!given[4].is_none()) {
    require(mlp.head_sizes[kValueHead] == 1, "the network has no value head of one output");
    tables.returns = args.read<float>(given[4], "returns", rows);
    tables.old_values = args.read_optional<float>(given[5], "old_values", rows);
  }
  if (!given[6].is_none()) {
    require(tables.actions, "the bounds penalty needs continuous actions");
    tables.bounds_centre = args.read<float>(given[6], "centre", {dims});
    tables.bounds_scale = args.read<float>(given[7], "scale", {dims});
  }
  tables.coefficients = reinterpret_cast<const cuda::PpoCoefficients*>(
      args.read<double>(given[8], "coefficients", {mlp.members, cuda::kPpoCoefficients}));
  return tables;
}

// `exchanges` are the functions of cuda::RankExchanges. Each may be None.
Index run_update(const BoundFusedMlp& network, const std::array<py::object, 9>& tables,
                 bool normalize_advantage, Object rows, const std::array<Index, 3>& minibatches,
                 Object keys, const AdamTensors& adam, const AdamNumbers& adam_numbers,
                 const std::array<py::object, 5>& workspace, Index epochs,
                 std::uint64_t first_shuffle, const std::array<py::object, 3>& exchanges,
                 Handle stream) {
  const cuda::FusedMlp& mlp = network.mlp;
  Arguments args;
  cuda::PpoUpdate update{};
  update.tables = hold_tables(args, mlp, tables, normalize_advantage);
  update.minibatches = checked_minibatches(minibatches);
  update.rows = args.read<Index>(rows, "rows", {update.minibatches.rows});
  update.keys = args.read<Index>(keys, "keys", {mlp.members});
  update.adam = hold_adam(args, adam, adam_numbers);
  require(update.adam.parameters == mlp.parameters && update.adam.members == mlp.members &&
              update.adam.size == mlp.parameter_count,
          "the optimiser must step the network's own parameters");
  const auto shapes = workspace_shapes(network, minibatches, update.tables.stat_count());
  update.order = args.write<Index>(workspace[0], "order", shapes[0]);
  update.advantage_sums = reinterpret_cast<math::WeightedSums*>(
      args.write<double>(workspace[1], "advantage_sums", shapes[1]));
  update.partial_gradients = args.write<float>(workspace[2], "partial_gradients", shapes[2]);
  update.partial_stats = args.write<float>(workspace[3], "partial_stats", shapes[3]);
  update.sums = args.write<float>(workspace[4], "sums", shapes[4]);

  cuda::RankExchanges ranks;
  if (!exchanges[0].is_none()) ranks.add_advantage_sums = [&] { exchanges[0](); };
  if (!exchanges[1].is_none()) ranks.add_gradient_sums = [&] { exchanges[1](); };
  // The update calls this after every minibatch, so Ctrl-C need not wait for a long update to end.
  ranks.has_stopped = [&] {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    return !exchanges[2].is_none() && exchanges[2]().cast<bool>();
  };
  return cuda::run_update(mlp, update, epochs, first_shuffle, ranks, {args.device(), stream});
}

}  // namespace

void bind_cuda_fused_update(py::module_& module) {
  module.def("discount_rewards", &discount_rewards);
  module.def("estimate_advantages", &estimate_advantages);
  module.def("standardize_returns", &standardize_returns);
  module.def("workspace_shapes", &workspace_shapes);
  module.def("run_update", &run_update);
}

}  // namespace fastrl
