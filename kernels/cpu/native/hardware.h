// Measures the thread team's peak arithmetic and memory bandwidth, as rooflines for benchmarks.
#pragma once
#include "team.h"
#include "tiles.h"

// Multiplies and adds in registers. Returns how many vector instructions that is worth.
template <class Dot> int64_t only_arithmetic() {
  constexpr int kTasks = 1024, kIterations = 8192, kSums = 12;
#ifdef HAS_TILES
  if constexpr (kTiled<Dot>) {
    team.run(kTasks, [](int) {
      Tiles<Dot> tiles;
      for (int iteration = 0; iteration < kIterations; iteration += 4) {
        ADD_TILES(Dot, 0, 4, 6);
        ADD_TILES(Dot, 1, 4, 7);
        ADD_TILES(Dot, 2, 5, 6);
        ADD_TILES(Dot, 3, 5, 7);
      }
    });
    return int64_t(kTasks) * kIterations * kTile * kTile;
  }
#endif
  team.run(kTasks, [](int) {
    typename Dot::Sum sums[kSums] = {};
    Raw word{};
    decltype(Dot::columns(nullptr)) columns{};
    for (int iteration = 0; iteration < kIterations; iteration++)
      UNROLLED (i, kSums) {
        auto sum = sums[i];
        asm volatile("" : "+v"(sum), "+v"(word), "+v"(columns));  // so that none of it is left out
        sums[i] = Dot::add(sum, word, columns);
      }
  });
  return int64_t(kTasks) * kIterations * kSums;
}

// Each task reads a few runs side by side, which keeps more reads in flight than one would.
inline void only_reading(const char* bytes, int mebibytes) {
  constexpr int kRuns = 4, kRunBytes = (1 << 20) / kRuns;
  team.run(mebibytes, [&](ptrdiff_t task) {
    Raw seen{};
    for (int at = 0; at < kRunBytes; at += 64)
      for (int run = 0; run < kRuns; run++) {
        const char* line = bytes + (task * kRuns + run) * kRunBytes + at;
        prefetch(line + kPrefetchBytes);
        seen |= read<Raw>(line);
      }
    asm volatile("" : : "v"(seen));
  });
}
