// The threads that share each kernel's tasks.
//
// Tasks are claimed, not dealt, so a thread that has no core at the moment holds nobody up. That
// lets a worker keep *borrowed* threads at idle priority: they run only on cores that nothing
// else wants, such as those of another worker that has no request.
#pragma once
#include <immintrin.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

// A condition that is expected soon: spin for a while, and only then sleep.
class Signal {
 public:
  template <class Ready> void await(Ready ready, std::chrono::microseconds spin) {
    auto until = std::chrono::steady_clock::now() + spin;
    for (int turn = 1; !ready(); turn++) {
      _mm_pause();
      if (turn % 64 || std::chrono::steady_clock::now() < until) continue;
      std::unique_lock lock(mutex_);
      sleepers_++;
      changed_.wait(lock, ready);
      sleepers_--;
      return;
    }
  }

  void wake() {
    if (sleepers_ == 0) return;
    { std::lock_guard lock(mutex_); }
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_{0};
};

class Team {
 public:
  // `own` counts the thread that calls `run`.
  void resize(int own, int borrowed) {
    std::lock_guard lock(in_use_);
    int generation = ++generation_;
    posted_.wake();
    try {
      for (size_ = 1; size_ < own + borrowed; size_++)
        std::thread(&Team::help, this, generation, size_ >= own).detach();
    } catch (const std::system_error&) {  // a limit on threads only makes the team smaller
    }
  }

  // Calls task(index) for each index below `count`. A second caller at once works alone.
  template <class Task> void run(int count, const Task& task) {
    FlushTinyNumbers flushing;
    std::unique_lock lock(in_use_, std::try_to_lock);
    if (!lock || size_ == 1 || count <= 1) {
      for (int index = 0; index < count; index++) task(index);
      return;
    }
    task_ = &task;
    call_ = [](const void* own, int index) { (*static_cast<const Task*>(own))(index); };
    unfinished_ = count_ = count;
    unclaimed_ = count;
    posted_.wake();
    work();
    finished_.await([&] { return unfinished_ == 0; }, kCallerSpin);
  }

 private:
  static constexpr std::chrono::microseconds kCallerSpin{100}, kHelperSpin{300};

  // Arithmetic on subnormal numbers is a hundred times slower on some processors.
  struct FlushTinyNumbers {
    unsigned before = _mm_getcsr();
    FlushTinyNumbers() { _mm_setcsr(before | 0x8040); }
    ~FlushTinyNumbers() { _mm_setcsr(before); }
  };

  void help(int generation, bool borrowed) {
    sched_param none{};
    if (borrowed && pthread_setschedparam(pthread_self(), SCHED_IDLE, &none)) return;
    FlushTinyNumbers flushing;
    while (generation == generation_) {
      work();
      posted_.await([&] { return unclaimed_ > 0 || generation != generation_; }, kHelperSpin);
    }
  }

  // Claims shrink as the tasks run out: long ones read memory in order, short ones end together.
  // The task is looked at only under a claim, since its caller cannot return before that ends.
  void work() {
    for (int left = unclaimed_; left > 0; left = unclaimed_) {
      int claim = std::max(left / (2 * size_), 1);
      if (!unclaimed_.compare_exchange_weak(left, left - claim)) continue;
      for (int index = 0; index < claim; index++) call_(task_, count_ - left + index);
      if ((unfinished_ -= claim) == 0) finished_.wake();
    }
  }

  std::mutex in_use_;
  std::atomic<int> size_{1}, generation_{0};
  Signal posted_, finished_;
  alignas(64) std::atomic<int> unclaimed_{0};
  std::atomic<int> unfinished_{0};
  int count_ = 0;
  const void* task_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
};

inline Team& team = *new Team;  // never destroyed, since its threads outlive main
