// Checks the tensors of the replay buffer and of a sampled batch. The CPU and CUDA bindings share
// this code. The contents of the ring's own tensors are trusted, because only `add` writes them.
#pragma once

#include <array>
#include <tuple>

#include "bindings/tensor.h"
#include "replay/ring.h"

namespace fastrl {

template <>
inline constexpr DType kDType<replay::Code>{0, 32};

// counts, starts, codes and rewards.
using RingTensors = std::array<py::object, 4>;

inline replay::Ring hold_ring(Arguments& args, const RingTensors& tensors, Index capacity,
                              bool written) {
  const Index envs = Tensor(tensors[0], "counts").length(0, 1);
  const Index rows = Tensor(tensors[2], "codes").length(0, 1);
  require(envs > 0 && rows % envs == 0 && capacity > 0 && capacity < rows / envs, "a ring of ",
          rows, " slots cannot hold ", capacity, " transitions for each of ", envs,
          " environments");
  const auto hold = [&](int i, const char* name) {
    return args.hold(Tensor(tensors[i], name), written);
  };
  return {envs,
          rows / envs,
          capacity,
          hold(0, "counts").data<Index>({envs}),
          hold(1, "starts").data<Index>({envs + 1}),
          hold(2, "codes").data<replay::Code>({rows}),
          hold(3, "the ring's rewards").data<float>({rows})};
}

// The bytes of a row of a field, which is [slots, width].
inline Index field_row_bytes(const replay::Ring& ring, const Tensor& table) {
  table.expect(table.dtype(), {ring.envs * ring.slots, table.length(1, 2)});
  return table.nbytes() / (ring.envs * ring.slots);
}

struct BoundAdder {
  using Pairs = std::vector<std::pair<py::object, py::object>>;

  Arguments tensors;
  replay::Ring ring;
  replay::Pool pool;
  replay::Steps steps;

  // `finals` are the tensors of replay::Pool. `fields` pairs each field of the ring with the values
  // to add to it. `outcome` holds the next observations, the rewards, terminated, truncated and
  // valid.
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

inline py::class_<BoundAdder> define_adder(py::module_& module) {
  return py::class_<BoundAdder>(module, "ReplayAdder", py::module_local())
      .def(py::init<const RingTensors&, Index, const std::array<py::object, 3>&,
                    const BoundAdder::Pairs&, const std::array<py::object, 5>&>());
}

struct BoundDraw {
  // Each copy is a field of the ring, the pool of final observations (only to gather next
  // observations), the target tensor, and the first column of the target to write.
  using Copies = std::vector<std::tuple<py::object, py::object, py::object, Index>>;
  // gamma, and the rewards' shift, scale and clip.
  using Coefficients = std::array<float, 4>;

  Arguments tensors;
  replay::Ring ring;
  replay::Draw draw;
  std::vector<replay::Copy> copies;
  // Checked separately, because two copies may write to the same tensor.
  std::vector<Arguments> targets;

  // `out` holds the output tensors of replay::Draw, in the order of its fields.
  BoundDraw(const RingTensors& memory, Index capacity, Index n_steps, std::uint64_t key,
            const std::array<py::object, 8>& out, const Copies& wanted,
            const py::object& choices = py::none())
      : ring(hold_ring(tensors, memory, capacity, false)) {
    require(n_steps >= 1, "n_steps must be at least 1, not ", n_steps);
    const Tensor rows(out[0], "rows");
    const Shape shape{rows.length(0, 2), rows.length(1, 2)};
    draw = {shape[0],
            shape[1],
            n_steps,
            key,
            0,
            0,
            0,
            0,
            0,
            tensors.write<Index>(out[0], "rows", shape),
            tensors.write<Index>(out[1], "next_rows", shape),
            tensors.write<float>(out[2], "rewards", shape),
            tensors.write<float>(out[3], "discounts", shape),
            tensors.write<Flag>(out[4], "terminated", shape),
            tensors.write<Flag>(out[5], "truncated", shape),
            tensors.write<Flag>(out[6], "continues", shape),
            tensors.write<Flag>(out[7], "valid", shape),
            tensors.read_optional<Index>(choices, "choices", {shape[1]})};
    for (const auto& [field, finals, into, column] : wanted) {
      Arguments& args = targets.emplace_back(tensors);
      const Tensor table = args.hold(Tensor(field, "field"), false);
      const Index bytes = field_row_bytes(ring, table), width = table.length(1, 2);
      const char* pool = nullptr;
      if (!finals.is_none()) {
        const Tensor& held = args.hold(Tensor(finals, "finals"), false);
        held.expect(table.dtype(), {held.length(0, 2), width});
        pool = held.bytes();
      }
      const Tensor& target = args.hold(Tensor(into, "target"), true);
      const Index room = target.length(1, 2), item = table.dtype().bits / 8;
      target.expect(table.dtype(), {rows.numel(), room});
      require(column >= 0 && column <= room - width, "the target has no ", width, " columns from ",
              column);
      copies.push_back({table.bytes(), pool, target.bytes() + column * item, bytes, room * item});
    }
  }

  replay::Draw at(std::uint64_t step, const Coefficients& c) const {
    replay::Draw now = draw;
    now.step = step;
    std::tie(now.gamma, now.reward_shift, now.reward_scale, now.reward_clip) =
        std::tie(c[0], c[1], c[2], c[3]);
    return now;
  }
};

inline py::class_<BoundDraw> define_draw(py::module_& module) {
  return py::class_<BoundDraw>(module, "ReplayDraw", py::module_local())
      .def(py::init<const RingTensors&, Index, Index, std::uint64_t,
                    const std::array<py::object, 8>&, const BoundDraw::Copies&>())
      .def(py::init<const RingTensors&, Index, Index, std::uint64_t,
                    const std::array<py::object, 8>&, const BoundDraw::Copies&,
                    const py::object&>());
}

}  // namespace fastrl
