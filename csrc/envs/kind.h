// The environment descriptor, `Kind`: an environment as the rest of the core sees it, whichever
// header defined it.
#pragma once

#include <limits>

#include "envs/buffers.h"
#include "envs/pcg64.h"

namespace fastrl::envs {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Interval {
  double low, high;
};

// A keyword argument, or an entry of reset's `options`. Its bounds are exclusive.
struct Parameter {
  enum Use { kNumber, kSwitch, kResetOption };

  const char* name;
  double fallback;
  Use use = kNumber;
  Interval allowed = {-kInfinity, kInfinity};
};

// Each environment instance is one record of plain data: this header, and then the environment's
// own state. Users store records, so a change to any layout needs a new state version in
// fastrl/_envs/native/state.py.
struct RecordHeader {
  Pcg64 random;
  std::uint64_t steps;
  std::uint64_t running;  // Zero before the first reset, and from an episode's end to the next.

  FASTRL_INLINE void begin() { steps = 0, running = 1; }
};

// Call this after an instance's step. It applies the time limit (zero means none), keeps the final
// observation if the episode has ended, and returns whether it has.
FASTRL_INLINE bool count_step(RecordHeader& episode, Index limit, const EnvBuffers& b, Index env) {
  b.truncated[env] = ++episode.steps == std::uint64_t(limit);
  if (!b.terminated[env] && !b.truncated[env]) return false;
  const Index at = env * b.observation_size;
  for (Index i = 0; i < b.observation_size; ++i)
    b.final_observations[at + i] = b.observations[at + i];
  episode.running = 0;
  return true;
}

// The most instances that one call of a descriptor's `reset` or `step` takes.
constexpr int kMostCopies = 64;

// The buffers of a reset or a step. All but `parameters` have a row for each instance.
struct CopyTables {
  const double* parameters;
  void* records;
  const float* actions;
  float* observations;
  double* rewards;
  Flag* terminated;
};

struct Kind {
  const char* id;
  int observation_size, action_size, classes;
  Index max_episode_steps, record_bytes;
  const Parameter* parameters;
  int parameter_count;
  void (*bounds)(const double* parameters, Interval* observations, Interval* actions);
  void (*reset)(const CopyTables& tables, Rows rows);
  void (*step)(const CopyTables& tables, Rows rows);
};

struct Kinds {
  const Kind* first;
  int count;
};

}  // namespace fastrl::envs
