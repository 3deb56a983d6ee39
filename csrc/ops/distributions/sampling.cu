// Actions and their log-probabilities, a thread for each row, from the same noise as on the CPU.
#include "core/launch.cuh"
#include "ops/distributions/distributions_math.h"
#include "ops/distributions/sampling_cuda.h"

namespace fastrl::cuda {
namespace {

FASTRL_KERNEL(kBlock) sample_rows(const Sampling s) {
  for (Index row = first_index(); row < s.rows; row += grid_size()) {
    const Index at = row * s.size;
    const math::Strided<const float> outputs{s.policy + at, 1};
    const math::Strided<float> scratch{s.scratch + row, s.rows};
    if (s.log_std) {
      float* action = s.actions + at;
      const math::Gaussian<float> policy{
          outputs, {s.log_std + at, 1}, {&scratch[s.size], s.rows}, s.size};
      draw_row(s.noise, s.step, row, s.size, action, 1);
      policy.invert();
      policy.sample({action, 1});
      s.log_probs[row] = policy.log_prob({action, 1}, scratch);
      // The environment steps on before the host has seen the fault.
      for (Index i = 0; i < s.size; ++i) action[i] = is_finite(action[i]) ? action[i] : 0.0f;
    } else {
      float uniform;
      draw_row(s.noise, s.step, row, 0, &uniform, 1);
      const math::Categorical<float> policy(outputs, scratch, s.size);
      const float action = policy.sample(uniform);
      s.classes[row] = Index(action);
      s.log_probs[row] = policy.log_prob(action);
    }
  }
}

}  // namespace

void sample(const Sampling& sampling, Stream stream) {
  launch("sample_rows", sample_rows, blocks_for(sampling.rows), kBlock, stream, sampling);
}

}  // namespace fastrl::cuda
