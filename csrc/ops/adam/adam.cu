// Gradient clipping and Adam. Fused with them: the KL stop, the adaptive rate and the statistics.
#include "core/launch.cuh"
#include "ops/adam/adam_cuda.h"

namespace fastrl::cuda {
namespace {

constexpr int kMemberBlock = 1024;

struct Decision {
  math::AdamStep step;
  bool takes_step;
};

struct Scratch {
  double squares[kMostParts];
  Decision decision;
};
static_assert(sizeof(Scratch) <= kScratchSize * sizeof(double));

// `stats` are sums over that many `samples`.
__device__ Decision decide(const AdamState& adam, Index member, double squared_norm,
                           const float* stats, int stat_count, float samples, bool ends_epoch) {
  MinibatchResult minibatch{std::sqrt(squared_norm), {}, ends_epoch};
#pragma unroll
  for (int i = 0; i < StepControl::kMostStats; ++i) {
    if (i < stat_count) minibatch.stats[i] = stats[i] / samples;
  }
  Decision decision{};
  decision.takes_step = math::decide_step(adam.controls[member], adam.constants, minibatch,
                                          adam.step_counts[member], decision.step);
  return decision;
}

__device__ __forceinline__ void update_parameter(const AdamState& adam, const math::AdamStep& step,
                                                 Index at, float gradient) {
  float parameter = adam.parameters[at], mean = adam.means[at], square = adam.squares[at];
  math::adam_update(step, gradient, parameter, mean, square);
  adam.parameters[at] = parameter;
  adam.means[at] = mean;
  adam.squares[at] = square;
}

FASTRL_KERNEL(kBlock)
add_squares(const float* const gradients, const Index size, Scratch* const scratch) {
  double own = 0;
  for (Index i = first_index(); i < size; i += grid_size()) {
    own += double(gradients[i]) * gradients[i];
  }
  own = merged_over_block(own, Add{});
  if (threadIdx.x == 0) scratch->squares[blockIdx.x] = own;
}

FASTRL_KERNEL(kBlock)
decide_step(const AdamState adam, const Index parts, const float* const stats, const int stat_count,
            const bool ends_epoch, Scratch* const scratch) {
  const double own = threadIdx.x < parts ? scratch->squares[threadIdx.x] : 0;
  const double squared_norm = merged_over_block(own, Add{});
  if (threadIdx.x != 0) return;
  scratch->decision = decide(adam, 0, squared_norm, stats, stat_count, 1, ends_epoch);
}

FASTRL_KERNEL(kBlock)
take_step(const AdamState adam, const float* const gradients, const Scratch* const scratch) {
  const Decision decision = scratch->decision;
  if (!decision.takes_step) return;
  for (Index i = first_index(); i < adam.size; i += grid_size()) {
    update_parameter(adam, decision.step, i, gradients[i]);
  }
}

// One block steps one member, so barriers replace the launches between the three kernels above.
FASTRL_KERNEL(kMemberBlock)
step_members(const AdamState adam, const float* const all_sums, const int stat_count,
             const bool ends_epoch) {
  __shared__ Decision decision;
  const Index member = blockIdx.x;
  const float* sums = all_sums + member * (adam.size + stat_count + 1);
  const float samples = sums[adam.size + stat_count];

  double own = 0;
  for (Index i = threadIdx.x; i < adam.size; i += kMemberBlock) {
    const double gradient = sums[i] / samples;
    own += gradient * gradient;
  }
  const double squared_norm = merged_over_block<kMemberBlock>(own, Add{});
  if (threadIdx.x == 0) {
    decision =
        decide(adam, member, squared_norm, sums + adam.size, stat_count, samples, ends_epoch);
  }
  __syncthreads();
  if (!decision.takes_step) return;
  for (Index i = threadIdx.x; i < adam.size; i += kMemberBlock) {
    update_parameter(adam, decision.step, member * adam.size + i, sums[i] / samples);
  }
}

}  // namespace

void adam_step(const AdamState& adam, const float* gradients, const float* stats, int stat_count,
               bool ends_epoch, double* memory, Stream stream) {
  const Index parts = least(blocks_for(adam.size), kMostParts);
  Scratch* scratch = reinterpret_cast<Scratch*>(memory);
  launch("add_squares", add_squares, parts, kBlock, stream, gradients, adam.size, scratch);
  launch("decide_step", decide_step, 1, kBlock, stream, adam, parts, stats, stat_count, ends_epoch,
         scratch);
  launch("take_step", take_step, blocks_for(adam.size), kBlock, stream, adam, gradients, scratch);
}

void adam_step_from_sums(const AdamState& adam, const float* sums, int stat_count, bool ends_epoch,
                         Stream stream) {
  launch("step_members", step_members, adam.members, kMemberBlock, stream, adam, sums, stat_count,
         ends_epoch);
}

}  // namespace fastrl::cuda
