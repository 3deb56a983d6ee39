// The terms of PPO's loss (Schulman et al. 2017) for one row, each with its derivative.
#pragma once

#include "math/elementary.h"
#include "ops/distributions/action_parts.h"
#include "ops/moments/standardize_math.h"
#include "ops/value_loss/value_loss_math.h"

namespace fastrl {

// The rollout data that PPO's loss reads, row-major. A null pointer leaves its term out.
template <class T>
struct PpoBatch {
  ActionParts parts;
  Index value_size = 1;            // The value loss is the mean over these.
  const Index* classes = nullptr;  // For one categorical alone, in place of `actions`.
  const T* actions = nullptr;
  const Flag* action_masks = nullptr;
  const T *old_log_probs = nullptr, *advantages = nullptr;
  const T *returns = nullptr, *old_values = nullptr;
  const T* weights = nullptr;
  double clip_range = 0, clip_range_vf = 0, vf_coef = 0, ent_coef = 0;
  bool normalize_advantage = false;
};

// Row-major network outputs, and room for their gradients.
template <class T>
struct PpoOutputs {
  const T *policy = nullptr, *log_std = nullptr, *values = nullptr;
  T *d_policy = nullptr, *d_log_std = nullptr, *d_values = nullptr;
  bool shared_log_std = false;  // All samples share one row of log_std.
};

// What PPO's loss must know of the whole minibatch before it sees a row.
struct PpoScale {
  double inverse_weight = 0;
  math::Standardization advantages;
};

}  // namespace fastrl

namespace fastrl::math {

template <class V>
struct Surrogate {
  V loss, d_log_prob, approx_kl, clipped;
};

// Subtracts the mean in two parts, because its rounding error would otherwise swamp a small std.
template <class T>
struct Standardizer {
  T mean, mean_rest, scale;

  FASTRL_INLINE explicit Standardizer(Standardization s)
      : mean(T(s.mean)), mean_rest(T(s.mean - mean)), scale(T(s.scale)) {}
  template <class V>
  FASTRL_INLINE V operator()(V advantage) const {
    return (advantage - mean - mean_rest) * scale;
  }
};

// -min(r A, clip(r, 1 - e, 1 + e) A) for r = exp(log_ratio). The KL estimate is r - 1 - log r.
template <class V>
FASTRL_INLINE Surrogate<V> clipped_surrogate(V log_ratio, V advantage, V clip_range) {
  const V one = constant<V>(1), excess = expm1(log_ratio);
  const V bounded_excess = at_most(at_least(excess, -clip_range), clip_range);
  const V plain = (one + excess) * advantage, bounded = (one + bounded_excess) * advantage;
  return {-at_most(plain, bounded), bounded < plain ? V{} : -plain, excess - log_ratio,
          bounded_excess != excess ? one : V{}};
}

// The decoupled objective of Hilton et al. (2021). It clips the ratio to a proximal policy, and
// weights the result by the proximal policy's probability over the behaviour policy's. As in the
// paper, the importance ratio is capped at 100. The KL estimate is still from the behaviour policy.
template <class V>
FASTRL_INLINE Surrogate<V> decoupled_surrogate(V log_ratio, V proximal_log_ratio, V advantage,
                                               V clip_range) {
  constexpr double kLogOfHundred = 4.605170185988092;
  // The proximal policy cancels out of the gradient, so this limit only keeps the factors finite.
  const V limit = constant<V>(8), near = at_most(at_least(proximal_log_ratio, -limit), limit);
  const V weight = exp(at_most(log_ratio, constant<V>(kLogOfHundred)) - near);
  Surrogate<V> term = clipped_surrogate(near, weight * advantage, clip_range);
  term.approx_kl = expm1(log_ratio) - log_ratio;
  return term;
}

// How far a mean lies beyond 1.1, in units that put the actions' bounds at -1 and 1. The bounds
// penalty is its square.
template <class V>
FASTRL_INLINE V excess_over_bounds(V mean) {
  constexpr float kSoftBound = 1.1f;
  return mean - clamp(mean, -kSoftBound, kSoftBound);
}

}  // namespace fastrl::math
