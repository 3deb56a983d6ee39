// The mountain car with a continuous throttle, whose effort is penalised. Gymnasium's version
// computes in float32, except for the position that a reset draws.
#pragma once

#include "envs/valley.h"

namespace fastrl::envs::mountain_car_continuous {

using namespace valley;

constexpr double kPower = 0.0015f, kGoal = 0.45f, kPrize = 100, kEffortCost = 0.1;

struct Env : Valley<Env> {
  static constexpr const char* kId = "MountainCarContinuous-v0";

  template <class V>
  static FASTRL_INLINE Outcome<V> step(const Parameters& p, Car<V>& s, const V* action,
                                       LaneRandom<V>&) {
    const V phase = narrow(s.position) == s.position ? narrow(3.0 * s.position) : 3.0 * s.position;
    const V gain = narrow(narrow(action[0] * kPower) - narrow(kGravity * cos(phase)));
    const V speed = narrow(math::clamp(s.speed + gain, -kMaxSpeed, kMaxSpeed));
    s = on_track(narrow(s.position + speed), speed, narrow(kLeftEnd), narrow(kRightEnd));
    const auto arrived = s.position >= kGoal && s.speed >= narrow(p.goal_speed);
    const V prize = arrived ? math::constant<V>(kPrize) : V{};
    return {prize - action[0] * action[0] * kEffortCost, arrived};
  }
};

}  // namespace fastrl::envs::mountain_car_continuous
