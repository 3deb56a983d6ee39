// Copies what the environments returned into the rollout, refusing anything that is not finite,
// and keeps the episodes' returns and lengths.
#pragma once

#include <vector>

#include "core/common.h"

namespace fastrl {

// The latest step of `envs` environments. A row that is not valid only reset its environment.
struct EnvBuffers {
  Index envs, observation_size;
  const float *observations, *final_observations;
  const double* rewards;
  const Flag *terminated, *truncated, *valid;
};

// Time-major [steps, envs, ...] fields.
struct RolloutFields {
  Index steps;
  float *observations, *rewards;
  Flag *terminated, *truncated, *valid;
};

struct Episode {
  double total_reward;
  Index length;
};

// What has ended since it was last taken.
struct Endings {
  std::vector<Episode> episodes;
  // Where a time limit cut an episode: the flat row, and the observation to bootstrap from.
  std::vector<Index> truncated_rows;
  std::vector<float> final_observations;
};

// Names the first environment whose latest step holds NaN or an infinity, and where.
struct NotFinite {
  Index env = -1;
  const char* field = nullptr;
  double value = 0;
};
NotFinite find_not_finite(const EnvBuffers& buffers);

class Recorder {
 public:
  Recorder(const EnvBuffers& buffers, const RolloutFields& rollout)
      : buffers_(buffers), rollout_(rollout), running_(buffers.envs) {}

  Index steps() const { return rollout_.steps; }

  // Stores the current observations as those of `step`.
  void record_observations(Index step);
  // Stores the outcome of `step`, and the observations of the next one if the rollout has it.
  void record_outcome(Index step);
  Endings take_endings();

 private:
  EnvBuffers buffers_;
  RolloutFields rollout_;
  std::vector<Episode> running_;
  Endings endings_;
};

}  // namespace fastrl
