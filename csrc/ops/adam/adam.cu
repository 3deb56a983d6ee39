// Clipping and Adam in three launches: the norm's parts, the decision, and the step.
#include "core/launch.cuh"
#include "ops/adam/adam_cuda.h"

namespace fastrl::cuda {
namespace {

struct Scratch {
  double squares[kMostParts];
  math::AdamStep step;
};
static_assert(sizeof(Scratch) <= kScratchSize * sizeof(double));

struct Add {
  __device__ double operator()(double a, double b) const { return a + b; }
};

FASTRL_KERNEL(kBlock) add_squares(const Adam a, Scratch* const scratch) {
  double own = 0;
  for (Index i = first_index(); i < a.size; i += grid_size()) {
    own += double(a.gradients[i]) * a.gradients[i];
  }
  own = merged_over_block(own, Add{});
  if (threadIdx.x == 0) scratch->squares[blockIdx.x] = own;
}

FASTRL_KERNEL(kBlock) decide_step(const Adam a, const Index parts, Scratch* const scratch) {
  const double own = threadIdx.x < parts ? scratch->squares[threadIdx.x] : 0;
  const double norm = std::sqrt(merged_over_block(own, Add{}));
  if (threadIdx.x != 0) return;
  *a.norm = *a.halted ? -1 : norm;
  if (!is_finite(norm)) *a.halted = true;
  if (*a.halted) return;
  math::AdamSettings settings = a.settings;
  if (a.learning_rate) settings.learning_rate = *a.learning_rate;
  scratch->step = math::adam_step(settings, norm, double(++*a.steps));
}

FASTRL_KERNEL(kBlock) take_step(const Adam a, const Scratch* const scratch) {
  if (*a.halted) return;
  const math::AdamStep step = scratch->step;
  for (Index i = first_index(); i < a.size; i += grid_size()) {
    float parameter = a.parameters[i], mean = a.means[i], square = a.squares[i];
    math::adam_update(step, a.gradients[i], parameter, mean, square);
    a.parameters[i] = parameter;
    a.means[i] = mean;
    a.squares[i] = square;
  }
}

}  // namespace

void adam(const Adam& a, Stream stream) {
  const Index parts = least(blocks_for(a.size), kMostParts);
  Scratch* scratch = reinterpret_cast<Scratch*>(a.scratch);
  launch("add_squares", add_squares, parts, kBlock, stream, a, scratch);
  launch("decide_step", decide_step, 1, kBlock, stream, a, parts, scratch);
  launch("take_step", take_step, blocks_for(a.size), kBlock, stream, a, scratch);
}

}  // namespace fastrl::cuda
