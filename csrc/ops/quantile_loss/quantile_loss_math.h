// The quantile Huber loss of QR-DQN and TQC (Dabney et al. 2018). With a single quantile, it is
// half of DQN's Huber loss.
#pragma once

#include "math/elementary.h"

namespace fastrl {

// The network's output `i * actions + a` is quantile i of action a.
struct QuantileTargets {
  Index quantiles = 1, actions = 1, targets = 1;
  const float* returns = nullptr;  // [samples, targets]
  const Index* chosen = nullptr;   // Each sample's action. Null means action 0.
  const float* weights = nullptr;  // Each sample's importance weight. Null means 1.
  float* errors = nullptr;         // If set, it receives each sample's absolute TD error.
  double coefficient = 1;
  float huber_limit = 1;  // The loss is quadratic up to this error, and linear beyond it.
};

// Sums over samples. A sample's Q is the mean of its quantiles, and its TD error is the mean of its
// targets minus that.
struct QuantileSums {
  double loss = 0, squared_error = 0, q = 0;
};

}  // namespace fastrl

namespace fastrl::math {

template <class V>
struct QuantileError {
  V loss, d_error;
};

// |level - [error < 0]| * huber(error), where the error is a target minus the quantile.
template <class V>
FASTRL_INLINE QuantileError<V> quantile_huber(V error, V level, V limit) {
  const V bounded = at_most(at_least(error, -limit), limit);
  const V slope = (error < V{} ? constant<V>(1) - level : level) * bounded;
  return {slope * (error - constant<V>(0.5) * bounded), slope};
}

}  // namespace fastrl::math
