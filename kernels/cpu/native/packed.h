// Multiplies by the weights of a quantised checkpoint, which stay packed in memory.
//
// A panel has a 32-bit word of codes for each column, and then the next word. A few rows are
// multiplied by the codes as they are read. For more, the panel is first unpacked.
#pragma once
#include "multiply.h"

enum Element : int32_t { kPlain, kInt4, kFp4, kInt8, kFp8 };
enum ScaleType : int32_t { kFloat32Scales, kBfloat16Scales, kFloat16Scales, kFp8Scales };

// The most rows that are multiplied by the codes as they are read.
template <class Dot> constexpr int kFewRows = sizeof(typename Dot::Number) == 2 ? 8 : 4;

// The parts of a `PackedWeight`, in panels. matmul.py mirrors this layout.
struct Packing {
  const uint32_t* codes;       // [panels, words, kPanel]
  const void* scales;          // [panels, groups, kPanel]
  const uint8_t* zeros;        // like the scales, or null
  const float* output_scales;  // [panels, kPanel]
  float midpoint;              // the zero point if there are no `zeros`
  int32_t groups, group_words;
  Element element;
  ScaleType scale_type;

  bool has_nibbles() const { return element == kInt4 || element == kFp4; }
  size_t panel_words() const { return size_t(groups) * group_words * kPanel; }
};

inline Bits load_bytes(const uint8_t* from) {
#ifdef __AVX512F__
  return Bits(_mm512_cvtepu8_epi32(read<__m128i>(from)));
#else
  return Bits(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#endif
}

template <Element E> constexpr int kCodesInWord = E == kInt4 || E == kFp4 ? 8 : 4;
constexpr float kFp4Values[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};

// Returns the value of each word's code with this index.
template <Element E> [[gnu::always_inline]] inline Floats decode(Bits words, int index) {
  if constexpr (E == kFp8) {
    // Every code is read as a normal number, since our threads take subnormal floats for zero. The
    // minimum then corrects those whose exponent is 0.
    Bits top = words << (24 - 8 * index);
    Floats normal = Floats((top >> 4 & 0x07f00000) + (120 << 23));
    return Floats(Bits(MM(min_ps)(normal, 2 * normal - 0x1p-6f)) | (top & 0x80000000));
  } else if constexpr (E == kInt8) {
    return MM(cvtepi32_ps)(Raw(words >> 8 * index & 255));
  } else {
    Bits codes = words >> 4 * index;  // a permutation reads only the lowest bits
#ifdef __AVX512F__
    Floats table = E == kFp4 ? load(kFp4Values) : MM(cvtepi32_ps)(Raw(lane_numbers()));
    return _mm512_permutexvar_ps(Raw(codes), table);
#else
    if constexpr (E == kInt4) return MM(cvtepi32_ps)(Raw(codes & 15));
    return Floats(Bits(_mm256_permutevar8x32_ps(load(kFp4Values), Raw(codes))) | (codes & 8) << 28);
#endif
  }
}

// One group's scales and zero points, for the two vectors of a panel.
template <Element E> struct Group {
  Floats scales[2], zeros[2];

  [[gnu::always_inline]] Group(const Packing& p, int panel, int group) {
    UNROLLED (v, 2) {
      size_t at = (size_t(panel) * p.groups + group) * kPanel + v * kLanes;
      if (p.scale_type == kFp8Scales)
        scales[v] = decode<kFp8>(load_bytes(static_cast<const uint8_t*>(p.scales) + at), 0);
      else
        with_type(Type(p.scale_type), [&](auto t) {
          scales[v] = load(static_cast<const decltype(t)*>(p.scales) + at);
        });
      scales[v] *= load(p.output_scales + panel * kPanel + v * kLanes);
      zeros[v] = p.zeros ? MM(cvtepi32_ps)(Raw(load_bytes(p.zeros + at))) : broadcast(p.midpoint);
    }
  }

  [[gnu::always_inline]] Floats unscaled(const uint32_t* codes, int v, int index) const {
    Floats values = decode<E>(read<Bits>(codes + v * kLanes), index);
    return E == kInt4 || E == kInt8 ? values - zeros[v] : values;
  }
};

// Calls `work` with the element as a constant.
template <class Work> void with_element(Element element, Work work) {
  if (element == kInt4) work(std::integral_constant<Element, kInt4>{});
  else if (element == kFp4) work(std::integral_constant<Element, kFp4>{});
  else if (element == kInt8) work(std::integral_constant<Element, kInt8>{});
  else work(std::integral_constant<Element, kFp8>{});
}

// Sets out[2 * row] and out[2 * row + 1] for a few rows of floats.
template <Element E, int Rows = kFewRows<FloatDot<float>>>
void multiply_packed(const Packing p, int panel, const float* x, ptrdiff_t row_stride, int rows,
                     Floats* out) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_packed<E, Rows - 1>(p, panel, x, row_stride, rows, out);
  constexpr int kChains = 4 / Rows;  // of additions, so that none waits for the last
  const uint32_t* codes = p.codes + panel * p.panel_words();
  std::fill_n(out, 2 * Rows, Floats{});
  for (int index = 0; index < p.groups; index++) {
    const Group<E> group(p, panel, index);
    Floats sums[kChains][2 * Rows];
    UNROLLED (i, kChains * 2 * Rows) sums[i % kChains][i / kChains] = Floats{};
    for (int word = 0; word < p.group_words; word++, codes += kPanel, x += kCodesInWord<E>) {
      for (int line = 0; line < kPanel; line += 16) prefetch(codes + kPrefetchBytes / 4 + line);
      UNROLLED (i, kCodesInWord<E>)
        UNROLLED (v, 2) {
          Floats weights = group.unscaled(codes, v, i);
          UNROLLED (row, Rows) sums[i % kChains][2 * row + v] += x[row * row_stride + i] * weights;
        }
    }
    UNROLLED (i, 2 * Rows) {
      UNROLLED (chain, kChains - 1) sums[0][i] += sums[chain + 1][i];
      out[i] += sums[0][i] * group.scales[i % 2];
    }
  }
}

