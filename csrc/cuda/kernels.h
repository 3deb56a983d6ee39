// The CUDA kernels as the host calls them. Each call only enqueues work on a stream: it allocates
// nothing, waits for nothing, trusts its arguments, and throws if a launch fails.
#pragma once

#include <string>
#include <vector>

#include "core/rng.h"
#include "envs/buffers.h"
#include "math/adam.h"
#include "math/moments.h"
#include "math/ppo.h"
#include "math/scan.h"
#include "replay/ring.h"

namespace fastrl::cuda {

struct Stream {
  int device;
  std::uintptr_t handle;
};

// A reduction has at most this many partial results. How they are cut and added depends on the
// size alone, so the bits are the same in every run and on every GPU.
constexpr Index kMostParts = 256;
// The doubles of scratch that the loss and Adam take.
constexpr Index kScratchSize = 9 * kMostParts;

template <class T>
void scan(const Scan<T>& scan, Stream stream);

// The ends of ActionParts, where a kernel can read them.
struct Segments {
  static constexpr int kMost = 128;
  int ends[kMost];
};

// Writes a row of d_log_std for every row. An action that is not legal, or a weight that is
// negative or not finite, makes the loss NaN.
template <class T>
void ppo_loss(const PpoBatch<T>& batch, const Segments& segments, const PpoOutputs<T>& outputs,
              Index rows, T* loss, T* stats, double* scratch, Stream stream);

// Logits and `classes`, or with `log_std`, means and `actions`. Outputs that are not finite give
// such a log-probability, but a finite action.
struct Sampling {
  Index rows, size;
  const float *policy, *log_std;
  Noise noise;
  std::uint64_t step;
  Index* classes;
  float *actions, *log_probs;
  float* scratch;  // [rows, 2 * size]
};
void sample(const Sampling& sampling, Stream stream);

// One step of a rollout's fields.
struct Recording {
  float *next_observations, *final_observations, *rewards;
  Flag *terminated, *truncated, *valid;
  double* episode_returns;
  Index* episode_lengths;  // Zero unless an episode has ended.
  float* faults;  // [envs, 2]. Gets a reward, or an entry of an observation, that is not finite.
  double* running_returns;
  Index* running_lengths;
};
// Final observations are kept only where a time limit cut an episode.
void record(const EnvBuffers& envs, const Recording& recording, Stream stream);

// A row that is outside the tables comes out with every bit set, which for floats is NaN.
struct Gathering {
  static constexpr int kMostFields = 8;
  struct Field {
    const char* table;
    char* target;
    Index row_bytes;
  };
  int count;
  Field fields[kMostFields];
  Index table_rows;
  Rows rows;
};
void gather(const Gathering& gathering, Stream stream);

void sample_replay(const replay::Ring& ring, const replay::Draw& draw,
                   const std::vector<replay::Copy>& copies, Stream stream);

// A column with a value that is not finite, or from a row outside the table, stays as it was.
Index moments_scratch_size(Index rows, Index width);
template <class T>
void update_moments(const Moments& moments, const T* table, Index table_rows, Rows rows,
                    double* scratch, Stream stream);

// While `halted` is set, a step changes nothing and gives a norm of -1. A norm that is not finite
// sets it.
struct Adam {
  Index size;
  float *parameters, *means, *squares;
  const float* gradients;
  Index* steps;
  math::AdamSettings settings;
  const double* learning_rate;  // If not null, it replaces that of the settings.
  Flag* halted;
  double *norm, *scratch;
};
void adam(const Adam& adam, Stream stream);

// A step with same-step resets, on a policy's `classes`, or on `actions` clipped to the bounds.
struct EnvStep {
  const double* parameters;
  Index max_episode_steps;
  char* records;
  const Index* classes;
  const float *actions, *low, *high;
  EnvBuffers buffers;
};
struct EnvKind {
  std::string id;
  Index observation_size, action_size, classes, record_bytes, parameter_count;
  void (*step)(const EnvStep& step, Stream stream);
};
const std::vector<EnvKind>& env_kinds();

}  // namespace fastrl::cuda
