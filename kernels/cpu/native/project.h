// A projection in one pass: norm and rounding on the way in; bias, gate and residual on the way
// out.
#pragma once
#include <type_traits>

#include "team.h"
#include "tiles.h"

// Mirrored in products.py, which also packs the weights.
struct Projection {
  const void* panels;    // [panels, depth, kPanel]; if gated, half of each panel is the gates
  const float* bias;     // [panels, kPanel], or null
  const float* norm;     // [inputs], or null
  const float* scales;   // [panels, kPanel], for bytes
  const int32_t* zeros;  // [panels, kPanel], for bytes: the sums of a row that stands for 0
  float eps;
  int32_t inputs, outputs, depth, gated;
  int32_t numbers_in_word;
  int32_t rotation;  // the width of the Hadamard matrix, for bytes
  Type weight_type, type;
};

// Reads a row into whole vectors, and normalises it.
template <class T> void read_row(const Projection& p, const T* x, Floats* row) {
  int vectors = ceil_div(p.inputs, kLanes);
  Floats squares{};
  for (int v = 0; v < vectors; v++) {
    row[v] = load(x + v * kLanes, p.inputs - v * kLanes);
    squares += row[v] * row[v];
  }
  if (!p.norm) return;
  float scale = 1 / std::sqrt(sum_of(squares) / p.inputs + p.eps);
  for (int v = 0; v < vectors; v++)
    row[v] *= scale * load(p.norm + v * kLanes, p.inputs - v * kLanes);
}

