// GAE advantages and value targets for the fused update, from raw rewards and the critic's outputs.
// Fused: reward scaling and clipping, value denormalisation, the bootstrap at a truncation and the
// scan. The tensors are [members, steps, envs].
#pragma once

#include "core/cuda.h"

namespace fastrl::cuda {

struct ReturnCoefficients {
  double gamma, gae_lambda;
  // The lambda of the value targets. With 1, they are the discounted sums of rewards.
  double target_lambda;
  double reward_shift, reward_scale, reward_clip;
};
constexpr Index kReturnCoefficients = sizeof(ReturnCoefficients) / sizeof(double);

struct Rewards {
  Index members, steps, envs;
  const float* rewards;
  const Flag *terminated, *truncated;
  const ReturnCoefficients* coefficients;  // [members]
};

// A normaliser's running statistics, each [members]. They are null if it is off.
struct Normalizer {
  const double *mean, *variance;
};

// Writes the discounted sum of each episode's rewards so far, whose std normalises the rewards.
// `running` is [members, envs], and carries those sums from one rollout to the next.
void discount_rewards(const Rewards& rewards, double* running, double* sums, Stream stream);

struct AdvantageEstimation {
  Normalizer of_rewards, of_values;
  // The critic's outputs: for each step, for what the last step produced ([members, envs]), and for
  // the final observation wherever a time limit truncated an episode.
  const float *values, *last_values, *final_values;
  float* advantages;
  // These may both be null. `returns_and_errors` has two columns: the return, and the return minus
  // the value.
  float *returns, *returns_and_errors;
};
void estimate_advantages(const Rewards& rewards, const AdvantageEstimation& estimation,
                         Stream stream);

// Turns returns, [members, rows], into the critic's units in place.
void standardize_returns(Index members, Index rows, float* returns, Normalizer of_values,
                         Stream stream);

}  // namespace fastrl::cuda
