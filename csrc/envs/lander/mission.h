// Oleg Klimov's lunar lander task: the terrain, the engines, the wind and the reward.
#pragma once

#include "envs/lander/physics.h"
#include "envs/task.h"

namespace fastrl::envs::lander {

constexpr double kWorldWidth = 20, kWorldHeight = 400 / 30.0, kPadHeight = kWorldHeight / 4;
constexpr double kStepsPerSecond = 50;

struct Throttle {
  float main;  // 0, or 0.5 to 1.
  float side;  // The same, with the sign of its direction.
};

struct Flight {
  double score;  // The shaping potential. A step's reward is its change.
  double wind_time, turbulence_time;
  float observation[8];
  Craft craft;
  float unused;  // Leaves no padding in a saved state.
};

FASTRL_LOCAL Ground draw_ground(Pcg64& random) {
  constexpr int knots = Ground::kEdges + 2, middle = Ground::kEdges / 2;
  double rough[knots];
  for (double& height : rough) height = random.uniform(0, kWorldHeight / 2);
  for (int i = middle - 2; i <= middle + 2; ++i) rough[i] = kPadHeight;
  Ground ground;
  for (int i = 0; i <= Ground::kEdges; ++i) {
    ground.heights[i] = float(0.33 * (rough[(i + knots - 1) % knots] + rough[i] + rough[i + 1]));
  }
  return ground;
}

// The wind's strength, which lies between -1 and 1 and is not periodic.
FASTRL_LOCAL double gust(double& time) {
  const double now = time++;
  return ::tanh(sin(0.02 * now) + sin(kPi * 0.01 * now));
}

// Each engine's impulse is its nozzle's offset times its power, so the jitter varies the thrust.
FASTRL_LOCAL void fire(Throttle throttle, Pcg64& random, Body<float>& hull) {
  const float jitter = float(random.uniform(-1, 1)) * kPixel;
  const float side_jitter = float(random.uniform(-1, 1)) * kPixel;
  const Rotation<float> tilt(hull.pose.angular);
  const Point origin = tilt.apply(Point{0, -kHullCentre});
  const auto thrust = [&](Point mount, Point nozzle, float power) {
    const Point impulse = nozzle * -power;
    hull.velocity.push(inertia_of(kHull), impulse, (origin + mount).cross(impulse));
  };
  thrust({0, 0}, tilt.apply(Point{-side_jitter, -4 * kPixel - 2 * jitter}), 13 * throttle.main);
  // Gymnasium puts the side engines 17 pixels up along x, but 14 along y.
  const float away = throttle.side < 0 ? -12 * kPixel : 12 * kPixel;
  thrust({-17 * kPixel * tilt.sine, 14 * kPixel * tilt.cosine},
         tilt.apply(Point{-away - 3 * side_jitter, -jitter}), 0.6f * math::abs(throttle.side));
}

// Updates the observation and the score, and gives the step's outcome.
FASTRL_LOCAL void judge(Throttle throttle, Copy<Flight>& copy) {
  Flight& flight = *copy.state;
  const Craft& craft = flight.craft;
  const Body<float>& hull = craft.frame.bodies[kHull];
  const Point origin =
      hull.pose.linear + Rotation<float>(hull.pose.angular).apply(Point{0, -kHullCentre});
  const double x = (origin.x - kWorldWidth / 2) / (kWorldWidth / 2);
  const double y = (origin.y - (kPadHeight + 0.6)) / (kWorldHeight / 2);
  const double x_speed = hull.velocity.linear.x * (kWorldWidth / 2 / kStepsPerSecond);
  const double y_speed = hull.velocity.linear.y * (kWorldHeight / 2 / kStepsPerSecond);
  const float right_down = craft.footings[0].touching, left_down = craft.footings[1].touching;
  write(flight.observation, x, y, x_speed, y_speed, hull.pose.angular,
        hull.velocity.angular * (20 / kStepsPerSecond), right_down, left_down);

  const double distance = math::sqrt(x * x + y * y);
  const double speed = math::sqrt(x_speed * x_speed + y_speed * y_speed);
  const double score =
      10 * (right_down + left_down) - 100 * (distance + speed + math::abs(hull.pose.angular));
  const double fuel = 0.3 * throttle.main + 0.03 * math::abs(throttle.side);
  const bool lost = craft.footings[kHull].has_touched || math::abs(x) >= 1;
  copy.reward = craft.asleep ? 100 : lost ? -100 : score - flight.score - fuel;
  copy.terminated = lost || craft.asleep;
  flight.score = score;
}

// `Env::throttle(action)` is all that the two landers differ in.
template <class Env>
struct Mission : Task {
  using State = Flight;
  static constexpr int kObservationSize = 8;

