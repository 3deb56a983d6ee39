// Copies what the environments returned into the rollout, refusing anything that is not finite,
// and keeps the episodes' returns and lengths.
#pragma once

#include <vector>

#include "envs/buffers.h"

namespace fastrl {

// Time-major [steps, envs, ...] fields.
struct RolloutFields {
  Index steps;
  float *observations, *rewards;
  Flag *terminated, *truncated, *valid;
  // The return and length of each environment's current episode. They persist across rollouts.
  double* running_returns;
  Index* running_lengths;
  float* next_observations = nullptr;  // What each step produced, before any reset.
};

struct Episode {
  double total_reward;
  Index length;
};

struct FinishedEpisode {
  Index row;  // In the flattened rollout.
  Episode episode;
  // If the episode was truncated, the observation to bootstrap from. Empty if it terminated.
  std::vector<float> final_observation;
};

// Names the first environment whose latest step holds NaN or an infinity, and where.
struct NotFinite {
  Index env = -1;
  const char* field = nullptr;
  double value = 0;
};
// Here and below, `envs` is a range. Calls on different ranges may run at the same time.
NotFinite find_not_finite(const EnvBuffers& buffers, Rows envs);

class Recorder {
 public:
  Recorder(const EnvBuffers& buffers, const RolloutFields& rollout)
      : buffers_(buffers), rollout_(rollout) {}

  Index steps() const { return rollout_.steps; }
  const EnvBuffers& buffers() const { return buffers_; }

  void keep_next_observations(float* table) { rollout_.next_observations = table; }

  // Stores the current observations as those of `step`.
  void record_observations(Index step, Rows envs);
  // Stores the outcome of `step`, and the observations of the next one if the rollout has it.
  void record_outcome(Index step, Rows envs, std::vector<FinishedEpisode>& finished);

 private:
  const EnvBuffers& buffers_;
  RolloutFields rollout_;
};

}  // namespace fastrl
