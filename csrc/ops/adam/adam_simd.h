// Fused: gradient clipping, both moments, weight decay and the step.
#pragma once

#include "core/simd.h"
#include "ops/adam/adam_math.h"

namespace fastrl::FASTRL_ISA {

inline void adam(const math::AdamStep& shared_step, const float* gradients, float* parameters,
                 float* means, float* squares, Index size) {
  const math::AdamStep step = shared_step;
  const auto update = [&](Index at, auto zero) __attribute__((always_inline)) {
    using V = decltype(zero);
    V parameter = load_as<V>(parameters + at);
    V mean = load_as<V>(means + at), square = load_as<V>(squares + at);
    math::adam_update(step, load_as<V>(gradients + at), parameter, mean, square);
    store(parameters + at, parameter);
    store(means + at, mean);
    store(squares + at, square);
  };
  Index at = 0;
  for (; at + kLanes <= size; at += kLanes) update(at, Floats{});
  for (; at < size; ++at) update(at, 0.0f);
}

inline void lerp(float* __restrict target, const float* __restrict source, float weight,
                 Index size) {
  for (Index i = 0; i < size; ++i) target[i] += weight * (source[i] - target[i]);
}

}  // namespace fastrl::FASTRL_ISA
