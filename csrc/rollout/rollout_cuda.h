// Records steps into a rollout on a GPU, and gathers samples from it.
#pragma once

#include "core/cuda.h"
#include "envs/buffers.h"

namespace fastrl::cuda {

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

}  // namespace fastrl::cuda
