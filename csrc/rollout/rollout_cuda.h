// Records steps into a rollout on a GPU, and gathers samples from it.
#pragma once

#include "core/cuda.h"
#include "envs/buffers.h"

namespace fastrl::cuda {

// A rollout's fields. A row is one step of one environment.
struct Recording {
  float *final_observations, *rewards;
  Flag *terminated, *truncated, *valid;
  double* episode_returns;
  Index* episode_lengths;  // Zero unless an episode has ended.
  float* faults;  // [rows, 2]. Gets a reward, or an entry of an observation, that is not finite.
  // These two have an entry for each environment.
  double* running_returns;
  Index* running_lengths;
  // On-policy algorithms need `final_observations` only where a time limit truncated an episode.
  // For a replay buffer, every row gets the observation that its step produced.
  bool keeps_every_successor;
};

// Records one step, whose rows are the environments.
void record(const EnvBuffers& envs, const Recording& recording, float* next_observations,
            Stream stream);

// Collects all that the host needs to know of a rollout, so that one device-to-host copy is enough.
struct RolloutSummary {
  // The counts of faulty rows, valid rows, truncated rows and ended episodes.
  static constexpr int kCounts = 4;
  // An episode's row, return and length, and whether it terminated.
  static constexpr int kPerEpisode = 4;
  static constexpr Index kScratchSize = kCounts * kMostParts;

  Index members, rows, most_episodes;
  const float *log_probs, *faults;
  const Flag *terminated, *truncated, *valid;
  const double* episode_returns;
  const Index* episode_lengths;
  Index *valid_rows, *truncated_rows;  // [members, rows]. Each list is in ascending order.
  double* summary;  // For each member, the counts, and then the last `most_episodes` episodes.
  Index* scratch;   // [members, kScratchSize]
};
void summarize(const RolloutSummary& rollout, Stream stream);

// Gathers the same rows of several tensors in one launch. A row that is out of range comes out with
// every bit set, which for floats is NaN.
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

}  // namespace fastrl::cuda