  struct Parameters {
    double gravity, windy, wind, turbulence;
  };
  static constexpr Parameter kParameters[] = {{"gravity", -10, Parameter::kNumber, {-12, 0}},
                                              {"enable_wind", 0, Parameter::kSwitch},
                                              {"wind_power", 15},
                                              {"turbulence_power", 1.5}};

  static void bounds(const Parameters&, Interval* observations, Interval* actions) {
    symmetric(observations, 2.5, 2.5, 10, 10, 2 * kPi, 10);
    observations[6] = observations[7] = {0, 1};
    for (int i = 0; i < Env::kActionSize; ++i) actions[i] = {-1, 1};
  }

  // An episode opens with a random kick, and one step without engines.
  template <int Bytes, int Most>
  static FASTRL_INLINE void reset_copies(const Parameters& p, Copy<Flight>* copies, int count) {
    Throttle idle[Most] = {};
    for (int i = 0; i < count; ++i) launch(p, *copies[i].random, *copies[i].state);
    fly<Bytes, Most>(p, idle, copies, count);
  }

  template <int Bytes, int Most>
  static FASTRL_INLINE void step_copies(const Parameters& p, Copy<Flight>* copies, int count) {
    Throttle throttles[Most];
    for (int i = 0; i < count; ++i) throttles[i] = Env::throttle(copies[i].action);
    fly<Bytes, Most>(p, throttles, copies, count);
  }

  static FASTRL_INLINE void observe(const Flight& flight, float* observation) {
    memcpy(observation, flight.observation, sizeof(flight.observation));
  }

 private:
  static FASTRL_INLINE void launch(const Parameters& p, Pcg64& random, Flight& flight) {
    flight = {};
    flight.craft.ground = draw_ground(random);
    Body<float>* bodies = flight.craft.frame.bodies;
    const Point start{float(kWorldWidth / 2), float(kWorldHeight)};
    bodies[kHull].pose.linear = start + Point{0, kHullCentre};
    for (int leg = 0; leg < kLegs; ++leg) {
      const float side = side_of(leg);
      bodies[leg].pose = {start - Point{side * kLegAway, 0}, side * kLegStartAngle};
    }
    const Point kick{float(random.uniform(-1000, 1000)), float(random.uniform(-1000, 1000))};
    bodies[kHull].velocity.push(inertia_of(kHull), kick * kTimeStep, 0);
    if (!p.windy) return;
    flight.wind_time = random.integer(-9999, 9999);
    flight.turbulence_time = random.integer(-9999, 9999);
  }

  template <int Bytes, int Most>
  static FASTRL_INLINE void fly(const Parameters& p, const Throttle* throttles,
                                Copy<Flight>* copies, int count) {
    Craft* crafts[Most];
    for (int i = 0; i < count; ++i) {
      Flight& flight = *copies[i].state;
      crafts[i] = &flight.craft;
      Body<float>& hull = flight.craft.frame.bodies[kHull];
      if (p.windy && !flight.craft.footings[0].touching && !flight.craft.footings[1].touching) {
        const float force = float(p.wind * gust(flight.wind_time));
        const float torque = float(p.turbulence * gust(flight.turbulence_time));
        hull.velocity.push(inertia_of(kHull), {force * kTimeStep, 0}, torque * kTimeStep);
      }
      fire(throttles[i], *copies[i].random, hull);
    }
    step_crafts<Bytes, Most>(crafts, count, float(p.gravity));
    for (int i = 0; i < count; ++i) judge(throttles[i], copies[i]);
  }
};

}  // namespace fastrl::envs::lander
