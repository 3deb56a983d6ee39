#pragma once

#include <array>
#include <memory>

#include "bindings/action_parts.h"
#include "ops/distributions/exploration.h"
#include "ops/distributions/sde_noise.h"
#include "rollout/recorder.h"

namespace fastrl {

// Samples actions from one step's policy outputs, and writes them into time-major [steps, rows,
// ...] fields. `exploring` holds the tensors of an `Exploration`, in the order of its fields.
struct BoundSampler {
  Arguments tensors;
  BoundParts parts;
  PolicyOutputs outputs;
  SampledActions fields{};
  Index steps, rows;
  Noise noise;
  int threads;
  std::optional<Exploration> exploration;
  std::optional<EpsilonGreedy> epsilon_greedy;
  std::unique_ptr<SdeNoise> sde_noise;

  BoundSampler(py::handle policy, py::handle log_std, py::handle actions, py::handle log_probs,
               std::uint64_t noise_key, Index thread_count,
               const std::optional<std::array<py::object, 6>>& exploring,
               const SegmentSizes& segments);
  void use_sde(py::handle features, py::handle std, std::uint64_t key, Index sample_freq,
               py::handle episode_steps);
  bool sample(Index step, std::uint64_t noise_step) const;
};

struct BoundEnvBuffers {
  Arguments tensors;
  EnvBuffers buffers;

  BoundEnvBuffers(py::handle observations, py::handle final_observations, py::handle rewards,
                  py::handle terminated, py::handle truncated, py::handle valid, Index packed);
};

// None, or (environment, field, value).
py::object cast(const NotFinite& found);

// The recorder keeps the GIL: a step is only a short copy, and the GIL guards `finished`.
struct BoundRecorder {
  Arguments tensors;
  Recorder recorder;
  std::vector<FinishedEpisode> finished;

  BoundRecorder(const BoundEnvBuffers& envs, py::handle observations, py::handle rewards,
                py::handle terminated, py::handle truncated, py::handle valid,
                py::handle running_returns, py::handle running_lengths);
  void keep_next_observations(py::handle table);
  void begin();
  void record(Index step);
  // For each finished episode, its environment's index and whether it terminated.
  std::vector<std::pair<Index, bool>> places() const;
  py::tuple take_episodes();
};

}  // namespace fastrl
