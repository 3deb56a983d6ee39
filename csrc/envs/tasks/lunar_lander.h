// The lander that idles, or fires its left, main or right engine at full power.
#pragma once

#include "envs/lander/mission.h"

namespace fastrl::envs::lunar_lander {

struct Env : lander::Mission<Env> {
  static constexpr const char* kId = "LunarLander-v3";
  static constexpr int kClasses = 4;

  static FASTRL_INLINE lander::Throttle throttle(const float* action) {
    return {float(*action == 2), float(*action == 3) - float(*action == 1)};
  }
};

}  // namespace fastrl::envs::lunar_lander
