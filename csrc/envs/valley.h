// Moore's (1990) valley, which the two mountain cars share.
#pragma once

#include "envs/task.h"

namespace fastrl::envs::valley {

constexpr double kLeftEnd = -1.2, kRightEnd = 0.6, kMaxSpeed = 0.07, kGravity = 0.0025;

template <class V>
struct Car {
  V position, speed;
};

// The left end is a wall.
template <class V>
FASTRL_INLINE Car<V> on_track(V position, V speed, double left, double right) {
  position = math::clamp(position, left, right);
  return {position, position == left && speed < 0.0 ? V{} : speed};
}

template <class Env>
struct Valley : Lanewise<Env, Car> {
  static constexpr int kObservationSize = 2;

  struct Parameters {
    double goal_speed, low, high;
  };
  static constexpr Parameter kParameters[] = {{"goal_velocity", 0},
                                              {"low", -0.6, Parameter::kResetOption},
                                              {"high", -0.4, Parameter::kResetOption}};

  static void bounds(const Parameters&, Interval* observations, Interval* actions) {
    observations[0] = {kLeftEnd, kRightEnd};
    symmetric(observations + 1, kMaxSpeed);
    symmetric(actions, 1);
  }

  static FASTRL_INLINE Car<double> reset(const Parameters& p, Pcg64& random) {
    return {random.uniform(p.low, p.high), 0};
  }

  static FASTRL_INLINE void observe(const Car<double>& s, float* observation) {
    write(observation, s.position, s.speed);
  }
};

}  // namespace fastrl::envs::valley
