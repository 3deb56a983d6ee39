// Actions from the outputs of any network, with a thread for each environment.
#include "ops/distributions/sampling.cuh"
#include "ops/distributions/sampling_cuda.h"

namespace fastrl::cuda {
namespace {

FASTRL_KERNEL(kBlock)
sample_rows(const Sampling s) {
  for (Index row = first_index(); row < s.rows; row += grid_size()) {
    const Index at = row * s.size;
    const math::Strided<const float> outputs{s.policy + at, 1};
    const math::Strided<float> scratch{s.scratch + row, s.rows};
    const NoiseSource noise{s.noise, s.step, row};
    if (s.log_std) {
      const math::Gaussian<float> policy{
          outputs, {s.log_std + at, 1}, {&scratch[s.size], s.rows}, s.size};
      s.log_probs[row] = sample_gaussian(policy, noise, scratch, s.actions + at);
    } else {
      s.log_probs[row] = sample_categorical(outputs, s.size, noise, scratch, s.classes[row]);
    }
  }
}

FASTRL_KERNEL(kBlock)
explore_rows(const Exploration exploration, const Sampling s) {
  for (Index row = first_index(); row < s.rows; row += grid_size()) {
    const bool is_sound = math::explore_row(exploration, s.policy, s.log_std, s.size, row, s.noise,
                                            s.step, s.actions);
    s.log_probs[row] = is_sound ? 0.0f : NAN;
    // The environment steps before the host can see the NaN, so it must still get a finite action.
    for (Index i = 0; !is_sound && i < s.size; ++i) exploration.scaled[row * s.size + i] = 0;
  }
}

FASTRL_KERNEL(kBlock)
epsilon_greedy_rows(const EpsilonGreedy rule, const Sampling s) {
  for (Index row = first_index(); row < s.rows; row += grid_size()) {
    const bool is_sound =
        math::epsilon_greedy_row(rule, s.policy, s.size, row, s.noise, s.step, s.classes);
    s.log_probs[row] = is_sound ? 0.0f : NAN;
  }
}

}  // namespace

void sample(const Sampling& sampling, Stream stream) {
  launch("sample_rows", sample_rows, blocks_for(sampling.rows), kBlock, stream, sampling);
}

void explore(const Exploration& exploration, const Sampling& sampling, Stream stream) {
  launch("explore_rows", explore_rows, blocks_for(sampling.rows), kBlock, stream, exploration,
         sampling);
}

void explore(EpsilonGreedy rule, const Sampling& sampling, Stream stream) {
  launch("epsilon_greedy_rows", epsilon_greedy_rows, blocks_for(sampling.rows), kBlock, stream,
         rule, sampling);
}

}  // namespace fastrl::cuda
