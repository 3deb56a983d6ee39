// A batch of instances of one environment, with their time limit and their resets. Calls on
// different instances may run at the same time.
#pragma once

#include <optional>
#include <vector>

#include "envs/buffers.h"
#include "envs/kind.h"
#include "envs/user_env.h"

namespace fastrl::envs {

enum class Autoreset { kSameStep, kNextStep, kDisabled };

struct Bounds {
  std::vector<Interval> observations, actions;
};
Bounds bounds_of(const Kind& descriptor, const double* parameters);

class Batch {
 public:
  // `descriptor_index` is an index into `kernels().envs`. A `max_episode_steps` of zero means no
  // limit.
  Batch(int descriptor_index, std::vector<double> parameters, Index max_episode_steps,
        char* records, const EnvBuffers& buffers);
  Batch(UserEnv user_env, Index max_episode_steps, char* records, const EnvBuffers& buffers);

  const Kind& descriptor() const;
  bool is_user_env() const { return user_env_.has_value(); }
  const EnvBuffers& buffers() const { return buffers_; }
  RecordHeader& header(Index env) const {
    return *reinterpret_cast<RecordHeader*>(records_ + env * record_bytes_);
  }

  // These set the next step's actions from a buffer with a row for every instance. `check_actions`
  // rejects actions outside the space, and the other two take a policy's samples. A `UserEnv`
  // reads its own table of actions, which Python has checked.
  void check_actions(const double* actions);
  void clip_actions(const float* actions, Rows rows);
  void take_classes(const Index* classes, Rows rows);

  // Both take at most kMostCopies rows. `parameters` replaces the batch's own for this reset.
  void reset(Rows rows, const double* parameters);
  void step(Rows rows, Autoreset mode);

 private:
  CopyTables tables(const double* parameters) const;
  void begin_episodes(Rows rows, const double* parameters);

  std::optional<UserEnv> user_env_;
  int descriptor_index_ = 0;
  std::vector<double> parameters_;
  Index max_episode_steps_;
  char* records_;
  Index record_bytes_;
  const EnvBuffers& buffers_;
  std::vector<Interval> action_bounds_;
  std::vector<float> actions_;
};

}  // namespace fastrl::envs
