#include "ops/adam/adam.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "core/kernels.h"
#include "core/threads.h"

namespace fastrl {

bool adam_step(const AdamState& adam, const float* gradients, MinibatchResult minibatch,
               int threads) {
  constexpr Index kBlock = 1 << 14;
  const Kernels& simd = kernels();
  const Index blocks = ceil_div(adam.size, kBlock);
  const auto block_size = [&](Index block) { return least(kBlock, adam.size - block * kBlock); };

  std::vector<double> block_squares(blocks);
  parallel_for(blocks, threads, [&](Index block) {
    block_squares[block] = simd.sum_squares(gradients + block * kBlock, block_size(block));
  });
  minibatch.gradient_norm =
      std::sqrt(std::accumulate(block_squares.begin(), block_squares.end(), 0.0));

  math::AdamStep step;
  if (!math::decide_step(*adam.controls, adam.constants, minibatch, *adam.step_counts, step)) {
    return false;
  }
  parallel_for(blocks, threads, [&](Index block) {
    const Index at = block * kBlock;
    simd.adam(step, gradients + at, adam.parameters + at, adam.means + at, adam.squares + at,
              block_size(block));
  });
  return true;
}

}  // namespace fastrl
