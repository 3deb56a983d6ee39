// Adam (Kingma and Ba 2015) with decoupled weight decay (Loshchilov and Hutter 2019).
// With beta1 = 0 and no bias correction, it is RMSprop.
#pragma once

#include "math/elementary.h"

namespace fastrl::math {

// What is the same for every parameter in one step.
struct AdamStep {
  float gradient_scale;  // From clipping.
  float mean_rate;       // 1 - beta1
  float square_rate;     // 1 - beta2
  float step_size;       // Both bias corrections are folded into this and epsilon.
  float epsilon;
  float decay;  // learning rate * weight decay
};

struct AdamSettings {
  double beta1, beta2, epsilon, learning_rate, max_norm, weight_decay;
  bool corrects_bias;
};

// The coefficients of step number `count`, which starts at 1, for a gradient of that norm.
FASTRL_INLINE AdamStep adam_step(const AdamSettings& s, double norm, double count) {
  constexpr double kNormEpsilon = 1e-6;
  const double correction = s.corrects_bias ? 1 - std::pow(s.beta1, count) : 1;
  const double root_correction = s.corrects_bias ? std::sqrt(1 - std::pow(s.beta2, count)) : 1;
  return {float(at_most(s.max_norm / (norm + kNormEpsilon), 1.0)),
          float(1 - s.beta1),
          float(1 - s.beta2),
          float(s.learning_rate * root_correction / correction),
          float(s.epsilon * root_correction),
          float(s.learning_rate * s.weight_decay)};
}

template <class V>
FASTRL_INLINE void adam_update(const AdamStep& step, V gradient, V& parameter, V& mean, V& square) {
  gradient *= step.gradient_scale;
  mean += step.mean_rate * (gradient - mean);
  square += step.square_rate * (gradient * gradient - square);
  // A dead unit's moments would decay into denormals, which many processors handle very slowly.
  const V tiny = constant<V>(1e-30);
  mean = ((mean < tiny) & (mean > -tiny)) ? V{} : mean;
  square = square < tiny ? V{} : square;
  parameter -= step.decay * parameter + step.step_size * mean / (sqrt(square) + step.epsilon);
}

}  // namespace fastrl::math
