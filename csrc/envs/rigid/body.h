// Rigid bodies in the plane. This folder is the part of Erin Catto's sequential-impulse method that
// the lander needs, with the tolerances and the order of work that Box2D 2.3 has.
#pragma once

#include "math/lanes.h"

namespace fastrl::envs::rigid {

using math::at_least;
using math::at_most;
using math::constant;

constexpr float kHalfTurn = 3.14159265359f;
// Errors that the solver leaves alone, in metres and radians, so that contacts and stops persist.
constexpr float kSlop = 0.005f, kAngleSlop = 2 * kHalfTurn / 180;
// Shapes touch when their outlines are this near.
constexpr float kSkin = 4 * kSlop;
constexpr int kVelocityIterations = 180, kPositionIterations = 60;

template <class V>
struct Vec2 {
  V x, y;

  FASTRL_INLINE constexpr Vec2 operator+(Vec2 other) const { return {x + other.x, y + other.y}; }
  FASTRL_INLINE constexpr Vec2 operator-(Vec2 other) const { return {x - other.x, y - other.y}; }
  FASTRL_INLINE constexpr Vec2 operator-() const { return {-x, -y}; }
  template <class Scale>
  FASTRL_INLINE constexpr Vec2 operator*(Scale scale) const {
    return {x * scale, y * scale};
  }
  FASTRL_INLINE constexpr V dot(Vec2 other) const { return x * other.x + y * other.y; }
  FASTRL_INLINE constexpr V cross(Vec2 other) const { return x * other.y - y * other.x; }
  // A quarter turn anticlockwise.
  FASTRL_INLINE constexpr Vec2 left() const { return {-y, x}; }
};
using Point = Vec2<float>;

template <class Mask, class V>
FASTRL_INLINE Vec2<V> choose(Mask mask, Vec2<V> a, Vec2<V> b) {
  return {mask ? a.x : b.x, mask ? a.y : b.y};
}

template <class V>
struct Rotation {
  V sine, cosine;

  // Taylor series within a quarter turn of a multiple of pi, good to 2e-7.
  FASTRL_INLINE explicit Rotation(V angle) {
    const V halves = math::round(angle * (1 / kHalfTurn));
    const V x = angle - halves * 3.140625f - halves * 9.67653589793e-4f, z = x * x;
    const V odd = halves - 2.0f * math::round(halves * 0.5f), sign = 1.0f - 2.0f * (odd * odd);
    sine = (sign * x) * math::polynomial(z, 1.0, -1 / 6.0, 1 / 120.0, -1 / 5040.0, 1 / 362880.0,
                                         -1 / 39916800.0);
    cosine = sign * math::polynomial(z, 1.0, -1 / 2.0, 1 / 24.0, -1 / 720.0, 1 / 40320.0,
                                     -1 / 3628800.0, 1 / 479001600.0);
  }

  template <class T>
  FASTRL_INLINE Vec2<V> apply(Vec2<T> v) const {
    return {cosine * v.x - sine * v.y, sine * v.x + cosine * v.y};
  }
  FASTRL_INLINE Vec2<V> undo(Vec2<V> v) const {
    return {cosine * v.x + sine * v.y, cosine * v.y - sine * v.x};
  }
};

struct Inertia {
  float inverse_mass, inverse_moment;
};

// A pose (the centre of mass and the angle), or its rate of change.
template <class V>
struct Freedoms {
  Vec2<V> linear;
  V angular;

  FASTRL_INLINE void push(Inertia inertia, Vec2<V> impulse, V angular_impulse) {
    linear = linear + impulse * inertia.inverse_mass;
    angular += angular_impulse * inertia.inverse_moment;
  }
  FASTRL_INLINE void pull(Inertia inertia, Vec2<V> impulse, V angular_impulse) {
    push({-inertia.inverse_mass, -inertia.inverse_moment}, impulse, angular_impulse);
  }
};
using Pose = Freedoms<float>;

template <class V>
struct Body {
  Freedoms<V> pose, velocity;

  // Slows a body that would move more than 2 m or a quarter turn at once.
  FASTRL_INLINE void advance(float seconds) {
    const V one = constant<V>(1);
    const V distance = math::sqrt(velocity.linear.dot(velocity.linear)) * seconds;
    const V turn = math::abs(velocity.angular) * seconds;
    velocity.linear = velocity.linear * (2.0f / at_least(distance, 2.0f * one));
    velocity.angular *= (kHalfTurn / 2) / at_least(turn, kHalfTurn / 2 * one);
    pose.linear = pose.linear + velocity.linear * seconds;
    pose.angular += velocity.angular * seconds;
  }
};

}  // namespace fastrl::envs::rigid
