// Swinging up a uniform rod of unit mass and length. The angle is zero when it is upright.
#pragma once

#include "envs/task.h"

namespace fastrl::envs::pendulum {

constexpr double kTimeStep = 0.05;

template <class V>
struct Rod {
  V angle, spin;
  SineCosine<V> tip;
};

struct Env : Lanewise<Env, Rod> {
  static constexpr const char* kId = "Pendulum-v1";
  static constexpr int kObservationSize = 3;

  struct Parameters {
    double gravity, max_torque, max_speed, start_angle, start_spin;
  };
  static constexpr Parameter kParameters[] = {{"g", 10},
                                              {"max_torque", 2, Parameter::kNumber, {0, 1e30}},
                                              {"max_speed", 8, Parameter::kNumber, {0, 1e30}},
                                              {"x_init", kPi, Parameter::kResetOption},
                                              {"y_init", 1, Parameter::kResetOption}};

  static void bounds(const Parameters& p, Interval* observations, Interval* actions) {
    symmetric(observations, 1, 1, p.max_speed);
    symmetric(actions, p.max_torque);
  }

  static FASTRL_INLINE State reset(const Parameters& p, Pcg64& random) {
    const double angle = random.uniform(-p.start_angle, p.start_angle);
    return {angle, random.uniform(-p.start_spin, p.start_spin), sin_cos(angle)};
  }

  template <class V>
  static FASTRL_INLINE Outcome<V> step(const Parameters& p, Rod<V>& s, const V* action,
                                       LaneRandom<V>&) {
    const V torque = action[0];
    const V tilt = s.angle - 2 * kPi * math::round(s.angle * (0.5 / kPi));
    const V effort = narrow(double(0.001f) * narrow(torque * torque));
    const V cost = tilt * tilt + 0.1 * (s.spin * s.spin) + effort;
    const V spin_rate = 1.5 * p.gravity * s.tip.sine + narrow(3.0 * torque);
    const V spin = math::clamp(s.spin + spin_rate * kTimeStep, -p.max_speed, p.max_speed);
    const V angle = s.angle + spin * kTimeStep;
    s = {angle, spin, sin_cos(angle)};
    return {-cost, never<V>()};
  }

  static FASTRL_INLINE void observe(const State& s, float* observation) {
    write(observation, s.tip.cosine, s.tip.sine, s.spin);
  }
};

}  // namespace fastrl::envs::pendulum
