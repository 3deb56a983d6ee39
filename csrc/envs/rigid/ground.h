// The ground, a chain of evenly spaced edges, and one body's collisions with it: which edges the
// body touches, and the impacts that a step would otherwise tunnel through.
#pragma once

#include "envs/rigid/collision.h"

namespace fastrl::envs::rigid {

struct Ground {
  static constexpr int kEdges = 10;
  // Wider than any body, so that a body touches at most two edges.
  static constexpr float kSpacing = 2;

  float heights[kEdges + 1];

  FASTRL_INLINE Segment edge(int i) const {
    const float rise = heights[i + 1] - heights[i];
    const float scale = 1 / math::sqrt(kSpacing * kSpacing + rise * rise);
    return {{kSpacing * float(i), heights[i]},
            {kSpacing * float(i + 1), heights[i + 1]},
            {-rise * scale, kSpacing * scale}};
  }

  // A bit for each edge that may come within `reach` of a centre on its way between two points.
  FASTRL_INLINE unsigned edges_near(Point from, Point to, float reach) const {
    const float bottom = at_most(from.y, to.y) - reach;
    const int last = edge_under(at_least(from.x, to.x) + reach);
    unsigned edges = 0;
    for (int i = edge_under(at_most(from.x, to.x) - reach); i <= last; ++i) {
      edges |= unsigned(bottom <= at_least(heights[i], heights[i + 1])) << i;
    }
    return edges;
  }

 private:
  static FASTRL_INLINE int edge_under(float x) {
    return x > 0 ? int(at_most(x / kSpacing, float(kEdges - 1))) : 0;
  }
};

struct Footing {
  Contact<float> contacts[2];  // Those that touch come first.
  // As Gymnasium's listener has it: set when a contact begins, and cleared when one ends, even if
  // another goes on.
  float touching;
  float has_touched;
};

// Finds the contacts at `pose`. Points that persist keep their impulses.
FASTRL_LOCAL void update_footing(const Shape& shape, const Pose& pose, const Ground& ground,
                                 Footing& footing) {
  const unsigned edges = ground.edges_near(pose.linear, pose.linear, shape.reach);
  if (!edges && footing.contacts[0].points == 0) return;
  const Footing before = footing;
  int count = 0, kept = 0;
  for (int edge = Ground::kEdges - 1; edge >= 0 && count < 2; --edge) {
    if (!(edges >> edge & 1)) continue;
    Contact<float> contact = find_contact(shape, pose, ground.edge(edge));
    if (contact.points == 0) continue;
    contact.edge = float(edge);
    for (const Contact<float>& old : before.contacts) {
      if (old.points == 0 || old.edge != contact.edge) continue;
      ++kept;
      for (int i = 0; i < int(contact.points); ++i) {
        for (int j = 0; j < 2 && float(j) < old.points; ++j) {
          if (old.point[j].feature != contact.point[i].feature) continue;
          contact.point[i].push = old.point[j].push, contact.point[i].rub = old.point[j].rub;
        }
      }
    }
    footing.contacts[count++] = contact;
  }
  for (int i = count; i < 2; ++i) footing.contacts[i] = {};
  if (kept < count) footing.touching = footing.has_touched = 1;
  if (kept < (before.contacts[0].points > 0) + (before.contacts[1].points > 0)) {
    footing.touching = 0;
  }
}

// Lifts the body clear, and stops its approach. Joints take no part, and the impulses are not kept.
FASTRL_LOCAL void absorb_impact(const Shape& shape, Footing footing, Body<float>& body) {
  const int count = footing.contacts[1].points > 0 ? 2 : 1;
  for (int iteration = 0; iteration < 20; ++iteration) {
    float deepest = 0;
    for (int i = 0; i < count; ++i) {
      deepest = at_least(deepest, lift(shape.inertia, footing.contacts[i], 0.75f, body.pose));
    }
    if (deepest <= 1.5f * kSlop) break;
  }
  ContactSolver<float> solvers[2];
  for (int i = 0; i < count; ++i) {
    for (ContactPoint<float>& point : footing.contacts[i].point) point.push = point.rub = 0;
    solvers[i].begin(shape.inertia, footing.contacts[i], body);
  }
  for (int iteration = 0; iteration < kVelocityIterations; ++iteration) {
    const Freedoms<float> before = body.velocity;
    for (int i = 0; i < count; ++i) {
      solvers[i].iterate(shape.inertia, shape.friction, footing.contacts[i], body.velocity);
    }
    // Unlike the jointed bodies, one body alone converges in a few iterations.
    const Point change = body.velocity.linear - before.linear;
    const float turn = body.velocity.angular - before.angular;
    if (change.dot(change) + turn * turn < 1e-11f) break;
  }
}

// Continuous collision: takes the body back to each impact on its way from `start`, and on from
// there for the rest of the step.
FASTRL_LOCAL void resolve_impacts(const Shape& shape, Pose start, float seconds,
                                  const Ground& ground, Body<float>& body, Footing& footing) {
  constexpr int most_impacts = 9;
  std::uint8_t impacts[Ground::kEdges] = {};
  for (;;) {
    const unsigned edges = ground.edges_near(start.linear, body.pose.linear, shape.reach);
    float soonest = 1 - 1e-6f;
    int hit = -1;
    for (int edge = 0; edges >> edge; ++edge) {
      if (!(edges >> edge & 1) || impacts[edge] >= most_impacts) continue;
      const float time = time_of_impact(shape, start, body.pose, ground.edge(edge));
      if (time < soonest) soonest = time, hit = edge;
    }
    if (hit < 0) return;
    ++impacts[hit];
    const Pose pose = between(start, body.pose, soonest);
    if (find_contact(shape, pose, ground.edge(hit)).points == 0) {
      impacts[hit] = most_impacts;  // It only grazes an end.
      continue;
    }
    body.pose = pose;
    update_footing(shape, pose, ground, footing);
    absorb_impact(shape, footing, body);
    start = body.pose;
    seconds *= 1 - soonest;
    body.advance(seconds);
  }
}

}  // namespace fastrl::envs::rigid
