#pragma once

#include "core/common.h"

namespace fastrl {

constexpr int kMaxThreads = 1024;

using TaskFunction = void (*)(const void* context, Index task);
void run_on_pool(Index tasks, int threads, TaskFunction function, const void* context);

// Calls body(0) to body(tasks - 1), in any order, on up to `threads` threads. For results that do
// not depend on the thread count, split the work by its size alone and reduce in task order.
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

}  // namespace fastrl
