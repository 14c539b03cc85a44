// SIMD helpers for the widest vectors that the compiler's flags allow, AVX-512 or AVX2.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#ifdef __AVX512F__
#define MM(name) _mm512_##name
using Raw = __m512i;
using HalfRaw = __m256i;
#else
#define MM(name) _mm256_##name
using Raw = __m256i;
using HalfRaw = __m128i;
#endif

// A loop over sums that must stay in registers.
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

constexpr int kLanes = sizeof(Raw) / 4;
typedef float Floats __attribute__((vector_size(4 * kLanes), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes), may_alias));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
enum Type : int32_t { kFloat32, kBfloat16, kFloat16 };

// Calls `work` with a value of the type.
template <class Work> void with_type(Type type, Work work) {
  if (type == kFloat32) work(float{});
  else if (type == kBfloat16) work(Bfloat16{});
  else work(Float16{});
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Returns room for at least `count` values, aligned for vectors. Each thread has one buffer for
// each Tag, which stays valid until that thread asks for it again.
template <class Tag, class T> T* scratch(size_t count) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * 64 < count * sizeof(T)) lines.resize(count * sizeof(T) / 64 + 1);
  return reinterpret_cast<T*>(lines.data());
}

template <class V> V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class V> void write(void* to, V value) { std::memcpy(to, &value, sizeof value); }

inline void prefetch(const void* line) { __builtin_prefetch(line, 0, 2); }

inline Floats broadcast(float x) { return MM(set1_ps)(x); }
inline Floats maximum(Floats a, Floats b) { return MM(max_ps)(a, b); }
inline Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}

inline Floats load(const float* from) { return read<Floats>(from); }
inline Floats load(const Float16* from) { return MM(cvtph_ps)(read<HalfRaw>(from)); }
inline Floats load(const Bfloat16* from) {
  return Floats(Bits(MM(cvtepu16_epi32)(read<HalfRaw>(from))) << 16);
}

inline void store(float* to, Floats x) { write(to, x); }
inline void store(Float16* to, Floats x) { write(to, MM(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT)); }
inline void store(Bfloat16* to, Floats x) {
#ifdef __AVX512BF16__
  write(to, _mm512_cvtneps_pbh(x));
#else
  Bits rounded = (Bits(x) + 0x7fff + (Bits(x) >> 16 & 1)) >> 16;  // ties go to even
  write(to, __builtin_convertvector(x == x ? rounded : Bits{} + 0x7fc0, Shorts));
#endif
}

// These two touch no more than `count` values, for the end of a row.
template <class T> Floats load(const T* from, int count) {
  if (count >= kLanes) return load(from);
  T part[kLanes] = {};
  std::copy_n(from, count, part);
  return load(part);
}
template <class T> void store(T* to, Floats x, int count) {
  if (count >= kLanes) return store(to, x);
  T part[kLanes];
  store(part, x);
  std::copy_n(part, count, to);
}

// Exchanges the lanes whose numbers differ in just this bit.
inline Floats swap_lanes(Floats x, int bit) {
#ifdef __AVX512F__
  return _mm512_permutexvar_ps(Raw(lane_numbers() ^ bit), x);
#else
  return _mm256_permutevar8x32_ps(x, Raw(lane_numbers() ^ bit));
#endif
}

inline float reduce_sum(Floats x) {
  for (int bit = 1; bit < kLanes; bit *= 2) x += swap_lanes(x, bit);
  return x[0];
}
inline float reduce_max(Floats x) {
  for (int bit = 1; bit < kLanes; bit *= 2) x = maximum(x, swap_lanes(x, bit));
  return x[0];
}

// Returns the sums of neighbouring lanes: a's, then b's.
inline Floats pair_sums(Floats a, Floats b) {
#ifdef __AVX512F__
  Ints even = 2 * lane_numbers();
  return _mm512_permutex2var_ps(a, Raw(even), b) + _mm512_permutex2var_ps(a, Raw(even + 1), b);
#else
  return Floats(_mm256_permute4x64_pd(__m256d(_mm256_hadd_ps(a, b)), 0xd8));
#endif
}

// Packs Count vectors into one, in order, by summing each run of Count lanes.
template <int Count> [[gnu::always_inline]] inline Floats folded(const Floats* x) {
  if constexpr (Count == 1) return *x;
  else return pair_sums(folded<Count / 2>(x), folded<Count / 2>(x + Count / 2));
}

// Returns 2 to the power of a finite x, by a series around the nearest whole number. Degree 3 is
// enough for bfloat16, and 6 for float32.
template <int Degree = 6> Floats power_of_two(Floats x) {
  constexpr float terms[] = {1,
                             0.693147181f,
                             0.240226507f,
                             0.0555041087f,
                             0.00961812911f,
                             0.00133335581f,
                             0.000154035304f};
#ifdef __AVX512F__
  Floats whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT);
#else
  x = _mm256_min_ps(broadcast(127), maximum(broadcast(-127), x));
  Floats whole = _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT);
#endif
  Floats rest = x - whole, series = broadcast(terms[Degree]);
  for (int degree = Degree - 1; degree >= 0; degree--) series = series * rest + terms[degree];
#ifdef __AVX512F__
  return _mm512_scalef_ps(series, whole);
#else
  return series * Floats((Ints(_mm256_cvtps_epi32(whole)) + 127) << 23);
#endif
}

constexpr float kLog2E = 1.44269504f;
