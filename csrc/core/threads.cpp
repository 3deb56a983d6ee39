// The caller works through the tasks too and waits only for those that a worker has begun. Unlike
// an OpenMP barrier, it never waits for a worker that the system has not scheduled.
//
// Each thread has its own share of the tasks, and helps the others only after that. So a job that
// is repeated finds its data in the same cores' caches, and moving data between cores can take
// longer than a small task does.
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
    const int shares = int(least(threads, tasks));
    grow(shares - 1);
    function_ = function;
    context_ = context;
    share_count_ = shares;
    unfinished_ = tasks;
    for (int thread = shares - 1; thread >= 0; --thread) {
      Share& share = shares_[thread];
      share.end = tasks * (thread + 1) / shares;
      share.unclaimed = share.end - tasks * thread / shares;
    }
    if (sleepers_ > 0) {
      const std::lock_guard lock(mutex_);
      work_arrived_.notify_all();
    }
    run_tasks(0);
    while (!spin_until([&] { return unfinished_ == 0; })) std::this_thread::yield();
    const std::exception_ptr error = std::exchange(error_, nullptr);
    busy_ = false;
    if (error) std::rethrow_exception(error);
  }

 private:
  // Consecutive tasks, of which the last `unclaimed` are still to be taken.
  struct alignas(64) Share {
    std::atomic<Index> unclaimed{0};
    Index end = 0;
  };

  // The caller is thread 0, and the workers follow.
  void grow(int workers) {
    try {
      for (; workers_ < workers; ++workers_) std::thread(&Pool::serve, this, workers_ + 1).detach();
    } catch (const std::system_error&) {
      // The system has no more threads to give. Those that exist compute the same result.
    }
  }

  void serve(int thread) {
    const auto has_work = [&] { return shares_[thread].unclaimed > 0; };
    for (;;) {
      if (!spin_until(has_work)) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        work_arrived_.wait(lock, has_work);
        --sleepers_;
      }
      run_tasks(thread);
    }
  }

  void run_tasks(int thread) {
    const int shares = share_count_;
    for (int i = 0; thread < shares && i < shares; ++i) run_share(shares_[(thread + i) % shares]);
  }

  // A claimed task keeps its job alive, so the job's fields are read only after the claim.
  void run_share(Share& share) {
    for (Index left = share.unclaimed; left > 0;) {
      if (!share.unclaimed.compare_exchange_weak(left, left - 1)) continue;
      try {
        function_(context_, share.end - left);
      } catch (...) {
        const std::lock_guard lock(mutex_);
        error_ = std::current_exception();
      }
      --unfinished_;
      left = share.unclaimed;
    }
  }

  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  int workers_ = 0;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::atomic<bool> busy_{false};
  std::atomic<int> share_count_{0}, sleepers_{0};
  std::atomic<Index> unfinished_{0};
  Share shares_[kMaxThreads];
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
