// The threads that share each kernel's tasks.
//
// Each thread is dealt a run of tasks, which it does in order, and then it takes from the ends of
// the others' runs. So a thread that has no core is waited for only if it lost that within a task.
// That lets a worker keep *borrowed* threads at idle priority: they run only on cores that nothing
// else wants, such as those of another worker that has no request.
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

// A condition that is expected soon: spin for a while, and only then sleep. Waking must never wait
// for a sleeper, which may have no core, and a condition variable's can.
class Signal {
 public:
  template <class Ready> void await(Ready ready, std::chrono::microseconds spin) {
    auto until = std::chrono::steady_clock::now() + spin;
    for (int turn = 1; !ready(); turn++) {
      _mm_pause();
      if (turn % 64 || std::chrono::steady_clock::now() < until) continue;
      unsigned seen = wakings_;
      has_sleepers_ = true;
      if (!ready()) syscall(SYS_futex, &wakings_, FUTEX_WAIT_PRIVATE, seen, nullptr);
    }
  }

  void wake() {
    if (!has_sleepers_ || !has_sleepers_.exchange(false)) return;
    wakings_++;
    syscall(SYS_futex, &wakings_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

 private:
  std::atomic<unsigned> wakings_{0};
  std::atomic<bool> has_sleepers_{false};
};

class Team {
 public:
  // `own` counts the thread that calls `run`.
  void resize(int own, int borrowed) {
    std::lock_guard lock(in_use_);
    int generation = ++generation_;
    posted_.wake();
    try {
      for (size_ = 1; size_ < std::min(own + borrowed, kMostThreads); size_++)
        std::thread(&Team::help, this, int(size_), generation, size_ >= own).detach();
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
    unfinished_ = count;
    for (int64_t size = size_, i = size - 1; i >= 0; i--)
      hands_[i].tasks = Run{ceil_share(count, i, size), ceil_share(count, i + 1, size)};
    posted_.wake();
    work(0, false);
    finished_.await([&] { return unfinished_ == 0; }, kCallerSpin);
  }

 private:
  static constexpr std::chrono::microseconds kCallerSpin{100}, kHelperSpin{300};

  static constexpr int kMostThreads = 256;

  struct alignas(8) Run {
    int start, stop;
    int size() const { return stop - start; }
  };

  // Arithmetic on subnormal numbers is a hundred times slower on some processors.
  struct FlushTinyNumbers {
    unsigned before = _mm_getcsr();
    FlushTinyNumbers() { _mm_setcsr(before | 0x8040); }
    ~FlushTinyNumbers() { _mm_setcsr(before); }
  };

  static int ceil_share(int64_t count, int64_t parts, int64_t of) {
    return (count * parts + of - 1) / of;
  }

  void help(int member, int generation, bool borrowed) {
    sched_param none{};
    if (borrowed && pthread_setschedparam(pthread_self(), SCHED_IDLE, &none)) return;
    FlushTinyNumbers flushing;
    while (generation == generation_) {
      work(member, borrowed);
      posted_.await([&] { return hands_[member].tasks.load().size() || generation != generation_; },
                    kHelperSpin);
    }
  }

  // The task is looked at only after a claim, since its caller cannot return before that is done.
  void work(int member, bool borrowed) {
    for (int turn = 0, size = size_; turn < size; turn++) {
      auto& tasks = hands_[(member + turn) % size].tasks;
      int done = 0;
      for (Run run = tasks; run.size(); run = tasks) {
        int cut = !turn ? run.start + 1 : borrowed ? run.stop - 1 : run.start + run.size() / 2;
        Run front{run.start, cut}, back{cut, run.stop}, claim = turn ? back : front;
        if (!tasks.compare_exchange_weak(run, turn ? front : back)) continue;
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
    std::atomic<Run> tasks{Run{0, 0}};
  } hands_[kMostThreads];
};

inline Team& team = *new Team;  // never destroyed, since its threads outlive main
