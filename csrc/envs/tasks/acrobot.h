// The acrobot of Sutton and Barto's book (1998, section 11.3), with one Runge-Kutta step of 0.2 s.
// Both links have unit mass, length and moment of inertia, which the coefficients below contain.
// It is chaotic, so the order of its operations is Gymnasium's.
#pragma once

#include "envs/task.h"

namespace fastrl::envs::acrobot {

constexpr double kGravity = 9.8, kTimeStep = 0.2;
constexpr double kMaxUpperSpin = 4 * kPi, kMaxLowerSpin = 9 * kPi;

// The lower link's angle is measured from the upper one.
template <class V>
struct Links {
  V upper, lower, upper_spin, lower_spin;

  FASTRL_INLINE Links plus(double scale, const Links& other) const {
    return {upper + scale * other.upper, lower + scale * other.lower,
            upper_spin + scale * other.upper_spin, lower_spin + scale * other.lower_spin};
  }
};

// The trigonometry is most of the cost, so what a step's end needs is kept for the next one.
template <class V>
struct Arm {
  Links<V> links;
  SineCosine<V> upper, lower;
};

template <class V>
FASTRL_INLINE Links<V> rates(const Links<V>& s, SineCosine<V> bend, V torque) {
  const auto [sine, cosine] = bend;
  const V inertia = 0.25 + (1.25 + cosine) + 1.0 + 1.0, coupling = (0.25 + 0.5 * cosine) + 1.0;
  const V lower_load = 0.5 * kGravity * cos(s.upper + s.lower - kPi / 2);
  const V upper_load = -0.5 * squared(s.lower_spin) * sine - s.lower_spin * s.upper_spin * sine +
                       1.5 * kGravity * cos(s.upper - kPi / 2) + lower_load;
  const V lower_rate =
      (torque + coupling / inertia * upper_load - 0.5 * squared(s.upper_spin) * sine - lower_load) /
      (1.25 - squared(coupling) / inertia);
  return {s.upper_spin, s.lower_spin, -(coupling * lower_rate + upper_load) / inertia, lower_rate};
}

template <class V>
FASTRL_INLINE Links<V> rates(const Links<V>& s, V torque) {
  return rates(s, sin_cos(s.lower), torque);
}

template <class V>
FASTRL_INLINE V wrap(V angle) {
  return angle - 2 * kPi * math::round(angle / (2 * kPi));
}

template <class V>
FASTRL_INLINE Arm<V> arm(const Links<V>& s) {
  return {s, sin_cos(s.upper), sin_cos(s.lower)};
}

struct Env : Lanewise<Env, Arm> {
  static constexpr const char* kId = "Acrobot-v1";
  static constexpr int kObservationSize = 6, kClasses = 3;

  struct Parameters {
    double low, high;
  };
  static constexpr Parameter kParameters[] = {{"low", -0.1, Parameter::kResetOption},
                                              {"high", 0.1, Parameter::kResetOption}};

  static void bounds(const Parameters&, Interval* observations, Interval*) {
    symmetric(observations, 1, 1, 1, 1, kMaxUpperSpin, kMaxLowerSpin);
  }

  static FASTRL_INLINE State reset(const Parameters& p, Pcg64& random) {
    const auto draw = [&] { return narrow(random.uniform(p.low, p.high)); };
    return arm(Links<double>{draw(), draw(), draw(), draw()});
  }

  template <class V>
  static FASTRL_INLINE Outcome<V> step(const Parameters&, Arm<V>& s, const V* action,
                                       LaneRandom<V>&) {
    const V torque = action[0] - 1.0;
    const Links<V> k1 = rates(s.links, s.lower, torque);
    const Links<V> k2 = rates(s.links.plus(kTimeStep / 2, k1), torque);
    const Links<V> k3 = rates(s.links.plus(kTimeStep / 2, k2), torque);
    const Links<V> k4 = rates(s.links.plus(kTimeStep, k3), torque);
    const Links<V> next = s.links.plus(kTimeStep / 6, k1.plus(2, k2).plus(2, k3).plus(1, k4));
    s = arm(Links<V>{wrap(next.upper), wrap(next.lower),
                     math::clamp(next.upper_spin, -kMaxUpperSpin, kMaxUpperSpin),
                     math::clamp(next.lower_spin, -kMaxLowerSpin, kMaxLowerSpin)});
    const auto swung_up =
        s.upper.sine * s.lower.sine - s.upper.cosine * (1.0 + s.lower.cosine) > 1.0;
    return {swung_up ? V{} : math::constant<V>(-1), swung_up};
  }

  static FASTRL_INLINE void observe(const State& s, float* observation) {
    write(observation, s.upper.cosine, s.upper.sine, s.lower.cosine, s.lower.sine,
          s.links.upper_spin, s.links.lower_spin);
  }
};

}  // namespace fastrl::envs::acrobot
