// The lander with a main and a side throttle. No engine runs below half power.
#pragma once

#include "envs/lander/mission.h"

namespace fastrl::envs::lunar_lander_continuous {

struct Env : lander::Mission<Env> {
  static constexpr const char* kId = "LunarLanderContinuous-v3";
  static constexpr int kActionSize = 2;

  static FASTRL_INLINE lander::Throttle throttle(const float* action) {
    return {action[0] > 0 ? (action[0] + 1) / 2 : 0, math::abs(action[1]) > 0.5f ? action[1] : 0};
  }
};

}  // namespace fastrl::envs::lunar_lander_continuous
