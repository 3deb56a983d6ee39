// An environment in one header: steer a puck to the origin against gusts, without leaving the rink.
// The namespace has the file's name, and the environment in it is called Env.
#pragma once

#include "envs/task.h"

namespace fastrl::envs::point_mass {

constexpr double kTimeStep = 0.1, kRink = 2, kDrag = 0.8, kLeavingCost = 100;

// The state. Every field is a V: one double, or a vector with a double for each of several
// instances.
template <class V>
struct Puck {
  V x, y, x_speed, y_speed;
};

struct Env : Lanewise<Env, Puck> {
  static constexpr bool kRunsOnGpu = true;  // Leave it out of a header that nvcc cannot compile.
  static constexpr const char* kId = "PointMass-v0";
  static constexpr int kObservationSize = 4;
  static constexpr int kActionSize = 2;  // For discrete actions, set kClasses instead.
  static constexpr Index kMaxEpisodeSteps = 50;

  // Keyword arguments, and then their names, defaults and ranges in the same order.
  struct Parameters {
    double gust;
  };
  static constexpr Parameter kParameters[] = {{"gust", 0.2, Parameter::kNumber, {-1, 1}}};

  static void bounds(const Parameters&, Interval* observations, Interval* actions) {
    symmetric(observations, 2 * kRink, 2 * kRink, 1, 1);
    symmetric(actions, 1, 1);
  }

  static FASTRL_INLINE State reset(const Parameters&, Pcg64& random) {
    return {random.uniform(-1, 1), random.uniform(-1, 1), 0, 0};
  }

  // Lanes cannot take different branches, so choose with `condition ? a : b`.
  template <class V>
  static FASTRL_INLINE Outcome<V> step(const Parameters& p, Puck<V>& s, const V* action,
                                       LaneRandom<V>& random) {
    s.x_speed = kDrag * s.x_speed + kTimeStep * (action[0] + p.gust * random.uniform(-1, 1));
    s.y_speed = kDrag * s.y_speed + kTimeStep * action[1];
    s.x += kTimeStep * s.x_speed;
    s.y += kTimeStep * s.y_speed;
    const V distance = math::sqrt(s.x * s.x + s.y * s.y);
    const auto left = distance > kRink;
    return {left ? math::constant<V>(-kLeavingCost) : -distance, left};
  }

  static FASTRL_INLINE void observe(const State& s, float* observation) {
    write(observation, s.x, s.y, s.x_speed, s.y_speed);
  }
};

}  // namespace fastrl::envs::point_mass
