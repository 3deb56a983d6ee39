#include "ops/adam/adam.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "core/kernels.h"
#include "core/threads.h"

namespace fastrl {

double Adam::step(double learning_rate, double max_norm, double weight_decay, int threads) const {
  constexpr Index kBlock = 1 << 14;
  const Kernels& simd = kernels();
  const Index blocks = ceil_div(size, kBlock);
  const auto block_size = [&](Index block) { return least(kBlock, size - block * kBlock); };

  std::vector<double> block_squares(blocks);
  parallel_for(blocks, threads, [&](Index block) {
    block_squares[block] = simd.sum_squares(gradients + block * kBlock, block_size(block));
  });
  const double norm = std::sqrt(std::accumulate(block_squares.begin(), block_squares.end(), 0.0));
  if (!std::isfinite(norm)) return norm;

  const math::AdamStep step =
      math::adam_step({beta1, beta2, epsilon, learning_rate, max_norm, weight_decay, corrects_bias},
                      norm, double(++*steps));
  parallel_for(blocks, threads, [&](Index block) {
    const Index at = block * kBlock;
    simd.adam(step, gradients + at, parameters + at, means + at, squares + at, block_size(block));
  });
  return norm;
}

}  // namespace fastrl
