// The mountain car that pushes left, coasts or pushes right, and pays for each step.
#pragma once

#include "envs/valley.h"

namespace fastrl::envs::mountain_car {

using namespace valley;

constexpr double kPush = 0.001, kGoal = 0.5;

struct Env : Valley<Env> {
  static constexpr const char* kId = "MountainCar-v0";
  static constexpr int kClasses = 3;

  template <class V>
  static FASTRL_INLINE Outcome<V> step(const Parameters& p, Car<V>& s, const V* action,
                                       LaneRandom<V>&) {
    const V gain = (action[0] - 1.0) * kPush - cos(3.0 * s.position) * kGravity;
    const V speed = math::clamp(s.speed + gain, -kMaxSpeed, kMaxSpeed);
    s = on_track(s.position + speed, speed, kLeftEnd, kRightEnd);
    return {math::constant<V>(-1), s.position >= kGoal && s.speed >= p.goal_speed};
  }
};

}  // namespace fastrl::envs::mountain_car
