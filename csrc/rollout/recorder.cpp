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

NotFinite find_not_finite(const EnvBuffers& b) {
  const Index size = b.observation_size;
  const bool observations_finite = all_finite(b.observations, b.envs * size);
  for (Index env = 0; env < b.envs; ++env) {
    const float *current = b.observations + env * size, *last = b.final_observations + env * size;
    const bool ended = b.terminated[env] || b.truncated[env];
    if (!(std::fabs(b.rewards[env]) <= FLT_MAX)) return {env, "reward", b.rewards[env]};
    if (ended && !all_finite(last, size)) return {env, "observation", first_not_finite(last, size)};
    if (!observations_finite && !all_finite(current, size)) {
      return {env, "observation", first_not_finite(current, size)};
    }
  }
  return {};
}

void Recorder::record_observations(Index step) {
  const Index size = buffers_.envs * buffers_.observation_size;
  std::copy_n(buffers_.observations, size, rollout_.observations + step * size);
}

void Recorder::record_outcome(Index step) {
  const EnvBuffers& b = buffers_;
  for (Index env = 0, row = step * b.envs; env < b.envs; ++env, ++row) {
    const bool terminated = b.terminated[env], truncated = b.truncated[env], valid = b.valid[env];
    rollout_.rewards[row] = valid ? float(b.rewards[env]) : 0.0f;
    // As a termination, a reset row passes nothing on to its neighbours in a scan.
    rollout_.terminated[row] = terminated || !valid;
    rollout_.truncated[row] = truncated;
    rollout_.valid[row] = valid;
    if (!valid) continue;
    running_[env].total_reward += b.rewards[env];
    running_[env].length += 1;
    if (terminated || truncated) endings_.episodes.push_back(std::exchange(running_[env], {}));
    if (truncated && !terminated) {
      const float* last = b.final_observations + env * b.observation_size;
      std::vector<float>& kept = endings_.final_observations;
      kept.insert(kept.end(), last, last + b.observation_size);
      endings_.truncated_rows.push_back(row);
    }
  }
  if (step + 1 < rollout_.steps) record_observations(step + 1);
}

Endings Recorder::take_endings() { return std::exchange(endings_, {}); }

}  // namespace fastrl
