// Runs a fused projection: norm and quantisation before the matmul, and bias, gate and residual
// after it.
#pragma once
#include <type_traits>

#include "packed.h"
#include "team.h"
#include "tiles.h"

// A projection's packed weights and shape. matmul.py mirrors this layout and packs the weights.
struct Projection {
  const void* panels;    // [panels, depth, kPanel]; if gated, half of each panel is the gates
  const float* bias;     // [panels, kPanel], or null
  const float* norm;     // [inputs], or null
  const float* scales;   // [panels, kPanel], for int8
  const int32_t* zeros;  // [panels, kPanel], for int8: the zero point's part of each sum
  float eps;
  int32_t inputs, outputs, depth, gated;
  int32_t numbers_in_word;
  int32_t rotation;  // the width of the Hadamard matrix, for int8
  Type weight_type, type;
  Packing packing;  // in place of `panels`, unless its element is kPlain
};

// The functions below copy what their loops need out of the projection. The compiler would
// otherwise read it again after every store.

// Reads a row into whole vectors, times the norm's weights. Returns the norm's factor, which the
// caller has yet to apply.
template <class T> float read_row(const Projection& p, const T* x, Floats* row) {
  const int inputs = p.inputs;
  const float* norm = p.norm;
  Floats squares{};
  for (int at = 0; at < inputs; at += kLanes) {
    Floats values = load(x + at, inputs - at);
    squares += values * values;
    *row++ = norm ? values * load(norm + at, inputs - at) : values;
  }
  return norm ? 1 / std::sqrt(reduce_sum(squares) / inputs + p.eps) : 1;
}

// Multiplies each run of Width numbers by the Hadamard matrix. Returns the largest magnitude.
template <int Width = 64> float rotate_row(int width, Floats* row, int vectors) {
  if constexpr (Width > 1)
    if (width < Width) return rotate_row<Width / 2>(width, row, vectors);
  constexpr int kRun = ceil_div(Width, kLanes);
  Floats maxima = broadcast(1e-20f);
  for (Floats* run = row; run != row + vectors; run += kRun) {
    Floats x[kRun];
    UNROLLED (v, kRun) x[v] = run[v];
    UNROLLED (round, __builtin_ctz(Width)) {
      int bit = 1 << round, apart = bit / kLanes;
      UNROLLED (v, kRun) {
        if (!apart) {
          x[v] = x[v] * ((lane_numbers() & bit) ? broadcast(-1) : broadcast(1)) +
                 swap_lanes(x[v], bit);
        } else if (!(v & apart)) {
          Floats a = x[v], b = x[v + apart];
          x[v] = a + b, x[v + apart] = a - b;
        }
      }
    }
    UNROLLED (v, kRun) run[v] = x[v], maxima = maximum(maxima, Floats(Bits(x[v]) & 0x7fffffff));
  }
  return reduce_max(maxima);
}

