// A work-stealing thread pool that shares out each kernel's tasks.
//
// Each thread is given a range of tasks, which it runs in order, and then it steals from the ends
// of the others' ranges. So a descheduled thread is waited for only if it was inside a task. That
// lets a worker keep *borrowed* threads at idle priority: they run only on cores that nothing else
// wants, such as those of another worker that has no request.
#pragma once
#include <immintrin.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <mutex>
#include <system_error>
#include <thread>

// Waits for a condition that is expected soon, by spinning for a while and only then sleeping.
// Waking must never wait for a sleeper, which may have no core, and with a condition variable it
// could.
class Signal {
 public:
  template <class Ready> void await(Ready ready, std::chrono::microseconds spin) {
    auto until = std::chrono::steady_clock::now() + spin;
    for (int spins = 1; !ready(); spins++) {
      _mm_pause();
      if (spins % 64 || std::chrono::steady_clock::now() < until) continue;
      unsigned seen = wake_count_;
      has_sleepers_ = true;
      if (!ready()) syscall(SYS_futex, &wake_count_, FUTEX_WAIT_PRIVATE, seen, nullptr);
    }
  }

  void wake() {
    if (!has_sleepers_ || !has_sleepers_.exchange(false)) return;
    wake_count_++;
    syscall(SYS_futex, &wake_count_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

 private:
  std::atomic<unsigned> wake_count_{0};
  std::atomic<bool> has_sleepers_{false};
};

class Team {
 public:
  // Restarts the helper threads. `owned` includes the thread that calls `run`.
  void resize(int owned, int borrowed) {
    std::lock_guard lock(in_use_);
    int generation = ++generation_;
    posted_.wake();
    try {
      for (size_ = 1; size_ < std::min(owned + borrowed, kMaxThreads); size_++)
        std::thread(&Team::run_helper, this, int(size_), generation, size_ >= owned).detach();
    } catch (const std::system_error&) {  // a limit on threads only makes the team smaller
    }
  }

  // Calls task(index) for each index below `count`. A concurrent caller works alone.
  template <class Task> void run(int count, const Task& task) {
    FlushDenormals flushing;
    std::unique_lock lock(in_use_, std::try_to_lock);
    if (!lock || size_ == 1 || count <= 1) {
      for (int index = 0; index < count; index++) task(index);
      return;
    }
    task_ = &task;
    call_ = [](const void* erased, int index) { (*static_cast<const Task*>(erased))(index); };
    unfinished_ = count;
    for (int64_t size = size_, i = size - 1; i >= 0; i--)
      queues_[i].tasks = TaskRange{ceil_share(count, i, size), ceil_share(count, i + 1, size)};
    posted_.wake();
    work(0, false);
    finished_.await([&] { return unfinished_ == 0; }, kCallerSpin);
  }

 private:
  static constexpr std::chrono::microseconds kCallerSpin{100}, kHelperSpin{300};

  static constexpr int kMaxThreads = 256;

  struct alignas(8) TaskRange {
    int start, stop;
    int size() const { return stop - start; }
  };

  // Arithmetic on subnormal numbers is a hundred times slower on some processors.
  struct FlushDenormals {
    unsigned before = _mm_getcsr();
    FlushDenormals() { _mm_setcsr(before | 0x8040); }
    ~FlushDenormals() { _mm_setcsr(before); }
  };

  static int ceil_share(int64_t count, int64_t parts, int64_t of) {
    return (count * parts + of - 1) / of;
  }

  void run_helper(int thread_index, int generation, bool borrowed) {
    sched_param none{};
    if (borrowed && pthread_setschedparam(pthread_self(), SCHED_IDLE, &none)) return;
    FlushDenormals flushing;
    while (generation == generation_) {
      work(thread_index, borrowed);
      posted_.await(
          [&] { return queues_[thread_index].tasks.load().size() || generation != generation_; },
          kHelperSpin);
    }
  }

  // Runs this thread's tasks and then steals. `task_` is read only after a claim, since the caller
  // of `run` cannot return before the claimed tasks are done.
  void work(int thread_index, bool borrowed) {
    for (int offset = 0, size = size_; offset < size; offset++) {
      auto& tasks = queues_[(thread_index + offset) % size].tasks;
      int done = 0;
      for (TaskRange run = tasks; run.size(); run = tasks) {
        int cut = !offset ? run.start + 1 : borrowed ? run.stop - 1 : run.start + run.size() / 2;
        TaskRange front{run.start, cut}, back{cut, run.stop}, claim = offset ? back : front;
        if (!tasks.compare_exchange_weak(run, offset ? front : back)) continue;
        for (int index = claim.start; index < claim.stop; index++) call_(task_, index);
        done += claim.size();
      }
      if (done && (unfinished_ -= done) == 0) finished_.wake();
    }
  }

  // What different threads write is kept in different cache lines.
  std::mutex in_use_;
  alignas(64) std::atomic<int> size_{1};
  std::atomic<int> generation_{0};
  alignas(64) Signal posted_, finished_;
  alignas(64) std::atomic<int> unfinished_{0};
  const void* task_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  struct alignas(64) {
    std::atomic<TaskRange> tasks{TaskRange{0, 0}};
  } queues_[kMaxThreads];
};

inline Team& team = *new Team;  // never destroyed, since its threads outlive main
