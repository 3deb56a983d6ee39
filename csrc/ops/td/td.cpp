#include "ops/td/td.h"

#include <algorithm>
#include <cmath>

#include "core/kernels.h"
#include "ops/distributions/distributions_math.h"
#include "ops/distributions/epsilon_greedy_math.h"
#include "ops/distributions/sampling.h"

namespace fastrl {
namespace {

// The index of a sample's smallest value among the critics. NaN counts as the smallest, so that it
// propagates.
Index index_of_minimum(const float* values, Index critics, Index rows, Index row) {
  Index best = row;
  for (Index at = row + rows; at < critics * rows; at += rows) {
    best = (values[at] < values[best]) | (values[at] != values[at]) ? at : best;
  }
  return best;
}

}  // namespace

void TdTargets::run() const {
  const float alpha = log_probs ? std::exp(*log_alpha) : 0;
  for (Index row = 0; row < rows; ++row) {
    float value = next_values[index_of_minimum(next_values, critics, rows, row)];
    if (log_probs) value -= alpha * log_probs[row];
    returns[row] = rewards[row] + discounts[row] * value;
  }
}

void GreedyTargets::run() const {
  for (Index row = 0; row < rows; ++row) {
    const float* q = next_q + row * actions;
    const Index best = math::index_of_largest(q, actions);
    const bool bootstraps = discounts[row] != 0 && q[best] != -INFINITY;
    const float* next = next_quantiles + row * quantiles * actions + best;
    for (Index i = 0; i < quantiles; ++i) {
      const float future = bootstraps ? discounts[row] * next[i * actions] : 0;
      returns[row * quantiles + i] = rewards[row] + future;
    }
  }
}

void TruncatedTargets::run() const {
  const Kernels& simd = kernels();
  const Index pooled = critics * quantiles;
  const float alpha = std::exp(*log_alpha);
  thread_local AlignedBuffer<float> memory;
  float* tile = memory.reserve(pooled * kTileStride);
  for (Index start = 0; start < rows; start += kTileRows) {
    const Rows part{nullptr, start, least(kTileRows, rows - start)};
    for (Index critic = 0; critic < critics; ++critic) {
      simd.f32.rows_to_tile(next_quantiles + critic * rows * quantiles, quantiles, quantiles, part,
                            tile + critic * quantiles * kTileStride);
    }
    simd.move_largest_last(tile, pooled, part.count, pooled - kept);
    simd.f32.tile_to_rows(tile, kept, part.count, returns + start * kept, kept);
  }
  for (Index row = 0; row < rows; ++row) {
    const float reward = rewards[row], discount = discounts[row], cost = alpha * log_probs[row];
    float* targets = returns + row * kept;
    for (Index i = 0; i < kept; ++i) targets[i] = reward + discount * (targets[i] - cost);
  }
}

TanhGaussianActions::TanhGaussianActions(Index rows, Index size, const float* mean,
                                         const float* log_std, float* actions, Index stride,
                                         float* log_probs)
    : rows_(rows),
      size_(size),
      stride_(stride),
      padded_(round_up(rows * size, kMaxLanes)),
      mean_(mean),
      log_std_(log_std),
      actions_(actions),
      log_probs_(log_probs) {
  tables_ = memory_.reserve(kTableCount * padded_);
  std::fill_n(tables_, kTableCount * padded_, 0.0f);
}

bool TanhGaussianActions::draw(std::uint64_t key, std::uint64_t step, float noise_std,
                               float noise_clip) {
  const Index count = rows_ * size_;
  std::copy_n(mean_, count, table(kMean));
  if (log_std_) std::copy_n(log_std_, count, table(kLogStd));
  if (log_std_ || noise_std != 0) draw_normals(key, step, table(kNoise), count);
  kernels().tanh_gaussian({count, table(kMean), log_std_ ? table(kLogStd) : nullptr, table(kNoise),
                           noise_std, noise_clip, table(kActions), table(kTanhDerivatives),
                           table(kLogDensities)});
  const float *actions = table(kActions), *log_densities = table(kLogDensities);
  bool finite = true;
  for (Index row = 0; row < rows_; ++row) {
    float total = 0;
    for (Index i = 0; i < size_; ++i) {
      actions_[row * stride_ + i] = actions[row * size_ + i];
      total += log_densities[row * size_ + i];
    }
    log_probs_[row] = total;
    finite &= std::isfinite(total);
  }
  return finite;
}

std::array<double, 3> TanhGaussianActions::differentiate(const ActorLoss& loss) const {
  const float alpha = log_std_ ? std::exp(*loss.log_alpha) : 0, share = float(1.0 / rows_);
  const float *actions = table(kActions), *tanh_derivatives = table(kTanhDerivatives);
  const float *scaled_noise = table(kNoise), *log_std = table(kLogStd);
  double value = 0, entropy = 0;
  for (Index row = 0; row < rows_; ++row) {
    const Index least = index_of_minimum(loss.values, loss.critics, rows_, row);
    value += loss.values[least];
    if (log_std_) entropy -= log_probs_[row];
    for (Index i = 0, at = row * size_; i < size_; ++i, ++at) {
      // With the noise fixed, the log-probability's derivative by tanh's argument x is 2 tanh(x).
      const float d_x =
          2 * alpha * actions[at] - loss.d_actions[least * size_ + i] * tanh_derivatives[at];
      loss.d_mean[at] = share * d_x;
      if (!log_std_) continue;
      const bool is_clamped = log_std[at] < kLowestLogStd || log_std[at] > kHighestLogStd;
      loss.d_log_std[at] = is_clamped ? 0 : share * (d_x * scaled_noise[at] - alpha);
    }
  }
  return {-(alpha * entropy + value) / rows_, value / rows_, entropy / rows_};
}

}  // namespace fastrl
