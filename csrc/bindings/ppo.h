#pragma once

#include "bindings/ppo_batch.h"
#include "ops/ppo_loss/ppo_loss.h"

namespace fastrl {

// loss, then the statistics in the order of STAT_NAMES in fastrl/ops/_arguments.py.
inline std::array<double, 6> flatten(const PpoResult& result) {
  const PpoSums& s = result.stats;
  return {result.loss, s.policy_loss, s.value_loss, s.entropy, s.approx_kl, s.clip_fraction};
}

}  // namespace fastrl
