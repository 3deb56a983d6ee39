// Replay memory on the CPU. The GIL stays held, and so guards the ring.
#include "bindings/replay.h"

#include "bindings/bindings.h"
#include "replay/host.h"

namespace fastrl {
namespace {

struct BoundAdder {
  using Pairs = std::vector<std::pair<py::object, py::object>>;

  Arguments tensors;
  replay::Ring ring;
  replay::Pool pool;
  replay::Steps steps;

  // `finals` are the tensors of replay::Pool. `fields` pairs each of the ring's with its values,
  // and `outcome` has the next observations, the rewards, terminated, truncated and valid.
  BoundAdder(const RingTensors& memory, Index capacity, const std::array<py::object, 3>& finals,
             const Pairs& fields, const std::array<py::object, 5>& outcome)
      : ring(hold_ring(tensors, memory, capacity, true)) {
    require(!fields.empty(), "the ring needs observations");
    const Shape shape{Tensor(outcome[1], "rewards").length(0, 2), ring.envs};
    steps.count = shape[0];
    const auto hold_like = [&](const Tensor& table, py::handle values, const char* name) {
      const Tensor& held = tensors.hold(Tensor(values, name), false);
      held.expect(table.dtype(), {shape[0], shape[1], table.length(1, 2)});
      return held.bytes();
    };
    for (const auto& [field, values] : fields) {
      const Tensor table = tensors.hold(Tensor(field, "field"), true);
      steps.columns.push_back(
          {table.bytes(), hold_like(table, values, "values"), field_row_bytes(ring, table)});
    }
    const Tensor observations(fields[0].first, "observations");
    steps.next_observations = hold_like(observations, outcome[0], "next_observations");
    steps.rewards = tensors.read<float>(outcome[1], "rewards", shape);
    steps.terminated = tensors.read<Flag>(outcome[2], "terminated", shape);
    steps.truncated = tensors.read<Flag>(outcome[3], "truncated", shape);
    steps.valid = tensors.read<Flag>(outcome[4], "valid", shape);

    const Tensor table = tensors.hold(Tensor(finals[0], "finals"), true);
    const Index places = table.length(0, 2);
    table.expect(observations.dtype(), {places, observations.length(1, 2)});
    require(places < Index(1) << (31 - replay::kFlagBits), "replay memory cannot hold ", places,
            " ends of episodes");
    pool = {table.bytes(), tensors.write<replay::Code>(finals[1], "free_places", {places}),
            tensors.write<Index>(finals[2], "free_count", {})};
  }
};

}  // namespace

void bind_replay(py::module_& module) {
  py::class_<BoundAdder>(module, "ReplayAdder")
      .def(py::init<const RingTensors&, Index, const std::array<py::object, 3>&,
                    const BoundAdder::Pairs&, const std::array<py::object, 5>&>())
      .def("run", [](const BoundAdder& bound, Index first) {
        require(first >= 0, "there is no step ", first);
        return replay::add(bound.ring, bound.pool, bound.steps, first);
      });
  define_draw(module).def(
      "run", [](const BoundDraw& bound, std::uint64_t step, const BoundDraw::Coefficients& c) {
        require(bound.ring.starts[bound.ring.envs] > 0, "the replay memory is empty");
        replay::sample(bound.ring, bound.at(step, c), bound.copies);
      });
}

}  // namespace fastrl
