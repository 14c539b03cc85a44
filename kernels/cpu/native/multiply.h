// The matmul microkernel of both the projections and prefill attention: rows times a panel.
//
// A row is a run of 32-bit words, each holding as many numbers as one instruction multiplies
// and adds: one float, two bfloat16s or four bytes. For each such word, a panel has the matching
// numbers of kPanel columns side by side.
#pragma once
#include "vectors.h"

constexpr int kPanel = 2 * kLanes;
constexpr int kRegisterRows = kLanes == 16 ? 8 : 6;  // two registers of sums for each

// A `Dot` type says how one instruction multiplies and adds words. This one takes a float at a
// time.
template <class Weight> struct FloatDot {
  using Number = float;   // in a row
  using Column = Weight;  // a word's worth in a panel
  using Sum = Floats;
  static constexpr int kRows = kRegisterRows;
  static Floats columns(const Column* from) { return load(from); }
  template <class T> static Floats words(const T* from, int) { return load(from); }
  static Sum add(Sum sum, Raw word, Floats columns) {
    return MM(fmadd_ps)(Floats(word), columns, sum);
  }
};

#ifdef __AVX512BF16__
struct Bf16Dot {
  using Number = Bfloat16;
  using Column = uint32_t;
  using Sum = Floats;
  static constexpr int kRows = kRegisterRows;
  static Raw columns(const Column* from) { return read<Raw>(from); }
  // Loads a vector of words from the `count` numbers that are left of a row.
  static Raw words(const Number* from, int count) {
    return count < 2 * kLanes ? _mm512_zextsi256_si512(read<HalfRaw>(from)) : read<Raw>(from);
  }
  static Sum add(Sum sum, Raw word, Raw columns) {
    return _mm512_dpbf16_ps(sum, __m512bh(word), __m512bh(columns));
  }
};
#endif

// Multiplies unsigned rows by signed columns. Without VNNI, weights beyond 63 may saturate.
struct Int8Dot {
  using Number = uint8_t;
  using Column = uint32_t;
  using Sum = Ints;
  static constexpr int kRows = kLanes == 16 ? kRegisterRows : 4;
  static Raw columns(const Column* from) { return read<Raw>(from); }
  static Sum add(Sum sum, Raw word, Raw columns) {
#ifdef __AVX512VNNI__
    return Ints(_mm512_dpbusd_epi32(Raw(sum), word, columns));
#else
    return sum + Ints(MM(madd_epi16)(MM(maddubs_epi16)(word, columns), MM(set1_epi16)(1)));
#endif
  }
};

// Chooses the `Dot` with which attention multiplies numbers that are stored as T.
template <class T> struct DotFor {
  using Dot = FloatDot<float>;
};
#ifdef __AVX512BF16__
template <> struct DotFor<Bfloat16> {
  using Dot = Bf16Dot;
};
#endif

// Packs these numbers into words. With one number in a word, `second` is left out.
template <int InWord> Floats words_of(Floats first, [[maybe_unused]] Floats second) {
#ifdef __AVX512BF16__
  if constexpr (InWord == 2) {
    Raw order = Raw(lane_numbers() | (lane_numbers() + kLanes) << 16);
    return Floats(_mm512_permutexvar_epi16(order, Raw(_mm512_cvtne2ps_pbh(second, first))));
  }
#endif
  return first;
}

// The left operand of a matmul.
struct Words {
  const void* first;
  ptrdiff_t row_stride, word_stride;  // in words
  int rows, depth;
};

constexpr int kPrefetchBytes = 2048;  // far enough ahead to hide the wait for memory

// The memory to prefetch during a matmul, `step` bytes for each word multiplied.
struct Prefetch {
  const char* at;
  ptrdiff_t step;
};

// Sets out[2 * row] and out[2 * row + 1]. With `rescale`, it multiplies their old values by that
// and adds to them.
template <class Dot, bool Prefetches = false, int Rows = Dot::kRows>
void multiply(Words left, const typename Dot::Column* panel, typename Dot::Sum* out,
              const typename Dot::Sum* rescale = nullptr, Prefetch* ahead = nullptr) {
  auto* first = static_cast<const char*>(left.first);
  for (; left.rows >= Rows;
       left.rows -= Rows, first += 4 * Rows * left.row_stride, out += 2 * Rows) {
    typename Dot::Sum sums[2 * Rows];
    UNROLLED (i, 2 * Rows) sums[i] = rescale ? out[i] * rescale[i % 2] : typename Dot::Sum{};
    const char* words = first;
    Prefetch next = Prefetches ? *ahead : Prefetch{};
    for (auto* at = panel; at != panel + left.depth * kPanel; at += kPanel) {
      if constexpr (Prefetches) {
        prefetch(next.at);
        if (kPanel * sizeof *at > 64) prefetch(next.at + 64);
        next.at += next.step;
      }
      auto low = Dot::columns(at), high = Dot::columns(at + kLanes);
      UNROLLED (row, Rows) {
        Raw word = MM(set1_epi32)(read<int32_t>(words + 4 * row * left.row_stride));
        sums[2 * row] = Dot::add(sums[2 * row], word, low);
        sums[2 * row + 1] = Dot::add(sums[2 * row + 1], word, high);
      }
      words += 4 * left.word_stride;
    }
    UNROLLED (i, 2 * Rows) out[i] = sums[i];
    if constexpr (Prefetches) *ahead = next;
  }
  left.first = first;
  if constexpr (Rows > 1)
    if (left.rows) multiply<Dot, Prefetches, Rows - 1>(left, panel, out, rescale, ahead);
}
