// Action distributions of one row, or of one row per lane.
#pragma once

#include "math/elementary.h"

namespace fastrl {

// SAC holds its log-std within these bounds.
constexpr float kLowestLogStd = -20, kHighestLogStd = 2;

}  // namespace fastrl

namespace fastrl::math {

// The entries of a row, `stride` apart.
template <class V>
struct Strided {
  V* data;
  Index stride;
  FASTRL_INLINE V& operator[](Index i) const { return data[i * stride]; }
};

// Softmax over `size` logits. A logit of minus infinity is an action that cannot be taken.
// Actions are class numbers held as V.
template <class V, class Logits = Strided<const V>>
class Categorical {
 public:
  Categorical() = default;
  FASTRL_INLINE Categorical(Logits logits, Strided<V> scratch, Index size)
      : logits_(logits), weights_(scratch), size_(size), peak_(logits[0]), total_{} {
    for (Index i = 1; i < size; ++i) peak_ = at_least(logits[i], peak_);
    V weighted_logits{};
    for (Index i = 0; i < size; ++i) {
      const V logit = shifted(i), weight = exp(logit);
      weights_[i] = weight;
      total_ += weight;
      weighted_logits += weight * logit;
    }
    inverse_total_ = Lane<V>(1) / total_;
    log_total_ = log(total_);
    mean_logit_ = weighted_logits * inverse_total_;
  }

  FASTRL_INLINE V entropy() const { return log_total_ - mean_logit_; }

  FASTRL_INLINE V log_prob(V action) const {
    V chosen{}, candidate{};
    for (Index i = 0; i < size_; ++i, candidate += Lane<V>(1)) {
      chosen = action == candidate ? logits_[i] : chosen;
    }
    return chosen - peak_ - log_total_;
  }

  FASTRL_INLINE V probability(Index i) const { return weights_[i] * inverse_total_; }

  // KL(other || this). Its gradient in our logits is our probabilities less the other's.
  FASTRL_INLINE V divergence_from(const Categorical& other) const {
    V total{};
    for (Index i = 0; i < size_; ++i) {
      total += other.probability(i) * (other.shifted(i) - shifted(i));
    }
    return total + (log_total_ - other.log_total_);
  }

  // Inverts the cumulative distribution; never picks an action of probability zero.
  FASTRL_INLINE V sample(V uniform) const {
    const V threshold = uniform * total_;
    V action{}, candidate{}, below{};
    for (Index i = 0; i < size_; ++i, candidate += Lane<V>(1)) {
      action = ((below <= threshold) & (weights_[i] > V{})) ? candidate : action;
      below += weights_[i];
    }
    return action;
  }

  // Overwrites the scratch with the gradient of d_log_prob * log_prob + d_entropy * entropy.
  FASTRL_INLINE void backward(V action, V d_log_prob, V d_entropy) const {
    V candidate{};
    for (Index i = 0; i < size_; ++i, candidate += Lane<V>(1)) {
      const V probability = weights_[i] * inverse_total_;
      weights_[i] = (action == candidate ? d_log_prob : V{}) -
                    probability * (d_log_prob + d_entropy * (shifted(i) - mean_logit_));
    }
  }

 private:
  // Kept finite, so that a probability of zero times its logit is zero.
  FASTRL_INLINE V shifted(Index i) const { return at_least(logits_[i] - peak_, constant<V>(-1e4)); }

  Logits logits_;
  Strided<V> weights_;
  Index size_;
  V peak_, total_, inverse_total_, log_total_, mean_logit_;
};

// Independent normals over `size` dimensions. `inverse_std` is filled by `invert`, once for all
// the rows that share a log_std.
template <class V>
struct Gaussian {
  Strided<const V> mean, log_std;
  Strided<V> inverse_std;
  Index size;

  static constexpr double kHalfLogTwoPi = 0.91893853320467274;

  FASTRL_INLINE void invert() const {
    for (Index i = 0; i < size; ++i) inverse_std[i] = exp(-log_std[i]);
  }

  FASTRL_INLINE V entropy() const {
    V total = constant<V>(size * (0.5 + kHalfLogTwoPi));
    for (Index i = 0; i < size; ++i) total += log_std[i];
    return total;
  }

  // Also writes to `slope` the log-probability's gradient with respect to the mean.
  FASTRL_INLINE V log_prob(Strided<const V> action, Strided<V> slope) const {
    V total = constant<V>(-size * kHalfLogTwoPi);
    for (Index i = 0; i < size; ++i) {
      const V z = (action[i] - mean[i]) * inverse_std[i];
      total -= Lane<V>(0.5) * z * z + log_std[i];
      slope[i] = z * inverse_std[i];
    }
    return total;
  }

  // Turns standard normal noise into an action, in place.
  FASTRL_INLINE void sample(Strided<V> noise) const {
    for (Index i = 0; i < size; ++i) noise[i] = mean[i] + noise[i] / inverse_std[i];
  }

  // Gradients of d_log_prob * log_prob + d_entropy * entropy. On entry, `d_mean` must hold what
  // `log_prob` wrote to `slope`.
  FASTRL_INLINE void backward(Strided<const V> action, V d_log_prob, V d_entropy, Strided<V> d_mean,
                              Strided<V> d_log_std) const {
    for (Index i = 0; i < size; ++i) {
      const V z_squared = (action[i] - mean[i]) * d_mean[i];
      d_log_std[i] = d_log_prob * (z_squared - Lane<V>(1)) + d_entropy;
      d_mean[i] *= d_log_prob;
    }
  }
};

template <class V>
struct NormalDivergence {
  V value, d_mean, d_log_std;
};

// KL(other || this) of two normals in one dimension, with its gradient in this one.
template <class V>
FASTRL_INLINE NormalDivergence<V> normal_divergence(V mean, V log_std, V other_mean,
                                                    V other_log_std) {
  const V inverse_std = exp(-log_std), z = (mean - other_mean) * inverse_std;
  const V narrowing = other_log_std - log_std, spread = expm1(narrowing + narrowing) + z * z;
  return {Lane<V>(0.5) * spread - narrowing, z * inverse_std, -spread};
}

}  // namespace fastrl::math
