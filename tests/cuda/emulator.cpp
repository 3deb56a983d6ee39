// Each thread that waits at a barrier keeps a fiber. One that ends hands its fiber to the next, so
// a kernel without barriers needs no switches.
#include "emulator.h"

#include <ucontext.h>

#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

emulator::Coordinate threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr std::size_t kStackBytes = 1 << 16;
using Barrier = std::pair<const char*, int>;

struct Fiber {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  unsigned thread;
  Barrier barrier;  // Without a file, the fiber is done.
};

// Which of two racing threads goes first decides whether a missing barrier shows.
bool reversed = false, fails = false;
std::int64_t launches = 0;

std::vector<std::unique_ptr<Fiber>> fibers;
Fiber* running;
ucontext_t scheduler;
[[maybe_unused]] const void* scheduler_stack;
[[maybe_unused]] std::size_t scheduler_stack_bytes;
const std::function<void()>* body;
unsigned started;

void pause(Barrier barrier) {
  Fiber& own = *running;
  own.barrier = barrier;
  [[maybe_unused]] void* frames = nullptr;
  __sanitizer_start_switch_fiber(barrier.first ? &frames : nullptr, scheduler_stack,
                                 scheduler_stack_bytes);
  swapcontext(&own.context, &scheduler);
  __sanitizer_finish_switch_fiber(frames, &scheduler_stack, &scheduler_stack_bytes);
}

void run_threads() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);
  while (started < blockDim.x) {
    threadIdx.x = running->thread = reversed ? blockDim.x - 1 - started : started;
    ++started;
    (*body)();
  }
  pause({});
}

// Returns whether it then waits at a barrier.
bool resume(Fiber& fiber) {
  running = &fiber;
  threadIdx.x = fiber.thread;
  [[maybe_unused]] void* frames = nullptr;
  __sanitizer_start_switch_fiber(&frames, fiber.stack.get(), kStackBytes);
  swapcontext(&scheduler, &fiber.context);
  __sanitizer_finish_switch_fiber(frames, nullptr, nullptr);
  return fiber.barrier.first;
}

Fiber& fresh_fiber(std::size_t index) {
  if (index == fibers.size()) fibers.push_back(std::make_unique<Fiber>());
  Fiber& fiber = *fibers[index];
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = fiber.stack.get();
  fiber.context.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber.context, run_threads, 0);
  return fiber;
}

void run_block() {
  unsigned waiting = 0;
  for (started = 0; started < blockDim.x;) waiting += resume(fresh_fiber(waiting));
  while (waiting) {
    bool together = waiting == blockDim.x;
    for (unsigned i = 1; i < waiting; ++i) together &= fibers[i]->barrier == fibers[0]->barrier;
    if (!together) throw std::runtime_error("the threads of a block do not meet at one barrier");
    waiting = 0;
    for (unsigned i = 0; i < blockDim.x; ++i) waiting += resume(*fibers[i]);
  }
}

}  // namespace

void wait_at(const char* file, int line) { pause({file, line}); }

}  // namespace emulator

void emulate(std::int64_t blocks, int threads, const std::function<void()>& kernel) {
  using namespace emulator;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (fails || blocks < 1 || blocks > INT32_MAX || threads < 1 || threads > 1024) {
    throw std::runtime_error("cannot launch " + std::to_string(blocks) + " blocks");
  }
  ++launches;
  gridDim.x = blocks, blockDim.x = threads, body = &kernel;
  for (unsigned block = 0; block < gridDim.x; ++block) {
    blockIdx.x = reversed ? gridDim.x - 1 - block : block;
    run_block();
  }
}

// For the tests, through ctypes.
extern "C" {
#pragma GCC visibility push(default)
void set_reversed(bool value) { emulator::reversed = value; }
void set_launches_fail(bool value) { emulator::fails = value; }
std::int64_t count_launches() { return emulator::launches; }

// Kernels with planted faults. Thread 1 reads what thread 0 writes, or waits where that does not.
int run_planted(bool has_barrier, bool diverges) {
  int written = 0, seen = 0;
  try {
    emulate(1, 33, [&] {
      if (threadIdx.x == 0) written = 7;
      if (has_barrier && (!diverges || threadIdx.x > 0)) __syncthreads();
      if (threadIdx.x == 1) seen = written;
    });
  } catch (const std::runtime_error&) {
    return -1;
  }
  return seen;
}
#pragma GCC visibility pop
}
