#pragma once

#include <variant>

#include "bindings/tensor.h"
#include "cpu/ppo_loss.h"

namespace fastrl {

// The recorded side of PPO's loss, checked once and then used for any number of minibatches.
struct BoundPpoBatch {
  Arguments tensors;
  Index rows = 0;
  std::variant<PpoBatch<float>, PpoBatch<double>> batch;
};

// loss, then the statistics in the order of fastrl.ops.reference's STAT_NAMES.
inline std::array<double, 6> flatten(const PpoResult& result) {
  const PpoSums& s = result.stats;
  return {result.loss, s.policy_loss, s.value_loss, s.entropy, s.approx_kl, s.clip_fraction};
}

}  // namespace fastrl
