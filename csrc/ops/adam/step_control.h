// The decisions around an optimiser's steps: KL early stopping, the adaptive learning rate, and the
// sums of the statistics. Their state is a tensor, so that a GPU decides without waiting for the
// host.
#pragma once

#include <cfloat>

#include "ops/adam/adam_math.h"

namespace fastrl {

struct AdamConstants {
  double beta1, beta2, epsilon;
  bool corrects_bias;
};

// fastrl/ops/_adam.py mirrors this layout.
struct StepControl {
  static constexpr int kMostStats = 8;
  static constexpr int kApproxKl = 4;  // The index of approx_kl among the statistics of PPO's loss.

  double learning_rate, max_norm, weight_decay;
  double kl_limit;    // A minibatch with a larger KL ends the update, and takes no step.
  double desired_kl;  // The learning rate adapts to keep the KL near this, unless it is negative.
  double adapts_per_epoch;

  double stopped;  // Set by the KL limit, and by a gradient that is not finite.
  double minibatches, steps, norm_sum;
  double epoch_kl_sum, epoch_minibatches;
  double stat_sums[kMostStats];
};
constexpr Index kStepControlSize = sizeof(StepControl) / sizeof(double);

// What the optimiser knows of one minibatch. The statistics are means over its samples.
struct MinibatchResult {
  double gradient_norm;
  double stats[StepControl::kMostStats];  // Zero past those that the loss has.
  bool ends_epoch;
};

namespace math {

FASTRL_INLINE void adapt_learning_rate(StepControl& control, double kl) {
  constexpr double kFactor = 1.5, kLowestRate = 1e-6, kHighestRate = 1e-2;
  double rate = control.learning_rate;
  if (kl < control.desired_kl / 2) rate *= kFactor;
  if (kl > control.desired_kl * 2) rate /= kFactor;
  control.learning_rate = clamp(rate, kLowestRate, kHighestRate);
}

// Records a minibatch, and returns whether a step follows. If so, it sets `step` and advances
// `step_count`, which counts the steps of the whole run.
FASTRL_INLINE bool decide_step(StepControl& control, const AdamConstants& constants,
                               const MinibatchResult& minibatch, Index& step_count,
                               AdamStep& step) {
  if (control.stopped) return false;
  control.minibatches += 1;
  for (int i = 0; i < StepControl::kMostStats; ++i) control.stat_sums[i] += minibatch.stats[i];

  const double kl = minibatch.stats[StepControl::kApproxKl];
  if (kl > control.kl_limit) {
    control.stopped = 1;
    return false;
  }
  control.norm_sum += minibatch.gradient_norm;
  if (!(minibatch.gradient_norm <= DBL_MAX)) {
    control.stopped = 1;
    return false;
  }

  const bool adapts = control.desired_kl >= 0;
  if (adapts && !control.adapts_per_epoch) adapt_learning_rate(control, kl);
  control.steps += 1;
  step = adam_step({constants.beta1, constants.beta2, constants.epsilon, control.learning_rate,
                    control.max_norm, control.weight_decay, constants.corrects_bias},
                   minibatch.gradient_norm, double(++step_count));

  if (adapts && control.adapts_per_epoch) {
    control.epoch_kl_sum += kl;
    control.epoch_minibatches += 1;
    if (minibatch.ends_epoch) {
      adapt_learning_rate(control, control.epoch_kl_sum / control.epoch_minibatches);
      control.epoch_kl_sum = control.epoch_minibatches = 0;
    }
  }
  return true;
}

}  // namespace math

// Adam's tensors, on the CPU or on a GPU. Each has a leading axis of members.
struct AdamState {
  Index members, size;
  float *parameters, *means, *squares;
  Index* step_counts;
  StepControl* controls;
  AdamConstants constants;
};

}  // namespace fastrl
