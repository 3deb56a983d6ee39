// The cart-pole of Barto, Sutton and Anderson (1983), with Euler steps.
#pragma once

#include "envs/task.h"

namespace fastrl::envs::cartpole {

constexpr double kGravity = 9.8, kPush = 10, kTimeStep = 0.02;
constexpr double kPoleMass = 0.1, kTotalMass = kPoleMass + 1, kHalfLength = 0.5;
constexpr double kPoleMoment = kPoleMass * kHalfLength;
constexpr double kTrackEnd = 2.4, kFallenAngle = 24 * kPi / 360;

template <class V>
struct Cart {
  V position, speed, angle, spin;
};

struct Env : Lanewise<Env, Cart> {
  static constexpr const char* kId = "CartPole-v1";
  static constexpr int kObservationSize = 4, kClasses = 2;

  struct Parameters {
    double penalises_falling, low, high;
  };
  static constexpr Parameter kParameters[] = {{"sutton_barto_reward", 0, Parameter::kSwitch},
                                              {"low", -0.05, Parameter::kResetOption},
                                              {"high", 0.05, Parameter::kResetOption}};

  static void bounds(const Parameters&, Interval* observations, Interval*) {
    symmetric(observations, 2 * kTrackEnd, kInfinity, 2 * kFallenAngle, kInfinity);
  }

  static FASTRL_INLINE State reset(const Parameters& p, Pcg64& random) {
    return {random.uniform(p.low, p.high), random.uniform(p.low, p.high),
            random.uniform(p.low, p.high), random.uniform(p.low, p.high)};
  }

  template <class V>
  static FASTRL_INLINE Outcome<V> step(const Parameters& p, Cart<V>& s, const V* action,
                                       LaneRandom<V>&) {
    const auto [sine, cosine] = sin_cos(s.angle);
    const V push = action[0] * (2 * kPush) - kPush;
    const V drive = (push + kPoleMoment * (s.spin * s.spin) * sine) / kTotalMass;
    const V spin_rate = (kGravity * sine - cosine * drive) /
                        (kHalfLength * (4.0 / 3 - kPoleMass * (cosine * cosine) / kTotalMass));
    const V speed_rate = drive - kPoleMoment * spin_rate * cosine / kTotalMass;
    s = {s.position + kTimeStep * s.speed, s.speed + kTimeStep * speed_rate,
         s.angle + kTimeStep * s.spin, s.spin + kTimeStep * spin_rate};
    const auto failed = math::abs(s.position) > kTrackEnd || math::abs(s.angle) > kFallenAngle;
    const V penalty = failed ? math::constant<V>(-1) : V{};
    return {p.penalises_falling ? penalty : math::constant<V>(1), failed};
  }

  static FASTRL_INLINE void observe(const State& s, float* observation) {
    write(observation, s.position, s.speed, s.angle, s.spin);
  }
};

}  // namespace fastrl::envs::cartpole
