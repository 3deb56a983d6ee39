// The ops between the network passes of the Q-learning algorithms: tanh-Gaussian actions, the TD
// targets, and the actor's loss fused with its gradient. Tensors are row-major, and those of
// several critics are stacked along a leading axis.
#pragma once

#include <array>

#include "core/aligned_buffer.h"
#include "core/common.h"

namespace fastrl {

// returns = reward + discount * (the minimum of the critics' next values - alpha * log_prob)
struct TdTargets {
  Index critics, rows;
  const float *rewards, *discounts, *next_values;
  const float *log_probs, *log_alpha;  // Both may be null.
  float* returns;

  void run() const;
};

// The TD targets of DQN and QR-DQN:
//   returns[i] = reward + discount * quantile i of the action with the largest next Q
// An illegal action's Q is minus infinity. Where no action is legal, the target is the reward.
struct GreedyTargets {
  Index rows, quantiles, actions;
  const float *rewards, *discounts;
  const float* next_q;          // [rows, actions]
  const float* next_quantiles;  // [rows, quantiles, actions]
  float* returns;               // [rows, quantiles]

  void run() const;
};

// TQC's TD targets, for the `kept` smallest of all critics' quantiles, in no particular order:
//   returns[i] = reward + discount * (quantile i - alpha * log_prob)
struct TruncatedTargets {
  Index critics, rows, quantiles, kept;
  const float *rewards, *discounts;
  const float* next_quantiles;  // [critics, rows, quantiles]
  const float *log_probs, *log_alpha;
  float* returns;  // [rows, kept]

  void run() const;
};

// The actor's loss is the mean of alpha * log_prob - the minimum of the critics' values.
struct ActorLoss {
  Index critics = 0;
  const float *values, *d_actions;  // Each critic's Q, and its dQ/da.
  const float* log_alpha;           // Null without a log_std.
  float *d_mean, *d_log_std;
};

class TanhGaussianActions {
 public:
  // Each row of `actions` is `stride` after the one before. `log_std` may be null.
  TanhGaussianActions(Index rows, Index size, const float* mean, const float* log_std,
                      float* actions, Index stride, float* log_probs);

  // Samples the actions and their log-probabilities. Returns whether the actor's outputs were
  // finite.
  bool draw(std::uint64_t key, std::uint64_t step, float noise_std, float noise_clip);
  // Writes the loss's gradients for the latest `draw`. Returns the loss, the mean Q and the
  // entropy.
  std::array<double, 3> differentiate(const ActorLoss& loss) const;

 private:
  enum Table { kMean, kLogStd, kNoise, kActions, kTanhDerivatives, kLogDensities, kTableCount };
  float* table(Table which) const { return tables_ + which * padded_; }

  Index rows_, size_, stride_, padded_;
  const float *mean_, *log_std_;
  float *actions_, *log_probs_, *tables_;
  AlignedBuffer<float> memory_;
};

}  // namespace fastrl
