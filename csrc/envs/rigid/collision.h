// Where and when a convex polygon meets a line segment, by separating axes. One body at a time:
// this work is rare and full of branches.
#pragma once

#include "envs/rigid/contact.h"

namespace fastrl::envs::rigid {

// Anticlockwise around the centre of mass. Face i runs from corner i to the next.
struct Shape {
  static constexpr int kMostCorners = 6;

  Inertia inertia;
  float friction;
  float reach;  // At least the farthest corner's distance, plus the skin.
  int count;
  Point corners[kMostCorners], normals[kMostCorners];

  FASTRL_INLINE int after(int corner) const { return corner + 1 < count ? corner + 1 : 0; }
};

struct Segment {
  Point start, end, normal;  // The normal is to the left of its direction.

  FASTRL_INLINE Segment seen_from(const Pose& pose) const {
    const Rotation<float> rotation(pose.angular);
    return {rotation.undo(start - pose.linear), rotation.undo(end - pose.linear),
            rotation.undo(normal)};
  }
};

// A direction that may separate the two: a face's normal, or one side of the segment.
struct Axis {
  static constexpr int kLeftSide = -1, kRightSide = -2;

  int face;
  float gap;
};

// Here and below, `near` is the segment in the shape's frame.
FASTRL_LOCAL float gap_along(int face, const Shape& shape, const Segment& near) {
  if (face >= 0) {
    const Point normal = shape.normals[face], corner = shape.corners[face];
    return at_most(normal.dot(near.start - corner), normal.dot(near.end - corner));
  }
  const Point normal = face == Axis::kLeftSide ? near.normal : -near.normal;
  float lowest = normal.dot(shape.corners[0]);
  for (int i = 1; i < shape.count; ++i) lowest = at_most(lowest, normal.dot(shape.corners[i]));
  return lowest - normal.dot(near.start);
}

FASTRL_LOCAL Axis segment_axis(const Shape& shape, const Segment& near) {
  const int side = near.normal.dot(near.start) < 0 ? Axis::kLeftSide : Axis::kRightSide;
  return {side, gap_along(side, shape, near)};
}

FASTRL_LOCAL Axis widest_face_axis(const Shape& shape, const Segment& near) {
  Axis widest{0, gap_along(0, shape, near)};
  for (int face = 1; face < shape.count; ++face) {
    if (const float gap = gap_along(face, shape, near); gap > widest.gap) widest = {face, gap};
  }
  return widest;
}

// Cuts off what lies beyond `limit` along `outward`. False if nothing is left.
FASTRL_LOCAL bool trim(ContactPoint<float> (&ends)[2], Point limit, Point outward, int feature) {
  const float first = outward.dot(ends[0].at - limit), second = outward.dot(ends[1].at - limit);
  if (first <= 0 && second <= 0) return true;
  if (!(first * second < 0)) return false;
  const Point crossing = ends[0].at + (ends[1].at - ends[0].at) * (first / (first - second));
  if (first > 0) ends[0] = ends[1];
  ends[1] = {crossing, float(feature), 0, 0};
  return true;
}

FASTRL_LOCAL Contact<float> find_contact(const Shape& shape, const Pose& pose,
                                         const Segment& segment) {
  const Segment near = segment.seen_from(pose);
  const Axis side = segment_axis(shape, near);
  if (!(side.gap <= kSkin)) return {};
  const Axis face = widest_face_axis(shape, near);
  if (face.gap > kSkin) return {};

  // A near tie goes to the segment, so that the choice does not flicker.
  const bool on_body = face.gap > 0.98f * side.gap + 0.001f;
  const bool left = side.face == Axis::kLeftSide;
  Contact<float> contact{};
  Segment reference;  // Its normal is to the right of its direction.
  ContactPoint<float> ends[2];
  int features;  // The first of four numbers for this pair of faces.
  if (on_body) {
    const int i = face.face;
    reference = {shape.corners[i], shape.corners[shape.after(i)], shape.normals[i]};
    features = 4 * (2 * Shape::kMostCorners + i);
    ends[0] = {near.start, float(features), 0, 0}, ends[1] = {near.end, float(features + 1), 0, 0};
    contact = {0, 0, 1, reference.normal, reference.start, {}};
  } else {
    reference = left ? Segment{near.end, near.start, near.normal}
                     : Segment{near.start, near.end, -near.normal};
    int i = 0;
    for (int other = 1; other < shape.count; ++other) {
      if (reference.normal.dot(shape.normals[other] - shape.normals[i]) < 0) i = other;
    }
    features = 4 * (Shape::kMostCorners + i);
    // A corner is the same point whichever of its faces is the lower.
    ends[0] = {shape.corners[i], float(i), 0, 0};
    ends[1] = {shape.corners[shape.after(i)], float(shape.after(i)), 0, 0};
    contact = {0, 0, 0, left ? segment.normal : -segment.normal, segment.start, {}};
  }

  const Point forward = reference.normal.left();
  if (!trim(ends, reference.start, -forward, features + 2)) return {};
  if (!trim(ends, reference.end, forward, features + 3)) return {};
  int count = 0;
  for (ContactPoint<float> end : ends) {
    if (!(reference.normal.dot(end.at - reference.start) <= kSkin)) continue;
    if (on_body) end.at = pose.linear + Rotation<float>(pose.angular).apply(end.at);
    contact.point[count++] = end;
  }
  contact.points = float(count);
  return count ? contact : Contact<float>{};
}

FASTRL_INLINE Pose between(const Pose& from, const Pose& to, float share) {
  return {from.linear + (to.linear - from.linear) * share,
          from.angular + (to.angular - from.angular) * share};
}

// The fraction of the motion at which the outlines first come within kSlop. It is 1 if they never
// do, or if they overlap from the start.
FASTRL_LOCAL float time_of_impact(const Shape& shape, const Pose& from, const Pose& to,
                                  const Segment& segment) {
  constexpr float tolerance = kSlop / 4;
  const Segment at_end = segment.seen_from(to);
  Segment near = segment.seen_from(from);
  float time = 0;
  // Nothing can hit while some axis separates, so advance to where the widest one stops doing so.
  for (int round = 0; round < 20; ++round) {
    const Axis side = segment_axis(shape, near), face = widest_face_axis(shape, near);
    const Axis axis = face.gap > side.gap ? face : side;
    if (!(axis.gap > 0)) return 1;
    if (axis.gap < kSlop + tolerance) break;
    float early = time, late = 1;
    float early_room = axis.gap - kSlop, late_room = gap_along(axis.face, shape, at_end) - kSlop;
    if (!(late_room <= -tolerance)) return 1;
    for (int trial = 0; trial < 50; ++trial) {
      time = early + (late - early) * (trial % 2 ? early_room / (early_room - late_room) : 0.5f);
      near = segment.seen_from(between(from, to, time));
      const float room = gap_along(axis.face, shape, near) - kSlop;
      if (math::abs(room) < tolerance) break;
      (room > 0 ? early : late) = time;
      (room > 0 ? early_room : late_room) = room;
    }
  }
  return time;
}

}  // namespace fastrl::envs::rigid
