// A user's CompiledEnv, as a C function that Numba has made of it. Its Python side is in
// fastrl/_envs/compiled/.
#pragma once

#include <vector>

#include "envs/kind.h"

namespace fastrl::envs {

class UserEnv {
 public:
  enum Call : Index { kStep = 1, kReset = 2 };

  // Resets or steps one instance, and writes its encoded observation. A step also writes the reward
  // and whether it terminated to `outcome`. Returns non-zero if the user's code raised.
  using Function = Index (*)(Index call, void* state, const void* shared, void* bit_generator,
                             const double* action, float* observation, double* outcome);

  // `actions` and `failures` have a row for each of the `envs` instances. An action holds the index
  // of a class for each of its discrete entries, and then its values.
  UserEnv(Function function, const void* shared, const Kind& descriptor,
          std::vector<Interval> action_bounds, double* actions, Index* failures, Index envs);

  const Kind& descriptor() const { return descriptor_; }
  void clip_actions(const float* actions, Rows rows);
  void take_classes(const Index* classes, Rows rows);

  // If an instance's code raises, its entry of `failures` gets the call and its reward is NaN,
  // which stops a collector. Its record is left as it was before that call, so that Python can
  // repeat the call and show the line. It then rests until the entry is cleared.
  void run(Call call, const CopyTables& tables, Rows rows);

 private:
  Function function_;
  const void* shared_;
  Kind descriptor_;
  std::vector<Interval> action_bounds_;
  double* actions_;
  Index* failures_;
  std::vector<char> backups_;
};

}  // namespace fastrl::envs
