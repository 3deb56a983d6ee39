// The replay buffer on the CPU. These calls keep the GIL, which therefore guards the ring.
#include "bindings/replay.h"

#include "bindings/bindings.h"
#include "replay/host.h"

namespace fastrl {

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
}

}  // namespace fastrl
