// The lander's three bodies and two hinges, at 30 pixels to the metre.
#pragma once

#include "envs/rigid/ground.h"
#include "envs/rigid/hinge.h"

namespace fastrl::envs::lander {

using namespace rigid;

constexpr float kTimeStep = 1.0f / 50, kPixel = 1.0f / 30;
// Leg i is body i and hangs on hinge i. The first stands on the right.
constexpr int kLegs = 2, kHull = 2, kBodies = 3;
// How far the hull's centre of mass lies above its origin, where both hinges are.
constexpr float kHullCentre = 0.10130719f;
constexpr float kLegAway = 20 * kPixel, kLegDown = 18 * kPixel, kLegStartAngle = 0.05f;

FASTRL_INLINE constexpr float side_of(int leg) { return leg == 0 ? -1.0f : 1.0f; }

// The inverse mass and moment of inertia of the outlines below, at densities of 5 (hull) and 1
// (leg).
FASTRL_INLINE constexpr Inertia inertia_of(int body) {
  return body == kHull ? Inertia{1 / 4.8166666f, 1 / 0.78388065f}
                       : Inertia{1 / 0.07111112f, 1 / 0.001790947f};
}

// The geometric mean of the body's coefficient and the ground's 0.1.
FASTRL_INLINE constexpr float friction_of(int body) { return body == kHull ? 0.1f : 0.14142136f; }

FASTRL_INLINE constexpr Shape hull_shape() {
  constexpr float wide = 17 * kPixel, narrow = 14 * kPixel;
  constexpr float waist = -kHullCentre, bottom = waist - 10 * kPixel, top = waist + 17 * kPixel;
  constexpr float out = 0.98478356f, up = 0.17378533f;  // (17, 3) at unit length
  return {inertia_of(kHull),
          friction_of(kHull),
          0.74f,
          6,
          {{wide, bottom},
           {wide, waist},
           {narrow, top},
           {-narrow, top},
           {-wide, waist},
           {-wide, bottom}},
          {{1, 0}, {out, up}, {0, 1}, {-out, up}, {-1, 0}, {0, -1}}};
}

FASTRL_INLINE constexpr Shape leg_shape() {
  constexpr float x = 2 * kPixel, y = 8 * kPixel;
  return {inertia_of(0),
          friction_of(0),
          0.3f,
          4,
          {{-x, -y}, {x, -y}, {x, y}, {-x, y}},
          {{0, -1}, {1, 0}, {0, 1}, {-1, 0}}};
}

// A weak motor spreads the leg against its outer stop, and so acts as its spring.
FASTRL_INLINE constexpr HingeDesign hinge_of(int leg) {
  const float side = side_of(leg), middle = side * (kLegStartAngle - 0.65f);
  return {inertia_of(kHull), inertia_of(leg), {0, -kHullCentre}, {side * kLegAway, kLegDown},
          middle - 0.25f,    middle + 0.25f,  side * 0.3f,       40 * kTimeStep};
}

template <class V>
struct Frame {
  Body<V> bodies[kBodies];
  Hinge<V> hinges[kLegs];
};

struct Craft {
  Frame<float> frame;
  Footing footings[kBodies];
  Ground ground;
  float resting_seconds;
  float asleep;
};

}  // namespace fastrl::envs::lander
