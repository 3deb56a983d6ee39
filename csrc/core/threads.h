#pragma once

#include "core/common.h"

namespace fastrl {

constexpr int kMaxThreads = 1024;

using TaskFunction = void (*)(const void* context, Index task);
void run_on_pool(Index tasks, int threads, TaskFunction function, const void* context);

// Calls body(0) to body(tasks - 1), in any order, on up to `threads` threads. For results that do
// not depend on the thread count, split the work by its size alone and reduce in task order. The
// first thread prefers the first tasks, and the last thread the last ones.
template <class Body>
void parallel_for(Index tasks, int threads, const Body& body) {
  if (tasks <= 1 || threads <= 1) {
    for (Index task = 0; task < tasks; ++task) body(task);
    return;
  }
  run_on_pool(
      tasks, threads,
      [](const void* context, Index task) { (*static_cast<const Body*>(context))(task); }, &body);
}

// Cuts a flat vector of parameters into blocks, one for each task. With an even number of equal
// blocks, two threads each keep about the half that is the actor's or the critic's.
class ParameterBlocks {
 public:
  explicit ParameterBlocks(Index parameters)
      : parameters_(parameters),
        count_(parameters < kFewestToSplit ? 1 : round_up(ceil_div(parameters, kLargest), 2)),
        size_(round_up(ceil_div(parameters, count_), kCacheLine)) {}

  Index count() const { return count_; }
  Index start(Index block) const { return least(block * size_, parameters_); }
  Index size(Index block) const { return start(block + 1) - start(block); }

 private:
  static constexpr Index kFewestToSplit = 1 << 13, kLargest = 1 << 14, kCacheLine = 16;

  Index parameters_, count_, size_;
};

}  // namespace fastrl
