// Runs CUDA threads as fibers on one CPU thread. Each CUDA thread that waits at a barrier keeps a
// fiber. One that ends hands its fiber to the next, so a kernel without barriers needs no switches.
#include "emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "core/device_guard.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

emulator::Coordinate threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

float* dynamic_shared_memory;
int shared_memory_limit = 64 << 10;

namespace {

constexpr std::size_t kStackBytes = 1 << 16;
using Barrier = std::pair<const char*, int>;
using ResumePoint = void* [5];

struct Fiber {
  ResumePoint resume_point;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  bool has_started = false;
  unsigned thread = 0;
  Barrier barrier;  // If its `file` is null, the fiber is idle.
};

// The tests can reverse the threads' order, because a missing barrier may show in only one order.
bool reversed = false, fails = false;
std::string launch_log;

std::vector<std::unique_ptr<Fiber>> fibers;
Fiber* running;
ResumePoint scheduler;
[[maybe_unused]] const void* scheduler_stack;
[[maybe_unused]] std::size_t scheduler_stack_bytes;
const std::function<void()>* body;
unsigned started;

// swapcontext makes a system call, which would take most of the time of a kernel with barriers.
[[gnu::noinline, gnu::no_sanitize_address]] void jump_to(ResumePoint target) {
  __builtin_longjmp(target, 1);
}

void run_threads();

[[gnu::noinline, gnu::no_sanitize_address]] void start(Fiber& fiber) {
  static ucontext_t context;
  fiber.has_started = true;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, run_threads, 0);
  setcontext(&context);
}

[[gnu::noinline, gnu::no_sanitize_address]] void switch_to_scheduler() {
  if (__builtin_setjmp(running->resume_point) == 0) jump_to(scheduler);
}

[[gnu::noinline, gnu::no_sanitize_address]] void switch_to_running_fiber() {
  if (__builtin_setjmp(scheduler) != 0) return;
  if (running->has_started) jump_to(running->resume_point);
  start(*running);
}

void pause(Barrier barrier) {
  running->barrier = barrier;
  [[maybe_unused]] void* frames = nullptr;
  __sanitizer_start_switch_fiber(&frames, scheduler_stack, scheduler_stack_bytes);
  switch_to_scheduler();
  __sanitizer_finish_switch_fiber(frames, &scheduler_stack, &scheduler_stack_bytes);
}

void run_threads() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);
  while (true) {
    while (started < blockDim.x) {
      threadIdx.x = running->thread = reversed ? blockDim.x - 1 - started : started;
      ++started;
      (*body)();
    }
    pause({});
  }
}

// Returns whether the fiber then waits at a barrier.
bool resume(std::size_t index) {
  if (index == fibers.size()) fibers.push_back(std::make_unique<Fiber>());
  running = fibers[index].get();
  threadIdx.x = running->thread;
  [[maybe_unused]] void* frames = nullptr;
  __sanitizer_start_switch_fiber(&frames, running->stack.get(), kStackBytes);
  switch_to_running_fiber();
  __sanitizer_finish_switch_fiber(frames, nullptr, nullptr);
  return running->barrier.first;
}

void run_block() {
  unsigned waiting = 0;
  for (started = 0; started < blockDim.x;) waiting += resume(waiting);
  while (waiting) {
    bool together = waiting == blockDim.x;
    for (unsigned i = 1; i < waiting; ++i) together &= fibers[i]->barrier == fibers[0]->barrier;
    if (!together) {
      fibers.clear();  // Some fibers are stopped in the middle of this kernel.
      throw std::runtime_error("the threads of a block do not meet at one barrier");
    }
    waiting = 0;
    for (unsigned i = 0; i < blockDim.x; ++i) waiting += resume(i);
  }
}

constexpr int kDevices = 4;
bool has_context[kDevices];
bool* current_context = nullptr;  // It points into `has_context`.

}  // namespace

void wait_at(const char* file, int line) { pause({file, line}); }

}  // namespace emulator

namespace fastrl::cuda {

using emulator::current_context, emulator::has_context;

void* Driver::context() { return current_context; }
void Driver::set_context(void* context) { current_context = static_cast<bool*>(context); }
int Driver::device() { return current_context ? int(current_context - has_context) : 0; }

void Driver::set_device(int device) {
  current_context = &has_context[device];
  *current_context = true;
}

}  // namespace fastrl::cuda

void emulate(const char* name, std::int64_t blocks, int threads, int shared_bytes,
             const std::function<void()>& kernel) {
  using namespace emulator;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const bool is_valid = blocks >= 1 && blocks <= INT32_MAX && threads >= 1 && threads <= 1024;
  if (fails || !is_valid || shared_bytes > shared_memory_limit) {
    throw std::runtime_error(std::string("cannot launch ") + name);
  }
  launch_log += std::string(name) + "\n";
  gridDim.x = blocks, blockDim.x = threads, body = &kernel;
  for (unsigned block = 0; block < gridDim.x; ++block) {
    std::vector<float> shared_memory(shared_bytes / sizeof(float), NAN);
    dynamic_shared_memory = shared_memory.data();
    blockIdx.x = reversed ? gridDim.x - 1 - block : block;
    run_block();
  }
}

// For the tests, through ctypes.
extern "C" {
#pragma GCC visibility push(default)
void set_reversed(bool value) { emulator::reversed = value; }
void set_launches_fail(bool value) { emulator::fails = value; }
void set_shared_memory_limit(int bytes) { emulator::shared_memory_limit = bytes; }

// The names of the kernels launched since the last call, one to a line.
const char* take_launch_log() {
  static std::string taken;
  taken = std::exchange(emulator::launch_log, {});
  return taken.c_str();
}

// Selects `target` as a launch does, in a thread whose device is `current`, or -1 for none.
// `seen` gets the device meanwhile and the one afterwards. Returns a bit for each device that then
// has a context.
int run_guarded(int current, int target, int seen[2]) {
  using namespace emulator;
  using fastrl::cuda::Driver;
  std::fill_n(has_context, kDevices, false);
  current_context = nullptr;
  if (current >= 0) Driver::set_device(current);
  {
    const fastrl::cuda::DeviceGuard<Driver> guard(target);
    seen[0] = Driver::device();
  }
  seen[1] = current_context ? Driver::device() : -1;
  int contexts = 0;
  for (int device = 0; device < kDevices; ++device) contexts |= has_context[device] << device;
  return contexts;
}

// Kernels with deliberate bugs, to test the emulator. Thread 1 reads what thread 0 writes, or waits
// at a barrier that thread 0 does not reach.
int run_planted(bool has_barrier, bool diverges) {
  int written = 0, seen = 0;
  try {
    emulate("planted", 1, 33, 0, [&] {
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
