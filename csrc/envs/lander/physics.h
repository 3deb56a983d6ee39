// One physics step of many landers. The solver's iterations are nearly all of the cost, and each
// depends on the one before, so the parallelism is across landers: one per SIMD lane, with several
// vectors interleaved to hide the latency. A lander's result never depends on the others in its
// vector.
#pragma once

#include "envs/lander/craft.h"

namespace fastrl::envs::lander {

constexpr int kVectorsInTurn = 4;

// The landers in one vector.
template <class V>
class Squadron {
 public:
  FASTRL_INLINE void load(Craft* const* crafts, int count) {
    in_contact_ = 0;
    for (int lane = 0; lane < math::kWidth<V>; ++lane) {
      const Craft& craft = *crafts[lane < count ? lane : 0];
      math::put_lane(frame_, lane, craft.frame);
      in_contact_ |= slots_in_contact(craft);
    }
    for_contacts([&](int body, int i) {
      for (int lane = 0; lane < math::kWidth<V>; ++lane) {
        const Craft& craft = *crafts[lane < count ? lane : 0];
        math::put_lane(contacts_[body][i], lane, craft.footings[body].contacts[i]);
      }
      contact_solvers_[body][i].begin(inertia_of(body), contacts_[body][i], frame_.bodies[body]);
    });
    for (int leg = kLegs - 1; leg >= 0; --leg) {
      hinge_solvers_[leg].begin(hinge_of(leg), frame_.hinges[leg], frame_.bodies[kHull],
                                frame_.bodies[leg]);
    }
  }

  template <int Leg>
  FASTRL_INLINE void iterate_hinge() {
    constexpr HingeDesign design = hinge_of(Leg);
    hinge_solvers_[Leg].iterate(design, frame_.hinges[Leg], frame_.bodies[kHull].velocity,
                                frame_.bodies[Leg].velocity);
  }

  template <int Part>
  FASTRL_INLINE void iterate_contacts() {
    for (int i = 0; i < 2 && in_contact_ >> (2 * Part + i) & 1; ++i) {
      contact_solvers_[Part][i].iterate(inertia_of(Part), friction_of(Part), contacts_[Part][i],
                                        frame_.bodies[Part].velocity);
    }
  }

  FASTRL_INLINE void advance() {
    for (Body<V>& body : frame_.bodies) body.advance(kTimeStep);
    settled_ = V{};
  }

  // One position iteration, for the landers that still need it. Returns whether any needs more.
  FASTRL_INLINE bool settle() {
    Freedoms<V> poses[kBodies];
    for (int body = 0; body < kBodies; ++body) poses[body] = frame_.bodies[body].pose;
    V deepest{};
    for_contacts([&](int body, int i) {
      deepest = at_least(deepest, lift(inertia_of(body), contacts_[body][i], 0.2f, poses[body]));
    });
    auto near_enough = deepest <= 3 * kSlop;
    for (int leg = kLegs - 1; leg >= 0; --leg) {
      const auto whole = mend(hinge_of(leg), frame_.hinges[leg], poses[kHull], poses[leg]);
      near_enough = near_enough && whole;
    }
    const auto done = settled_ > 0.0f;
    for (int body = 0; body < kBodies; ++body) {
      Freedoms<V>& pose = frame_.bodies[body].pose;
      pose = {choose(done, pose.linear, poses[body].linear),
              done ? pose.angular : poses[body].angular};
    }
    settled_ = near_enough ? constant<V>(1) : settled_;
    return math::any(settled_ == 0.0f);
  }

  // Returns whether that lander's position iterations converged.
  FASTRL_INLINE bool store(int lane, Craft& craft) const {
    math::take_lane(frame_, lane, craft.frame);
    for_contacts([&](int body, int i) {
      Contact<float>& contact = craft.footings[body].contacts[i];
      if (contact.points > 0) math::take_lane(contacts_[body][i], lane, contact);
    });
    return math::lane_of(settled_, lane) > 0;
  }

  // Bit 2 * body + i is for that body's contact i.
  static FASTRL_INLINE unsigned slots_in_contact(const Craft& craft) {
    unsigned slots = 0;
    for (int slot = 0; slot < 2 * kBodies; ++slot) {
      slots |= unsigned(craft.footings[slot / 2].contacts[slot % 2].points > 0) << slot;
    }
    return slots;
  }

