// A revolute joint with a motor and two angle limits (stops), between a base and a limb.
#pragma once

#include "envs/rigid/body.h"

namespace fastrl::envs::rigid {

struct HingeDesign {
  Inertia base, limb;
  Point base_anchor, limb_anchor;  // From each centre of mass.
  float lowest, highest;           // The stops, as the limb's angle less the base's.
  float motor_speed, motor_impulse;

  FASTRL_INLINE constexpr float moment() const {
    return 1 / (base.inverse_moment + limb.inverse_moment);
  }
};

// The joint's persistent state: the impulses from which the next step warm-starts.
template <class V>
struct Hinge {
  Vec2<V> pin;
  V motor, stop;
  V side;  // -1 against the lowest stop, 1 against the highest, and otherwise 0.
};

// The joint's point constraint (the pin) at the bodies' current angles.
template <class V>
struct Pin {
  Vec2<V> base_arm, limb_arm;
  V mass_xx, mass_xy, mass_yy;

  Pin() = default;
  FASTRL_INLINE Pin(const HingeDesign& d, V base_angle, V limb_angle)
      : base_arm(Rotation<V>(base_angle).apply(d.base_anchor)),
        limb_arm(Rotation<V>(limb_angle).apply(d.limb_anchor)) {
    const Vec2<V> a = base_arm * d.base.inverse_moment, b = limb_arm * d.limb.inverse_moment;
    const float linear = d.base.inverse_mass + d.limb.inverse_mass;
    const V xx = linear + a.y * base_arm.y + b.y * limb_arm.y;
    const V yy = linear + a.x * base_arm.x + b.x * limb_arm.x;
    const V xy = a.x * base_arm.y + b.x * limb_arm.y;
    const V scale = 1.0f / (xx * yy - xy * xy);
    mass_xx = yy * scale, mass_xy = xy * scale, mass_yy = xx * scale;
  }

  // The impulse that changes the anchors' relative velocity by `change`.
  FASTRL_INLINE Vec2<V> impulse_for(Vec2<V> change) const {
    return {mass_xx * change.x + mass_xy * change.y, mass_xy * change.x + mass_yy * change.y};
  }

  FASTRL_INLINE void apply(const HingeDesign& d, Vec2<V> impulse, V twist, Freedoms<V>& base,
                           Freedoms<V>& limb) const {
    base.pull(d.base, impulse, base_arm.cross(impulse) + twist);
    limb.push(d.limb, impulse, limb_arm.cross(impulse) + twist);
  }
};

// A hinge's part in one step's velocity iterations: the motor, and then the pin and the stop
// together. The motor and the stop both only twist, so the pin's impulse and every change of
// velocity are linear in two things: how far the limb's anchor lags, and the whole twist. With
// those coefficients at hand, an iteration is two clamps and few operations that wait for another.
template <class V>
class HingeSolver {
 public:
  // Also applies the last step's impulses.
  FASTRL_INLINE void begin(const HingeDesign& d, Hinge<V>& hinge, Body<V>& base, Body<V>& limb) {
    pin_ = Pin<V>(d, base.pose.angular, limb.pose.angular);
    const Vec2<V> base_lever = pin_.base_arm.left() * d.base.inverse_moment;
    const Vec2<V> limb_lever = pin_.limb_arm.left() * d.limb.inverse_moment;
    base_spin_per_lag_ = pin_.impulse_for(base_lever);
    limb_spin_per_lag_ = pin_.impulse_for(limb_lever);
    pin_per_twist_ = base_spin_per_lag_ + limb_spin_per_lag_;
    base_spin_per_twist_ = d.base.inverse_moment - base_lever.dot(pin_per_twist_);
    limb_spin_per_twist_ = d.limb.inverse_moment - limb_lever.dot(pin_per_twist_);
    stop_moment_ = 1.0f / (base_spin_per_twist_ + limb_spin_per_twist_);

    const V angle = limb.pose.angular - base.pose.angular, one = constant<V>(1);
    const V side = angle <= d.lowest ? -one : angle >= d.highest ? one : V{};
    hinge.stop = side == hinge.side ? hinge.stop : V{};
    hinge.side = side;
    least_stop_ = side > 0.0f ? constant<V>(-1e30) : V{};
    most_stop_ = side < 0.0f ? constant<V>(1e30) : V{};
    pin_.apply(d, hinge.pin, hinge.motor + hinge.stop, base.velocity, limb.velocity);
  }

  FASTRL_INLINE void iterate(const HingeDesign& d, Hinge<V>& hinge, Freedoms<V>& base_velocity,
                             Freedoms<V>& limb_velocity) const {
    const Freedoms<V> base = base_velocity, limb = limb_velocity;
    const V wanted =
        (hinge.motor + d.moment() * d.motor_speed) + d.moment() * (base.angular - limb.angular);
    const V motor = math::clamp(wanted, -d.motor_impulse, d.motor_impulse);
    const V unstopped = (motor - hinge.motor) - hinge.stop;

    const Vec2<V> drift = base.linear - limb.linear;
    const Vec2<V> lag{drift.x - pin_.base_arm.y * base.angular + pin_.limb_arm.y * limb.angular,
                      drift.y + pin_.base_arm.x * base.angular - pin_.limb_arm.x * limb.angular};
    const V base_spin = base.angular - base_spin_per_lag_.dot(lag);
    const V limb_spin = limb.angular + limb_spin_per_lag_.dot(lag);
    const V locking = stop_moment_ * (base_spin - limb_spin);
    const V twist = at_most(at_least(locking, unstopped + least_stop_), unstopped + most_stop_);
    const Vec2<V> impulse = pin_.impulse_for(lag) - pin_per_twist_ * twist;

    base_velocity = {base.linear - impulse * d.base.inverse_mass,
                     base_spin - base_spin_per_twist_ * twist};
    limb_velocity = {limb.linear + impulse * d.limb.inverse_mass,
                     limb_spin + limb_spin_per_twist_ * twist};
    hinge.pin = hinge.pin + impulse, hinge.motor = motor, hinge.stop = twist - unstopped;
  }

 private:
  Pin<V> pin_;
  Vec2<V> base_spin_per_lag_, limb_spin_per_lag_, pin_per_twist_;
  V base_spin_per_twist_, limb_spin_per_twist_;
  V stop_moment_, least_stop_, most_stop_;
};

// Moves the bodies back towards the stop and the pin. Returns whether they were near enough before.
template <class V>
FASTRL_INLINE auto mend(const HingeDesign& d, const Hinge<V>& hinge, Freedoms<V>& base,
                        Freedoms<V>& limb) {
  const V angle = limb.angular - base.angular;
  const V excess = hinge.side * (hinge.side < 0.0f ? angle - d.lowest : angle - d.highest);
  const V twist = hinge.side * d.moment() * math::clamp(excess - kAngleSlop, 0, 4 * kAngleSlop);
  base.angular += d.base.inverse_moment * twist;
  limb.angular -= d.limb.inverse_moment * twist;

  const Pin<V> pin(d, base.angular, limb.angular);
  const Vec2<V> gap = (base.linear - limb.linear) + (pin.base_arm - pin.limb_arm);
  pin.apply(d, pin.impulse_for(gap), V{}, base, limb);
  return gap.dot(gap) <= kSlop * kSlop && excess <= kAngleSlop;
}

}  // namespace fastrl::envs::rigid
