// The replay buffer on the CPU. These calls keep the GIL, which therefore guards the ring.
#include "bindings/replay.h"

#include "bindings/bindings.h"
#include "replay/hindsight.h"
#include "replay/host.h"
#include "replay/priorities.h"

namespace fastrl {
namespace {

replay::Priorities hold_priorities(Arguments& args, const RingTensors& memory, Index capacity,
                                   py::handle nodes, py::handle phases, py::handle seen,
                                   py::handle largest) {
  const replay::Ring ring = hold_ring(args, memory, capacity, false);
  const Index leaves = ring.envs * capacity;
  return {ring,
          {args.write<double>(nodes, "nodes", {replay::SumTree::size(leaves)}), leaves},
          args.read<Index>(phases, "phases", {ring.envs}),
          args.write<Index>(seen, "seen", {ring.envs}),
          args.write<double>(largest, "largest", {})};
}

// Like the ring's, the contents of these tensors are trusted.
struct BoundPriorityTree {
  Arguments tensors;
  replay::Priorities priorities;

  BoundPriorityTree(const RingTensors& memory, Index capacity, py::object nodes, py::object phases,
                    py::object seen, py::object largest)
      : priorities(hold_priorities(tensors, memory, capacity, nodes, phases, seen, largest)) {}
};

struct BoundPriorityDraw : BoundPriorityTree {
  replay::PrioritizedBatch batch;

  BoundPriorityDraw(const BoundPriorityTree& tree, std::uint64_t key, py::object leaves,
                    py::object choices, py::object weights)
      : BoundPriorityTree(tree) {
    const Index size = Tensor(leaves, "leaves").length(0, 1);
    batch = {size, key, tensors.write<Index>(leaves, "leaves", {size}),
             tensors.write<Index>(choices, "choices", {size}),
             tensors.write<float>(weights, "weights", {size})};
  }

  void run(std::uint64_t step, double beta) const {
    require(priorities.tree.total() > 0, "no transition has a priority");
    replay::choose(priorities, batch, step, beta);
  }
};

struct BoundPriorityUpdate : BoundPriorityTree {
  replay::TdErrors td;

  BoundPriorityUpdate(const BoundPriorityTree& tree, py::object leaves, py::object errors,
                      double alpha, double epsilon)
      : BoundPriorityTree(tree) {
    const Index size = Tensor(leaves, "leaves").length(0, 1);
    const Index critics = Tensor(errors, "errors").length(0, 2);
    require(critics > 0, "there are no errors");
    td = {critics,
          size,
          tensors.read<Index>(leaves, "leaves", {size}),
          tensors.read<float>(errors, "errors", {critics, size}),
          alpha,
          epsilon};
  }

  void run() {
    checked_rows(td.leaves, 0, td.batch, priorities.ring.envs * priorities.ring.capacity);
    replay::update(priorities, td);
  }
};

struct BoundGoalDraw {
  Arguments tensors;
  replay::Ring ring;
  replay::Goals goals;

  BoundGoalDraw(const RingTensors& memory, Index capacity, int strategy, Index n_sampled_goal,
                std::uint64_t key, py::object rows, py::object samples, py::object goal_rows)
      : ring(hold_ring(tensors, memory, capacity, false)) {
    require(strategy >= 0 && strategy <= int(replay::GoalStrategy::kEpisode),
            "there is no goal strategy ", strategy);
    require(n_sampled_goal >= 1, "n_sampled_goal must be at least 1, not ", n_sampled_goal);
    const Index size = Tensor(rows, "rows").length(0, 1);
    goals = {replay::GoalStrategy(strategy),
             n_sampled_goal,
             key,
             size,
             tensors.read<Index>(rows, "rows", {size}),
             tensors.write<Index>(samples, "samples", {size}),
             tensors.write<Index>(goal_rows, "goal_rows", {size})};
  }

  Index run(std::uint64_t step) const {
    checked_rows(goals.rows, 0, goals.batch, ring.envs * ring.slots);
    return replay::choose_goals(ring, goals, step);
  }
};

}  // namespace

void bind_replay(py::module_& module) {
  define_adder(module).def("run", [](const BoundAdder& bound, Index first) {
    require(first >= 0, "there is no step ", first);
    return replay::add(bound.ring, bound.pool, bound.steps, first);
  });
  define_draw(module).def(
      "run", [](const BoundDraw& bound, std::uint64_t step, const BoundDraw::Coefficients& c) {
        require(bound.ring.starts[bound.ring.envs] > 0, "the replay memory is empty");
        replay::sample(bound.ring, bound.at(step, c), bound.copies);
      });

  using py::object;
  py::class_<BoundPriorityTree>(module, "PriorityTree")
      .def(py::init<const RingTensors&, Index, object, object, object, object>())
      .def_static("size", &replay::SumTree::size)
      .def("rebuild", [](BoundPriorityTree& bound) { bound.priorities.tree.rebuild(); })
      .def("add_new", [](BoundPriorityTree& bound) { replay::add_new(bound.priorities); });
  py::class_<BoundPriorityDraw>(module, "PriorityDraw")
      .def(py::init<const BoundPriorityTree&, std::uint64_t, object, object, object>())
      .def("run", &BoundPriorityDraw::run);
  py::class_<BoundPriorityUpdate>(module, "PriorityUpdate")
      .def(py::init<const BoundPriorityTree&, object, object, double, double>())
      .def("run", &BoundPriorityUpdate::run);
  py::class_<BoundGoalDraw>(module, "GoalDraw")
      .def(py::init<const RingTensors&, Index, int, Index, std::uint64_t, object, object, object>())
      .def("run", &BoundGoalDraw::run);
}

}  // namespace fastrl