 private:
  template <class Visit>
  FASTRL_INLINE void for_contacts(const Visit& visit) const {
    for (int slot = 0; in_contact_ >> slot; ++slot) {
      if (in_contact_ >> slot & 1) visit(slot / 2, slot % 2);
    }
  }

  Frame<V> frame_;
  HingeSolver<V> hinge_solvers_[kLegs];
  V settled_;
  unsigned in_contact_;
  Contact<V> contacts_[kBodies][2];
  ContactSolver<V> contact_solvers_[kBodies][2];
};

// A lander that has been all but still for half a second sleeps, which counts as a landing.
FASTRL_LOCAL void finish_step(Craft& craft, const Pose* starts, bool settled) {
  constexpr float still_speed = 0.01f, still_spin = 2 * kHalfTurn / 180;
  bool still = true;
  for (const Body<float>& body : craft.frame.bodies) {
    const Freedoms<float>& v = body.velocity;
    still &= v.linear.dot(v.linear) <= still_speed * still_speed;
    still &= v.angular * v.angular <= still_spin * still_spin;
  }
  craft.resting_seconds = still ? craft.resting_seconds + kTimeStep : 0;
  craft.asleep = settled && craft.resting_seconds >= 0.5f;
  constexpr Shape hull = hull_shape(), leg = leg_shape();
  for (int i = 0; i < kBodies; ++i) {
    Body<float>& body = craft.frame.bodies[i];
    if (craft.asleep) {
      body.velocity = {};
    } else {
      resolve_impacts(i == kHull ? hull : leg, starts[i], kTimeStep, craft.ground, body,
                      craft.footings[i]);
    }
  }
}

template <class V, int Vectors>
FASTRL_LOCAL void solve(Craft* const* crafts, int count) {
  constexpr int width = math::kWidth<V>;
  Squadron<V> squadrons[Vectors];
  const int used = int(ceil_div(count, width));
  for (int i = 0; i < used; ++i) squadrons[i].load(crafts + i * width, count - i * width);
  // The iterations do not converge, so their number and their order are part of the task.
  for (int iteration = 0; iteration < kVelocityIterations; ++iteration) {
    for (int i = 0; i < used; ++i) squadrons[i].template iterate_hinge<1>();
    for (int i = 0; i < used; ++i) squadrons[i].template iterate_hinge<0>();
    for (int i = 0; i < used; ++i) squadrons[i].template iterate_contacts<1>();
    for (int i = 0; i < used; ++i) squadrons[i].template iterate_contacts<kHull>();
    for (int i = 0; i < used; ++i) squadrons[i].template iterate_contacts<0>();
  }
  for (int i = 0; i < used; ++i) {
    squadrons[i].advance();
    for (int round = 0; round < kPositionIterations && squadrons[i].settle();) ++round;
  }
  for (int i = 0; i < count; ++i) {
    Pose starts[kBodies];
    for (int body = 0; body < kBodies; ++body) starts[body] = crafts[i]->frame.bodies[body].pose;
    finish_step(*crafts[i], starts, squadrons[i / width].store(i % width, *crafts[i]));
  }
}

// Steps up to `Most` landers, whose velocities already hold this step's thrust and wind.
template <int Bytes, int Most>
FASTRL_LARGE void step_crafts(Craft* const* crafts, int count, float gravity) {
  using V = math::Lanes<float, Bytes>;
  constexpr Shape hull = hull_shape(), leg = leg_shape();
  // Sorts the landers in flight together at the front, so that their vectors can skip the contacts.
  Craft* sorted[Most];
  unsigned slots[Most];
  for (int i = 0; i < count; ++i) {
    Craft& craft = *crafts[i];
    for (int part = 0; part < kBodies; ++part) {
      Body<float>& body = craft.frame.bodies[part];
      body.velocity.linear.y += gravity * kTimeStep;
      update_footing(part == kHull ? hull : leg, body.pose, craft.ground, craft.footings[part]);
    }
    const unsigned own = Squadron<V>::slots_in_contact(craft);
    int place = i;
    for (; place > 0 && slots[place - 1] > own; --place) {
      sorted[place] = sorted[place - 1], slots[place] = slots[place - 1];
    }
    sorted[place] = &craft, slots[place] = own;
  }
  constexpr int vectors = least(kVectorsInTurn, ceil_div(Most, math::kWidth<V>));
  constexpr int at_once = vectors * math::kWidth<V>;
  for (int first = 0; first < count; first += at_once) {
    solve<V, vectors>(sorted + first, int(least(at_once, count - first)));
  }
}

}  // namespace fastrl::envs::lander
