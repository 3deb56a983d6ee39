// PPO's update on the fused network: every epoch and minibatch, launched from one loop in C++.
//
// An epoch begins with one launch, which shuffles the rows and measures each minibatch's
// advantages. A minibatch then takes three:
//   1. Blocks take tiles of its samples through gather, forward, loss and backward, and each writes
//      its own partial gradient.
//   2. The partial gradients are added in a fixed order.
//   3. The gradient is clipped, and Adam steps unless the KL limit has been passed.
#pragma once

#include <functional>

#include "nn/fused_mlp_cuda.h"
#include "ops/adam/step_control.h"
#include "ops/moments/standardize_math.h"

namespace fastrl::cuda {

struct PpoCoefficients {
  double clip_range, clip_range_vf, vf_coef, ent_coef, bounds_coef;
};
constexpr Index kPpoCoefficients = sizeof(PpoCoefficients) / sizeof(double);

// The rollout's fields, each [members, rows]. Null pointers leave their terms out of the loss.
struct PpoTables {
  Index rows;
  const float* observations;
  const Index* classes;
  const float *actions, *old_log_probs, *advantages, *returns, *old_values;
  const float *bounds_centre, *bounds_scale;  // [dimensions of an action]
  const PpoCoefficients* coefficients;        // [members]
  bool normalize_advantage;

  // A critic that trains alone reports the loss and value_loss. PPO's loss reports the loss,
  // policy_loss, value_loss, entropy, approx_kl, clip_fraction, and any bounds_loss.
  static constexpr int kMostStats = 7;
  FASTRL_INLINE bool is_value_loss() const { return !advantages && !bounds_centre; }
  FASTRL_INLINE int stat_count() const {
    if (is_value_loss()) return 2;
    return bounds_centre ? kMostStats : kMostStats - 1;
  }
};

// How an epoch's samples are split into minibatches. The rank with the most samples (`most_rows`)
// has minibatches of `size`. A rank with fewer splits its samples into the same number of
// minibatches.
struct Minibatches {
  // An H100 runs this many blocks for each of two towers at once. Like every split of a sum, the
  // number must not depend on the GPU or the population, or the result's bits would.
  static constexpr Index kMostGradientParts = 128;
  static constexpr Index kMostAdvantageParts = 32, kRowsPerAdvantagePart = 1024;

  Index rows, most_rows, size;

  FASTRL_INLINE Index count() const { return ceil_div(most_rows, size); }
  FASTRL_INLINE Index start(Index index) const {
    return least(index * size, most_rows) * rows / most_rows;
  }
  FASTRL_INLINE Index advantage_parts() const {
    return least(ceil_div(size, kRowsPerAdvantagePart), kMostAdvantageParts);
  }
  static FASTRL_INLINE Index gradient_parts(Index samples) {
    return least(ceil_div(samples, kTileSamples), kMostGradientParts);
  }
};

struct PpoUpdate {
  PpoTables tables;
  Minibatches minibatches;
  const Index* rows;  // The samples to train on, which are the same for all members.
  const Index* keys;  // [members]: the RNG keys of the shuffles.
  AdamState adam;

  // The rest is working memory.
  Index* order;                        // [members, minibatches.rows]
  math::WeightedSums* advantage_sums;  // [members, minibatches, advantage parts]
  float* partial_gradients;            // [members, gradient parts, parameters]
  float* partial_stats;                // [members, gradient parts, towers, kMostStats]
  float* sums;                         // As adam_step_from_sums takes them.
};

// The all-reduces and the stop check that run between launches. A single process needs no
// all-reduces.
struct RankExchanges {
  std::function<void()> add_advantage_sums, add_gradient_sums;
  std::function<bool()> has_stopped;
};

// The first epoch's shuffle has the number `first_shuffle`. An epoch of one minibatch needs none.
// Returns how many epochs it began.
Index run_update(const FusedMlp& mlp, const PpoUpdate& update, Index epochs,
                 std::uint64_t first_shuffle, const RankExchanges& ranks, Stream stream);

}  // namespace fastrl::cuda