// Turns the row by the Hadamard matrix and rounds it to bytes around 128. Returns their scale.
inline float quantise(const Projection& p, Floats* row, uint8_t* out) {
  int vectors = ceil_div(p.inputs, kLanes);
  for (int bit = 1; bit < std::min(p.rotation, kLanes); bit *= 2) {
    Floats signs = (lane_numbers() & bit) ? all(-1) : all(1);
    for (int v = 0; v < vectors; v++) row[v] = row[v] * signs + exchanged(row[v], bit);
  }
  for (int apart = 1; apart * kLanes < p.rotation; apart *= 2)
    for (int v = 0; v < vectors; v++) {
      if (v & apart) continue;
      Floats a = row[v], b = row[v + apart];
      row[v] = a + b, row[v + apart] = a - b;
    }
  Floats peaks = all(1e-20f);
  for (int v = 0; v < vectors; v++) peaks = larger(peaks, larger(row[v], -row[v]));
  float step = largest_of(peaks) / 127, inverse = 1 / step;
  for (int v = 0; v < vectors; v++) {
    Raw whole = Raw(Ints(MM(cvtps_epi32)(row[v] * inverse)) + 128);
#ifdef __AVX512F__
    write(out + v * kLanes, _mm512_cvtepi32_epi8(whole));
#else
    __m128i shorts =
        _mm_packus_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
    write(out + v * kLanes, _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
#endif
  }
  return step / std::sqrt(float(p.rotation));
}

// Writes rows of one panel's sums. `residual` and `out` point at the first of those rows.
template <class T>
void write_sums(const Projection& p, int panel, int rows, Floats* sums, const T* residual, T* out) {
  int vectors = p.gated ? 1 : 2;
  for (int row = 0; row < rows; row++, sums += 2) {
    if (p.bias)
      for (int v = 0; v < 2; v++) sums[v] += load(p.bias + panel * kPanel + v * kLanes);
    if (p.gated) sums[0] *= sums[1] / (1 + power_of_two(-kLog2E * sums[0]));
    for (int v = 0; v < vectors; v++) {
      int column = (panel * vectors + v) * kLanes, count = p.outputs - column;
      if (count <= 0) break;
      ptrdiff_t at = ptrdiff_t(row) * p.outputs + column;
      store(out + at, residual ? sums[v] + load(residual + at, count) : sums[v], count);
    }
  }
}

// Tiles multiply so fast that writing to rows far apart would stall, unless they are asked for now.
inline void fetch_rows(const Projection& p, int panel, ptrdiff_t start, int rows, const void* out) {
  ptrdiff_t size = p.type == kFloat32 ? 4 : 2, column = panel * (p.gated ? kLanes : kPanel);
  for (ptrdiff_t row = start; out && row < start + rows; row++)
    __builtin_prefetch(static_cast<const char*>(out) + (row * p.outputs + column) * size);
}

template <class Dot>
void project(const Projection& p, const void* x, int rows, const void* residual, void* out) {
  using Number = typename Dot::Number;
  constexpr bool bytes = std::is_same_v<Dot, Quads>;
  constexpr int kReadRows = 8, kSumRows = kTiled<Dot> ? 2 * kTile : 24, kBandBytes = 256 * 1024;
  // An odd number of cache lines, so that the rows do not compete for one set of the cache.
  int row_step = (ceil_div(p.depth, 16) | 1) * 16;
  auto* words = scratch<struct Prepared, uint32_t>(size_t(rows + kTile) * row_step);
  auto* row_scales = scratch<struct RowScales, float>(rows);
  team.run(ceil_div(rows, kReadRows), [&](int task) {
    int vectors = ceil_div(p.inputs, kLanes);
    auto* row = reinterpret_cast<Floats*>(scratch<struct Row, float>(vectors * kLanes));
    for (ptrdiff_t r = task * kReadRows; r < std::min(rows, (task + 1) * kReadRows); r++) {
      with_type(p.type, [&](auto t) {
        read_row(p, static_cast<const decltype(t)*>(x) + r * p.inputs, row);
      });
      auto* numbers = reinterpret_cast<Number*>(words + r * row_step);
      if constexpr (bytes) row_scales[r] = quantise(p, row, numbers);
      else
        for (int v = 0; v < vectors; v++) store(numbers + v * kLanes, row[v]);
    }
  });

  // A band of rows stays in the core's cache while the panels pass by.
  int bands = ceil_div(rows, std::max(kBandBytes / (4 * row_step), 2 * kSumRows));
  int band_rows = ceil_div(ceil_div(rows, bands), kPassRows<Dot>) * kPassRows<Dot>;
  int panels = ceil_div(p.outputs, p.gated ? kLanes : kPanel);
  team.run(bands * panels, [&](int task) {
    int panel = task % panels, start = task / panels * band_rows,
        stop = std::min(start + band_rows, rows);
    auto* columns =
        static_cast<const typename Dot::Column*>(p.panels) + size_t(panel) * p.depth * kPanel;
    // Weights come straight from memory. One pass over them fetches just ahead of itself, and
    // several share the fetching of the next panel.
    int passes = std::max(ceil_div(stop - start, kPassRows<Dot>), 1),
        word_bytes = kPanel * sizeof *columns;
    Ahead ahead{reinterpret_cast<const char*>(columns) +
                    (passes == 1 ? kPrefetchBytes : p.depth * word_bytes),
                ceil_div(word_bytes, passes)};
    [[maybe_unused]] Tiles<Dot> tiles;
    for (ptrdiff_t r = start; r < stop; r += kSumRows) {
      int count = std::min<int>(kSumRows, stop - r);
      if constexpr (kTiled<Dot>)
        fetch_rows(p, panel, r, count, residual), fetch_rows(p, panel, r, count, out);
      Floats sums[2 * kSumRows];
      product<Dot, true>({words + r * row_step, row_step, 1, count, p.depth}, columns,
                         reinterpret_cast<typename Dot::Sum*>(sums), nullptr, &ahead);
      if constexpr (bytes)
        for (int i = 0; i < 2 * count; i++) {
          int column = panel * kPanel + i % 2 * kLanes;
          Floats whole = MM(cvtepi32_ps)(Raw(Ints(sums[i]) - read<Ints>(p.zeros + column)));
          sums[i] = whole * load(p.scales + column) * row_scales[r + i / 2];
        }
      with_type(p.type, [&](auto t) {
        auto* added =
            residual ? static_cast<const decltype(t)*>(residual) + r * p.outputs : nullptr;
        write_sums(p, panel, count, sums, added, static_cast<decltype(t)*>(out) + r * p.outputs);
      });
    }
  });
}
