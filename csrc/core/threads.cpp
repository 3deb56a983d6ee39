// The caller works through the tasks too and waits only for those that a worker has begun. Unlike
// an OpenMP barrier, it never waits for a worker that the system has not scheduled.
#include "core/threads.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

namespace fastrl {
namespace {

// Long enough to bridge the Python between two minibatches, short enough not to burn a core
// while an environment steps.
constexpr std::chrono::microseconds kSpinTime{200};

template <class Ready>
bool spin_until(const Ready& ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < 32; ++spin) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

class Pool {
 public:
  void run(Index tasks, int threads, TaskFunction function, const void* context) {
    if (busy_.exchange(true)) {
      for (Index task = 0; task < tasks; ++task) function(context, task);
      return;
    }
    grow(int(least(threads, tasks)) - 1);
    function_ = function;
    context_ = context;
    tasks_ = tasks;
    allowed_workers_ = threads - 1;
    unfinished_ = tasks;
    unclaimed_ = tasks;
    if (sleepers_ > 0) {
      const std::lock_guard lock(mutex_);
      work_arrived_.notify_all();
    }
    run_claimed_tasks();
    while (!spin_until([&] { return unfinished_ == 0; })) std::this_thread::yield();
    const std::exception_ptr error = std::exchange(error_, nullptr);
    busy_ = false;
    if (error) std::rethrow_exception(error);
  }

 private:
  void grow(int workers) {
    try {
      for (; workers_ < workers; ++workers_) std::thread(&Pool::serve, this, workers_).detach();
    } catch (const std::system_error&) {
      // The system has no more threads to give. Those that exist compute the same result.
    }
  }

  void serve(int worker) {
    const auto has_work = [&] { return unclaimed_ > 0 && worker < allowed_workers_; };
    for (;;) {
      if (!spin_until(has_work)) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        work_arrived_.wait(lock, has_work);
        --sleepers_;
      }
      run_claimed_tasks();
    }
  }

  // A claimed task keeps its job alive, so the job's fields are read only after the claim.
  void run_claimed_tasks() {
    for (Index left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      try {
        function_(context_, tasks_ - left);
      } catch (...) {
        const std::lock_guard lock(mutex_);
        error_ = std::current_exception();
      }
      --unfinished_;
      left = unclaimed_;
    }
  }

  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  Index tasks_ = 0;
  int workers_ = 0;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::atomic<bool> busy_{false};
  std::atomic<int> allowed_workers_{0}, sleepers_{0};
  std::atomic<Index> unclaimed_{0}, unfinished_{0};
};

// Never destroyed, since its workers run until the process ends. A forked child has none of them
// and starts afresh.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

void run_on_pool(Index tasks, int threads, TaskFunction function, const void* context) {
  pool->run(tasks, threads, function, context);
}

}  // namespace fastrl
