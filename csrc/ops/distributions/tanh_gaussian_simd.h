// Samples tanh-Gaussian actions. Fused: scaling the noise, tanh, its derivative and the
// log-density.
#pragma once

#include "core/kernels.h"
#include "core/simd.h"
#include "ops/distributions/distributions_math.h"

namespace fastrl::FASTRL_ISA {

inline void tanh_gaussian(const TanhGaussianArgs& given) {
  constexpr float kLogOfFour = 1.38629436f;
  constexpr float kHalfLogTwoPi = float(math::Gaussian<float>::kHalfLogTwoPi);
  const TanhGaussianArgs s = given;
  for (Index at = 0; at < s.size; at += kLanes) {
    const Floats noise = load(s.noise + at);
    Floats x = load(s.mean + at), log_std{}, added{};
    if (s.log_std) {
      log_std = math::clamp(load(s.log_std + at), kLowestLogStd, kHighestLogStd);
      const Floats scaled_noise = math::exp(log_std) * noise;
      store(s.noise + at, scaled_noise);
      x += scaled_noise;
    } else {
      added = math::clamp(s.noise_std * noise, -s.noise_clip, s.noise_clip);
    }
    store(s.actions + at, math::clamp(math::tanh(x) + added, -1, 1));
    // 1 - tanh(x)^2 = 4 e / (1 + e)^2 for e = exp(-2 |x|), which stays exact where tanh is 1.
    const Floats exponent = -2.0f * math::at_least(x, -x), small = math::exp(exponent);
    const Floats square = (1.0f + small) * (1.0f + small);
    store(s.tanh_derivatives + at, 4.0f * small / square);
    const Floats log_derivative = kLogOfFour + exponent - math::log(square);
    store(s.log_densities + at, -0.5f * noise * noise - log_std - kHalfLogTwoPi - log_derivative);
  }
}

}  // namespace fastrl::FASTRL_ISA
