#include "envs/batch.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <utility>

#include "core/kernels.h"

namespace fastrl::envs {

Bounds bounds_of(const Kind& descriptor, const double* parameters) {
  Bounds bounds{std::vector<Interval>(descriptor.observation_size),
                std::vector<Interval>(descriptor.action_size)};
  descriptor.bounds(parameters, bounds.observations.data(), bounds.actions.data());
  if (descriptor.classes) bounds.actions = {{0, descriptor.classes - 1.0}};
  return bounds;
}

Batch::Batch(int descriptor_index, std::vector<double> parameters, Index max_episode_steps,
             char* records, const EnvBuffers& buffers)
    : descriptor_index_(descriptor_index),
      parameters_(std::move(parameters)),
      max_episode_steps_(max_episode_steps),
      records_(records),
      record_bytes_(this->descriptor().record_bytes),
      buffers_(buffers),
      action_bounds_(bounds_of(this->descriptor(), parameters_.data()).actions),
      actions_(buffers.envs * action_bounds_.size()) {}

Batch::Batch(UserEnv user_env, Index max_episode_steps, char* records, const EnvBuffers& buffers)
    : user_env_(std::move(user_env)),
      max_episode_steps_(max_episode_steps),
      records_(records),
      record_bytes_(descriptor().record_bytes),
      buffers_(buffers) {}

const Kind& Batch::descriptor() const {
  return user_env_ ? user_env_->descriptor() : kernels().envs->first[descriptor_index_];
}

void Batch::check_actions(const double* actions) {
  if (user_env_) return;
  const Index size = Index(action_bounds_.size());
  const int classes = descriptor().classes;
  for (Index env = 0, at = 0; env < buffers_.envs; ++env) {
    for (Index i = 0; i < size; ++i, ++at) {
      // The space is float32, so a bound that rounds outwards still holds its own samples.
      const float action = actions_[at] = float(actions[at]);
      const auto [low, high] = action_bounds_[i];
      const bool within = action >= float(low) && action <= float(high);
      if (within && (!classes || int(action) == actions[at])) continue;
      std::ostringstream found;
      found << std::setprecision(9) << actions[at];
      const std::string shown = std::isnan(action) ? "NaN" : found.str();
      require(!classes, "environment ", env, ": the action is ", shown,
              ", not a whole number from 0 to ", high);
      fail("environment ", env, ": the action holds ", shown, ", which is outside ", low, " to ",
           high);
    }
  }
}

void Batch::clip_actions(const float* actions, Rows rows) {
  if (user_env_) return user_env_->clip_actions(actions, rows);
  const Index size = Index(action_bounds_.size());
  for (Index r = 0; r < rows.count; ++r) {
    for (Index i = 0, at = rows[r] * size; i < size; ++i, ++at) {
      const auto [low, high] = action_bounds_[i];
      actions_[at] = std::min(std::max(actions[at], float(low)), float(high));
    }
  }
}

void Batch::take_classes(const Index* classes, Rows rows) {
  if (user_env_) return user_env_->take_classes(classes, rows);
  for (Index r = 0; r < rows.count; ++r) actions_[rows[r]] = float(classes[rows[r]]);
}

CopyTables Batch::tables(const double* parameters) const {
  return {parameters,       records_,           actions_.data(), buffers_.observations,
          buffers_.rewards, buffers_.terminated};
}

void Batch::begin_episodes(Rows rows, const double* parameters) {
  if (rows.count == 0) return;
  if (user_env_) {
    user_env_->run(UserEnv::kReset, tables(parameters), rows);
  } else {
    descriptor().reset(tables(parameters), rows);
  }
  for (Index r = 0; r < rows.count; ++r) header(rows[r]).begin();
}

void Batch::reset(Rows rows, const double* parameters) {
  begin_episodes(rows, parameters);
  for (Index r = 0; r < rows.count; ++r) {
    const Index env = rows[r];
    buffers_.rewards[env] = 0;
    buffers_.terminated[env] = buffers_.truncated[env] = false;
  }
}

void Batch::step(Rows rows, Autoreset mode) {
  const EnvBuffers b = buffers_;
  Index stepping[kMostCopies], restarting[kMostCopies], steps = 0, restarts = 0;
  for (Index r = 0; r < rows.count; ++r) {
    const Index env = rows[r];
    b.valid[env] = header(env).running != 0;
    (b.valid[env] ? stepping[steps++] : restarting[restarts++]) = env;
  }
  reset({restarting, 0, std::exchange(restarts, 0)}, parameters_.data());
  if (user_env_) {
    user_env_->run(UserEnv::kStep, tables(nullptr), {stepping, 0, steps});
  } else {
    descriptor().step(tables(parameters_.data()), {stepping, 0, steps});
  }
  for (Index r = 0; r < steps; ++r) {
    const Index env = stepping[r];
    if (count_step(header(env), max_episode_steps_, b, env)) restarting[restarts++] = env;
  }
  if (mode == Autoreset::kSameStep) begin_episodes({restarting, 0, restarts}, parameters_.data());
}

}  // namespace fastrl::envs
