#include "ops/adam/adam.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "core/kernels.h"
#include "core/threads.h"

namespace fastrl {

bool adam_step(const AdamState& adam, const float* gradients, MinibatchResult minibatch,
               int threads) {
  const Kernels& simd = kernels();
  const ParameterBlocks blocks(adam.size);

  std::vector<double> block_squares(blocks.count());
  parallel_for(blocks.count(), threads, [&](Index block) {
    block_squares[block] = simd.sum_squares(gradients + blocks.start(block), blocks.size(block));
  });
  minibatch.gradient_norm =
      std::sqrt(std::accumulate(block_squares.begin(), block_squares.end(), 0.0));

  math::AdamStep step;
  if (!math::decide_step(*adam.controls, adam.constants, minibatch, *adam.step_counts, step)) {
    return false;
  }
  parallel_for(blocks.count(), threads, [&](Index block) {
    const Index at = blocks.start(block);
    simd.adam(step, gradients + at, adam.parameters + at, adam.means + at, adam.squares + at,
              blocks.size(block));
  });
  return true;
}

}  // namespace fastrl