#ifdef __AVX512BF16__
// Reorders each eight numbers of a row, so that a word holds two that were four apart. Their codes
// lie at the same place in the two halves of a word.
inline void pair_up(uint32_t* words, int count) {
  Raw order = _mm512_set4_epi32(0x0f0e0706, 0x0d0c0504, 0x0b0a0302, 0x09080100);
  for (int at = 0; at < count; at += kLanes)
    write(words + at, _mm512_shuffle_epi8(read<Raw>(words + at), order));
}

// Does the same for 4-bit codes and paired-up rows of bfloat16, with half the instructions.
template <Element E, int Rows = kFewRows<Bf16Dot>>
void multiply_packed(const Packing p, int panel, const uint32_t* x, ptrdiff_t row_stride, int rows,
                     Floats* out) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_packed<E, Rows - 1>(p, panel, x, row_stride, rows, out);
  constexpr int kChains = std::max(4 / Rows, 1);
  Floats values = E == kFp4 ? load(kFp4Values) : _mm512_cvtepi32_ps(Raw(lane_numbers() - 8));
  const Raw table = Raw(_mm512_cvtne2ps_pbh(values, values)), ones = _mm512_set1_epi16(0x3f80);
  const uint32_t* codes = p.codes + panel * p.panel_words();
  std::fill_n(out, 2 * Rows, Floats{});
  for (int index = 0; index < p.groups; index++) {
    const Group<E> group(p, panel, index);
    Floats sums[kChains][2 * Rows];
    UNROLLED (i, kChains * 2 * Rows) sums[i % kChains][i / kChains] = Floats{};
    if (p.zeros)  // the table takes every zero point for 8
      UNROLLED (row, Rows) {
        Floats total{};
        for (int at = 0, count = 4 * p.group_words; at < count; at += kLanes) {
          __mmask16 within = (1u << std::min(count - at, kLanes)) - 1;
          total = Bf16Dot::add(total, _mm512_maskz_loadu_epi32(within, x + row * row_stride + at),
                               ones);
        }
        UNROLLED (v, 2) sums[0][2 * row + v] = (8 - group.zeros[v]) * reduce_sum(total);
      }
    for (int word = 0; word < p.group_words; word++, codes += kPanel, x += 4) {
      for (int line = 0; line < kPanel; line += 16) prefetch(codes + kPrefetchBytes / 4 + line);
      UNROLLED (i, 4)
        UNROLLED (v, 2) {
          Raw weights =
              _mm512_permutexvar_epi16(Raw(read<Bits>(codes + v * kLanes) >> 4 * i), table);
          UNROLLED (row, Rows) {
            Floats& sum = sums[i % kChains][2 * row + v];
            sum = Bf16Dot::add(sum, _mm512_set1_epi32(x[row * row_stride + i]), weights);
          }
        }
    }
    UNROLLED (i, 2 * Rows) {
      UNROLLED (chain, kChains - 1) sums[0][i] += sums[chain + 1][i];
      out[i] += sums[0][i] * group.scales[i % 2];
    }
  }
}
#else
inline void pair_up(uint32_t*, int) {}
#endif

// Writes a panel out as `multiply` takes it.
template <Element E, class Dot>
void unpack_panel(const Packing p, int panel, typename Dot::Column* out) {
  constexpr int kInWord = 4 / sizeof(typename Dot::Number);
  const uint32_t* codes = p.codes + panel * p.panel_words();
  for (int index = 0; index < p.groups; index++) {
    const Group<E> group(p, panel, index);
    for (int word = 0; word < p.group_words; word++, codes += kPanel)
      UNROLLED (i, kCodesInWord<E> / kInWord)
        UNROLLED (v, 2) {
          auto weights = [&](int at) { return group.unscaled(codes, v, at) * group.scales[v]; };
          write(out, words_of<kInWord>(weights(i * kInWord), weights((i + 1) * kInWord - 1)));
          out += kLanes;
        }
  }
}
