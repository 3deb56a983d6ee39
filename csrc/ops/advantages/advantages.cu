// GAE with a thread for each environment. Fused with it: the rewards' shift, scale, normalisation
// and clip, the value normaliser, and the bootstrap at a time limit.
#include "core/launch.cuh"
#include "math/elementary.h"
#include "ops/advantages/advantages_cuda.h"
#include "ops/moments/moments_math.h"
#include "ops/scan/scan_math.h"

namespace fastrl::cuda {
namespace {

// Small blocks spread a few thousand environments over all multiprocessors.
constexpr int kEnvBlock = 64;

struct MeanAndStd {
  float mean = 0, std = 1;

  __device__ MeanAndStd(Normalizer normalizer, Index member) {
    if (!normalizer.mean) return;
    mean = float(normalizer.mean[member]);
    std = float(std::sqrt(normalizer.variance[member] + math::kVarianceEpsilon));
  }
};

__device__ float shifted_and_scaled(float reward, const ReturnCoefficients& c) {
  return (reward + float(c.reward_shift)) * float(c.reward_scale);
}

FASTRL_KERNEL(kEnvBlock)
sum_rewards(const Rewards r, double* const running, double* const sums) {
  for (Index env = first_index(); env < r.members * r.envs; env += grid_size()) {
    const Index member = env / r.envs, first = member * r.steps * r.envs + env % r.envs;
    const ReturnCoefficients c = r.coefficients[member];
    double sum = running[env];
    for (Index step = 0; step < r.steps; ++step) {
      const Index at = first + step * r.envs;
      sums[at] = sum = shifted_and_scaled(r.rewards[at], c) + c.gamma * sum;
      if (r.terminated[at] || r.truncated[at]) sum = 0;
    }
    running[env] = sum;
  }
}

FASTRL_KERNEL(kEnvBlock)
trace_advantages(const Rewards r, const AdvantageEstimation e) {
  for (Index env = first_index(); env < r.members * r.envs; env += grid_size()) {
    const Index member = env / r.envs, first = member * r.steps * r.envs + env % r.envs;
    const ReturnCoefficients c = r.coefficients[member];
    const MeanAndStd of_values(e.of_values, member), of_rewards(e.of_rewards, member);
    const auto in_reward_units = [&](float output) {
      return output * of_values.std + of_values.mean;
    };
    // Where returns barely vary, dividing by their std alone would scale them to many thousands.
    const float divisor = math::at_least(of_rewards.std, 0.1f * std::fabs(of_rewards.mean));

    float next_value = in_reward_units(e.last_values[env]), advantage = 0, excess = 0;
    for (Index step = r.steps - 1; step >= 0; --step) {
      const Index at = first + step * r.envs;
      const bool terminated = r.terminated[at], ended = terminated || r.truncated[at];
      if (ended && !terminated) next_value = in_reward_units(e.final_values[at]);
      const float value = in_reward_units(e.values[at]);
      const float reward = math::clamp(shifted_and_scaled(r.rewards[at], c) / divisor,
                                       -c.reward_clip, c.reward_clip);
      const float error = math::td_error(reward, value, next_value, terminated, float(c.gamma));
      advantage = math::scan_step(error, float(c.gamma * c.gae_lambda), ended, advantage);
      excess = math::scan_step(error, float(c.gamma * c.target_lambda), ended, excess);
      e.advantages[at] = advantage;
      if (e.returns) {
        e.returns[at] = e.returns_and_errors[2 * at] = excess + value;
        e.returns_and_errors[2 * at + 1] = excess;
      }
      next_value = value;
    }
  }
}

FASTRL_KERNEL(kBlock)
standardize(const Index members, const Index rows, float* const returns,
            const Normalizer normalizer) {
  for (Index at = first_index(); at < members * rows; at += grid_size()) {
    const MeanAndStd of_values(normalizer, at / rows);
    returns[at] = (returns[at] - of_values.mean) / of_values.std;
  }
}

}  // namespace

void discount_rewards(const Rewards& r, double* running, double* sums, Stream stream) {
  launch("sum_rewards", sum_rewards, blocks_for(r.members * r.envs, kEnvBlock), kEnvBlock, stream,
         r, running, sums);
}

void estimate_advantages(const Rewards& r, const AdvantageEstimation& estimation, Stream stream) {
  launch("trace_advantages", trace_advantages, blocks_for(r.members * r.envs, kEnvBlock), kEnvBlock,
         stream, r, estimation);
}

void standardize_returns(Index members, Index rows, float* returns, Normalizer of_values,
                         Stream stream) {
  launch("standardize", standardize, blocks_for(members * rows), kBlock, stream, members, rows,
         returns, of_values);
}

}  // namespace fastrl::cuda