// Rotates the row and quantises it to bytes with a zero point of 128. Returns their scale.
inline float quantise(int width, Floats* row, int vectors, uint8_t* out) {
  float step = rotate_row(width, row, vectors) / 127, inverse = 1 / step;
  for (int v = 0; v < vectors; v++) {
    Raw rounded = Raw(Ints(MM(cvtps_epi32)(row[v] * inverse)) + 128);
#ifdef __AVX512F__
    write(out + v * kLanes, _mm512_cvtepi32_epi8(rounded));
#else
    __m128i shorts =
        _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
    write(out + v * kLanes, _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
#endif
  }
  return step / std::sqrt(float(width));
}

// Scales, gates and writes rows of one panel's sums. `row_scales`, `residual` and `out` point at
// the first of those rows.
template <class T, class Sum, bool Gated>
void write_sums(const Projection& p, int panel, int rows, const Sum* sums, const float* row_scales,
                const T* residual, T* out) {
  constexpr bool kBytes = std::is_integral_v<std::decay_t<decltype(Sum{}[0])>>;
  constexpr int kVectors = Gated ? 1 : 2, kDegree = std::is_same_v<T, float> ? 6 : 4;
  const ptrdiff_t outputs = p.outputs, column = panel * kVectors * kLanes;
  Floats bias[2] = {}, scales[2];
  Ints zeros[2];
  UNROLLED (v, 2) {
    int at = panel * kPanel + v * kLanes;
    if (p.bias) bias[v] = load(p.bias + at);
    if constexpr (kBytes) scales[v] = load(p.scales + at), zeros[v] = read<Ints>(p.zeros + at);
  }
  auto write_rows = [&](auto load_part, auto store_part) {
    for (ptrdiff_t row = 0, at = column; row < rows; row++, at += outputs) {
      Floats y[2];
      UNROLLED (v, 2) {
        Sum sum = sums[2 * row + v];
        if constexpr (!kBytes) y[v] = sum + bias[v];
        else y[v] = MM(cvtepi32_ps)(Raw(sum - zeros[v])) * (scales[v] * row_scales[row]) + bias[v];
      }
      if constexpr (Gated) y[0] *= y[1] / (1 + power_of_two<kDegree>(-kLog2E * y[0]));
      UNROLLED (v, kVectors) {
        if (residual) y[v] += load_part(residual + at + v * kLanes, v);
        store_part(out + at + v * kLanes, y[v], v);
      }
    }
  };
  auto count = [&](int v) { return std::max<int>(outputs - column - v * kLanes, 0); };
  if (count(kVectors - 1) >= kLanes)
    write_rows([](const T* from, int) { return load(from); },
               [](T* to, Floats x, int) { store(to, x); });
  else
    write_rows([&](const T* from, int v) { return load(from, count(v)); },
               [&](T* to, Floats x, int v) { store(to, x, count(v)); });
}

// Prefetches output rows. AMX multiplies so fast that writing to rows far apart would stall.
inline void prefetch_rows(const Projection& p, int panel, ptrdiff_t start, int rows,
                          const void* out) {
  ptrdiff_t size = p.type == kFloat32 ? 4 : 2, column = panel * (p.gated ? kLanes : kPanel);
  for (ptrdiff_t row = start; out && row < start + rows; row++)
    __builtin_prefetch(static_cast<const char*>(out) + (row * p.outputs + column) * size);
}

// Returns a panel's weights. Packed ones are valid until this thread's next call.
template <class Dot, bool Packed>
const typename Dot::Column* columns_of(const Projection& p, int panel) {
  size_t size = size_t(p.depth) * kPanel;
  if constexpr (Packed) {
    auto* columns = scratch<struct Unpacked, typename Dot::Column>(size);
    with_element(p.packing.element,
                 [&](auto element) { unpack_panel<element(), Dot>(p.packing, panel, columns); });
    return columns;
  }
  return static_cast<const typename Dot::Column*>(p.panels) + panel * size;
}

template <class Dot, bool Packed = false>
void project(const Projection& p, const void* x, int rows, const void* residual, void* out) {
  using Number = typename Dot::Number;
  using Sum = typename Dot::Sum;
  constexpr bool bytes = std::is_same_v<Dot, Int8Dot>;
  constexpr int kReadRows = 8, kSumRows = kTiled<Dot> ? 2 * kTile : 24, kBandBytes = 256 * 1024;
  // An odd number of cache lines, so that the rows do not compete for one set of the cache.
  int row_stride = (ceil_div(p.depth, 16) | 1) * 16;
  auto* words = scratch<struct Prepared, uint32_t>(size_t(rows + kTile) * row_stride);
  // Whether the rows are multiplied by packed codes as they are read.
  bool is_direct =
      Packed && rows <= kFewRows<Dot> && (sizeof(Number) == 4 || p.packing.has_nibbles());
  auto* row_scales = scratch<struct RowScales, float>(rows);
  team.run(ceil_div(rows, kReadRows), [&](int task) {
    int vectors = ceil_div(p.inputs, kLanes);
    auto* row = reinterpret_cast<Floats*>(scratch<struct Row, float>(vectors * kLanes));
    for (ptrdiff_t r = task * kReadRows; r < std::min(rows, (task + 1) * kReadRows); r++) {
      float factor;
      with_type(p.type, [&](auto t) {
        factor = read_row(p, static_cast<const decltype(t)*>(x) + r * p.inputs, row);
      });
      auto* numbers = reinterpret_cast<Number*>(words + r * row_stride);
      if constexpr (bytes) row_scales[r] = factor * quantise(p.rotation, row, vectors, numbers);
      else
        for (int v = 0; v < vectors; v++) store(numbers + v * kLanes, row[v] * factor);
      if (is_direct && sizeof(Number) == 2) pair_up(words + r * row_stride, p.depth);
    }
  });

  // A band of rows stays in the core's cache while the panels pass by.
  int bands = ceil_div(rows, std::max(kBandBytes / (4 * row_stride), 2 * kSumRows));
  int band_rows = ceil_div(ceil_div(rows, bands), kPassRows<Dot>) * kPassRows<Dot>;
  int panels = ceil_div(p.outputs, p.gated ? kLanes : kPanel);
  team.run(bands * panels, [&](int task) {
    int panel = task % panels, start = task / panels * band_rows,
        stop = std::min(start + band_rows, rows);
    auto write_out = [&](ptrdiff_t r, int count, const Sum* sums) {
      with_type(p.type, [&](auto t) {
        using T = decltype(t);
        auto* residual_rows = residual ? static_cast<const T*>(residual) + r * p.outputs : nullptr;
        auto* finish = p.gated ? write_sums<T, Sum, true> : write_sums<T, Sum, false>;
        finish(p, panel, count, sums, row_scales + r, residual_rows,
               static_cast<T*>(out) + r * p.outputs);
      });
    };
    Sum sums[2 * kSumRows];
    if constexpr (Packed)
      if (is_direct) {
        with_element(p.packing.element, [&](auto element) {
          using Word = std::conditional_t<sizeof(Number) == 2, uint32_t, float>;
          if constexpr (sizeof(Number) == 4 || kCodesInWord<element()> == 8)
            multiply_packed<element()>(p.packing, panel, reinterpret_cast<const Word*>(words),
                                       row_stride, rows, sums);
        });
        return write_out(0, rows, sums);
      }
    auto* columns = columns_of<Dot, Packed>(p, panel);
    // Weights come straight from memory. One pass over them prefetches just ahead of itself, and
    // several share the prefetching of the next panel.
    int passes = std::max(ceil_div(stop - start, kPassRows<Dot>), 1),
        word_bytes = kPanel * sizeof *columns;
    Prefetch ahead{reinterpret_cast<const char*>(columns) +
                       (passes == 1 ? kPrefetchBytes : p.depth * word_bytes),
                   ceil_div(word_bytes, passes)};
    if constexpr (Packed) {
      size_t size = p.packing.panel_words();
      ahead = {reinterpret_cast<const char*>(p.packing.codes + (panel + 1) * size),
               ceil_div(4 * size / p.depth, passes)};
    }
    [[maybe_unused]] Tiles<Dot> tiles;
    for (ptrdiff_t r = start; r < stop; r += kSumRows) {
      int count = std::min<int>(kSumRows, stop - r);
      if constexpr (kTiled<Dot>)
        prefetch_rows(p, panel, r, count, residual), prefetch_rows(p, panel, r, count, out);
      matmul<Dot, true>({words + r * row_stride, row_stride, 1, count, p.depth}, columns, sums,
                        nullptr, &ahead);
      write_out(r, count, sums);
    }
  });
}
