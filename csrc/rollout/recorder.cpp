#include "rollout/recorder.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

namespace fastrl {
namespace {

// No early exit, so that the loop vectorises.
bool all_finite(const float* values, Index size) {
  int bad = 0;
  for (Index i = 0; i < size; ++i) bad |= !(std::fabs(values[i]) <= FLT_MAX);
  return !bad;
}

float first_not_finite(const float* values, Index size) {
  return *std::find_if(values, values + size - 1, [](float x) { return !std::isfinite(x); });
}

}  // namespace

NotFinite find_not_finite(const EnvBuffers& b, Rows envs) {
  const Index width = b.observation_size, size = width - b.packed;
  const bool observations_finite =
      !b.packed && all_finite(b.observations + envs.first * width, envs.count * width);
  for (Index env = envs.first; env < envs.first + envs.count; ++env) {
    const Index first = env * width + b.packed;
    const float *current = b.observations + first, *last = b.final_observations + first;
    const bool ended = b.terminated[env] || b.truncated[env];
    if (!(std::fabs(b.rewards[env]) <= FLT_MAX)) return {env, "reward", b.rewards[env]};
    if (ended && !all_finite(last, size)) return {env, "observation", first_not_finite(last, size)};
    if (!observations_finite && !all_finite(current, size)) {
      return {env, "observation", first_not_finite(current, size)};
    }
  }
  return {};
}

void Recorder::record_observations(Index step, Rows envs) {
  const Index size = buffers_.observation_size;
  std::copy_n(buffers_.observations + envs.first * size, envs.count * size,
              rollout_.observations + (step * buffers_.envs + envs.first) * size);
}

void Recorder::record_outcome(Index step, Rows envs, std::vector<FinishedEpisode>& finished) {
  const EnvBuffers b = buffers_;
  const RolloutFields rollout = rollout_;
  for (Index env = envs.first; env < envs.first + envs.count; ++env) {
    const Index row = step * b.envs + env;
    const bool terminated = b.terminated[env], truncated = b.truncated[env], valid = b.valid[env];
    rollout.rewards[row] = valid ? float(b.rewards[env]) : 0.0f;
    // A reset-only step is marked as terminated, so that a scan such as GAE carries nothing across
    // it.
    rollout.terminated[row] = terminated || !valid;
    rollout.truncated[row] = truncated;
    rollout.valid[row] = valid;
    if (rollout.next_observations) {
      const float* table =
          valid && (terminated || truncated) ? b.final_observations : b.observations;
      const Index size = b.observation_size;
      std::copy_n(table + env * size, size, rollout.next_observations + row * size);
    }
    if (!valid) continue;
    rollout.running_returns[env] += b.rewards[env];
    rollout.running_lengths[env] += 1;
    if (!terminated && !truncated) continue;
    const float* last = b.final_observations + env * b.observation_size;
    finished.push_back({row,
                        {std::exchange(rollout.running_returns[env], 0),
                         std::exchange(rollout.running_lengths[env], 0)},
                        {last, terminated ? last : last + b.observation_size}});
  }
  if (step + 1 < rollout.steps) record_observations(step + 1, envs);
}

}  // namespace fastrl
