// Ends only if a team's tasks all run, once each, while its borrowed thread never gets a core.
#include <csignal>
#include <filesystem>
#include <string>

#include "team.h"

std::atomic<bool> stalled{false};

int main() {
  using namespace std::chrono_literals;
  signal(SIGUSR1, [](int) {
    for (stalled = true;;) pause();
  });
  team.resize(2, 1);
  while (!stalled) {
    std::this_thread::sleep_for(200ms);  // so that the helpers are asleep
    for (auto& entry : std::filesystem::directory_iterator("/proc/self/task")) {
      int thread = std::stoi(entry.path().filename());
      if (sched_getscheduler(thread) == SCHED_IDLE) syscall(SYS_tgkill, getpid(), thread, SIGUSR1);
    }
  }
  for (int count = 0; count < 50; count++) {
    std::atomic<int> runs[50] = {};
    team.run(count, [&](int task) { runs[task]++; });
    for (int task = 0; task < 50; task++)
      if (runs[task] != (task < count)) _exit(1);
    std::this_thread::sleep_for(2ms);
  }
  _exit(0);
}
