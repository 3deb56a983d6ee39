// Samples one environment's action in one thread, from the same noise as on the CPU.
#pragma once

#include "core/launch.cuh"
#include "core/rng.h"
#include "ops/distributions/distributions_math.h"

namespace fastrl::cuda {

struct NoiseSource {
  Noise noise;
  std::uint64_t step;
  Index env;
};

// Both functions return the action's log-probability, and use a float of `scratch` for each output.
// If the policy's outputs are not finite, neither is the log-probability. The action still lies in
// the action space, because the environment steps before the host can see the fault.

__device__ __forceinline__ float sample_categorical(math::Strided<const float> logits, Index size,
                                                    NoiseSource source,
                                                    math::Strided<float> scratch, Index& action) {
  float uniform;
  draw_row(source.noise, source.step, source.env, 0, &uniform, 1);
  const math::Categorical<float> policy(logits, scratch, size);
  const float drawn = policy.sample(uniform);
  action = Index(drawn);
  return policy.log_prob(drawn);
}

__device__ __forceinline__ float sample_gaussian(const math::Gaussian<float>& policy,
                                                 NoiseSource source, math::Strided<float> scratch,
                                                 float* action) {
  draw_row(source.noise, source.step, source.env, policy.size, action, 1);
  policy.invert();
  policy.sample({action, 1});
  const float log_prob = policy.log_prob({action, 1}, scratch);
  for (Index i = 0; i < policy.size; ++i) action[i] = is_finite(action[i]) ? action[i] : 0.0f;
  return log_prob;
}

}  // namespace fastrl::cuda
