// A body's contact with the fixed ground: friction, and a normal impulse at one or two points.
// There is no restitution.
#pragma once

#include "envs/rigid/body.h"

namespace fastrl::envs::rigid {

template <class V>
struct ContactPoint {
  Vec2<V> at;
  V feature;    // Identifies the point in the next step, which warm-starts from its impulses.
  V push, rub;  // The normal impulse and the friction impulse.
};

// A face of one shape, and the points of the other that touch it. Each is in its own shape's
// frame. All zeros is no contact.
template <class V>
struct Contact {
  V points;
  V edge;          // The index of the ground's edge.
  V face_on_body;  // 0 or 1.
  Vec2<V> face_normal, face_origin;
  ContactPoint<V> point[2];
};

// One of the points, for a body at some pose.
template <class V>
struct Touch {
  Vec2<V> normal;  // From the ground to the body.
  Vec2<V> arm;     // From the body's centre.
  V gap;           // Between the outlines.

  FASTRL_INLINE Touch(const Contact<V>& c, int index, Vec2<V> centre, const Rotation<V>& rotation) {
    const auto on_body = c.face_on_body > 0.0f;
    const Vec2<V> at = c.point[index].at;
    normal = choose(on_body, -rotation.apply(c.face_normal), c.face_normal);
    const Vec2<V> body_side = rotation.apply(choose(on_body, c.face_origin, at));
    const Vec2<V> ground_side = choose(on_body, at, c.face_origin) - centre;
    arm = choose(on_body, ground_side, body_side);
    gap = normal.dot(body_side - ground_side);
  }
};

// A contact's part in one step's velocity iterations. A point that is absent has no mass.
template <class V>
class ContactSolver {
 public:
  // Also applies the impulses that the contact holds.
  FASTRL_INLINE void begin(Inertia inertia, Contact<V>& c, Body<V>& body) {
    const Rotation<V> rotation(body.pose.angular);
    for (int i = 0; i < 2; ++i) {
      const Touch<V> touch(c, i, body.pose.linear, rotation);
      // Impulses act midway between the outlines.
      const Vec2<V> arm = touch.arm + touch.normal * (touch.gap * (c.face_on_body - 0.5f));
      normal_ = touch.normal;
      push_arm_[i] = arm.cross(normal_);
      rub_arm_[i] = arm.dot(normal_);
      response_[i] = inertia.inverse_mass + inertia.inverse_moment * push_arm_[i] * push_arm_[i];
    }
    coupling_ = inertia.inverse_mass + inertia.inverse_moment * push_arm_[0] * push_arm_[1];
    const V determinant = response_[0] * response_[1] - coupling_ * coupling_;
    // Two points that nearly coincide count as one.
    const auto pair = c.points > 1.0f && response_[0] * response_[0] < 1000.0f * determinant;
    const V inverse = pair ? 1.0f / determinant : V{};
    pair_mass_[0] = coupling_ * inverse, pair_mass_[1] = response_[0] * inverse;
    for (int i = 0; i < 2; ++i) {
      const auto present = i == 0 ? c.points > 0.0f : pair;
      const V rub_response =
          inertia.inverse_mass + inertia.inverse_moment * rub_arm_[i] * rub_arm_[i];
      push_mass_[i] = present ? 1.0f / response_[i] : V{};
      rub_mass_[i] = present ? 1.0f / rub_response : V{};
      ContactPoint<V>& point = c.point[i];
      point.push = present ? point.push : V{}, point.rub = present ? point.rub : V{};
      body.velocity.push(inertia, normal_ * point.push + normal_.left() * point.rub,
                         push_arm_[i] * point.push + rub_arm_[i] * point.rub);
    }
  }

  FASTRL_INLINE void iterate(Inertia inertia, float friction, Contact<V>& c,
                             Freedoms<V>& velocity) const {
    V slide = normal_.cross(velocity.linear), spin = velocity.angular, rubbed[2];
    for (int i = 0; i < 2; ++i) {
      const V grip = friction * c.point[i].push;
      const V wanted = c.point[i].rub - rub_mass_[i] * (slide + rub_arm_[i] * spin);
      const V rub = at_most(at_least(wanted, -grip), grip);
      rubbed[i] = rub - c.point[i].rub;
      c.point[i].rub = rub;
      slide += inertia.inverse_mass * rubbed[i];
      spin += inertia.inverse_moment * rub_arm_[i] * rubbed[i];
    }

    // How fast each point would sink if neither pushed.
    const V rise = normal_.dot(velocity.linear), old0 = c.point[0].push, old1 = c.point[1].push;
    const V sink0 = (response_[0] * old0 + coupling_ * old1 - rise) - push_arm_[0] * spin;
    const V sink1 = (coupling_ * old0 + response_[1] * old1 - rise) - push_arm_[1] * spin;
    // Solves for both normal impulses at once. The second is either what its point needs alone or
    // what it needs together with the first: the smaller if the first lifts that point, and the
    // larger if the first presses it down.
    const V alone = push_mass_[1] * sink1, helped = pair_mass_[1] * sink1 - pair_mass_[0] * sink0;
    const V push1 =
        at_least(coupling_ > 0.0f ? at_most(alone, helped) : at_least(alone, helped), V{});
    const V push0 = at_least(push_mass_[0] * (sink0 - coupling_ * push1), V{});
    c.point[0].push = push0, c.point[1].push = push1;

    const V pushed0 = push0 - old0, pushed1 = push1 - old1;
    const V along = pushed0 + pushed1, across = rubbed[0] + rubbed[1];
    velocity.angular = spin;
    velocity.push(inertia,
                  {normal_.x * along - normal_.y * across, normal_.y * along + normal_.x * across},
                  push_arm_[0] * pushed0 + push_arm_[1] * pushed1);
  }

 private:
  Vec2<V> normal_;
  V push_arm_[2], rub_arm_[2], push_mass_[2], rub_mass_[2];
  V response_[2], coupling_, pair_mass_[2];
};

// Lifts the body by `share` of each point's overlap. Returns the deepest overlap before, or zero.
template <class V>
FASTRL_INLINE V lift(Inertia inertia, const Contact<V>& c, float share, Freedoms<V>& pose) {
  V deepest{};
  for (int i = 0; i < 2; ++i) {
    const auto present = c.points > float(i);
    if (!math::any(present)) break;
    const Touch<V> touch(c, i, pose.linear, Rotation<V>(pose.angular));
    const V overlap = present ? kSkin - touch.gap : V{}, lever = touch.arm.cross(touch.normal);
    const V impulse = math::clamp(share * (overlap - kSlop), 0, 0.2) /
                      (inertia.inverse_mass + inertia.inverse_moment * lever * lever);
    pose.push(inertia, touch.normal * impulse, lever * impulse);
    deepest = at_least(deepest, overlap);
  }
  return deepest;
}

}  // namespace fastrl::envs::rigid
