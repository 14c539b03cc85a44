// Multiplies rows by a panel on Intel's matrix unit (AMX), where the level has it.
//
// A panel's layout is already the one that the unit wants. Every row goes through the unit, even
// a lone one, so that no row's result depends on what it was batched with.
#pragma once
#include <type_traits>

#include "multiply.h"

// A tile has this many rows of this many words. Both the rows and the sums must have room up to a
// whole number of tiles.
constexpr int kTile = 16;

#if defined(__AMX_TILE__) || defined(__AMXTILE__)  // as older versions of Clang spell it
#define HAS_TILES
template <class Dot>
constexpr bool kTiled = std::is_same_v<Dot, Bf16Dot> || std::is_same_v<Dot, Int8Dot>;

// Configures this thread's tiles for the object's lifetime. Libraries set their own shapes, so ours
// must not outlast it.
template <class Dot> struct Tiles {
  struct alignas(64) Shapes {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {kTile, kTile, kTile, kTile, kTile, kTile, kTile, kTile};
  };
  static constexpr Shapes kShapes{};
  Tiles() {
    if constexpr (kTiled<Dot>) _tile_loadconfig(&kShapes);
  }
  ~Tiles() {
    if constexpr (kTiled<Dot>) _tile_release();
  }
};

// Transposes a tile's worth of vectors in place, by interleaving the two halves four times.
[[gnu::always_inline]] inline void transpose(Floats* x) {
  Ints interleaved = lane_numbers() / 2 + lane_numbers() % 2 * kLanes;
  UNROLLED (round, 4) {
    Floats next[kTile];
    UNROLLED (i, kTile)
      next[i] = _mm512_permutex2var_ps(x[i / 2], Raw(interleaved + i % 2 * 8), x[i / 2 + 8]);
    UNROLLED (i, kTile) x[i] = next[i];
  }
}

// Tiles are named in the instruction itself.
#define ADD_TILES(Dot, sums, rows, columns)                                      \
  if constexpr (std::is_same_v<Dot, Int8Dot>) _tile_dpbusd(sums, rows, columns); \
  else _tile_dpbf16ps(sums, rows, columns)
// A projection's rows stream past, so that its panel may stay in the nearest cache.
#define LOAD_ROWS(tile, from, step)                               \
  if constexpr (Prefetches) _tile_stream_loadd(tile, from, step); \
  else _tile_loadd(tile, from, step)

// Multiplies one or two tiles of rows, to a depth of whole tiles. Tiles 0 to 3 hold sums, 4 and 5
// rows, and 6 and 7 columns.
template <class Dot, bool Prefetches, bool Both>
void multiply_tiles(const uint32_t* rows, ptrdiff_t row_stride, int depth, const uint32_t* panel,
                    typename Dot::Sum* out, Prefetch* ahead) {
  constexpr int kPanelBytes = 4 * kPanel;
  asm volatile("" ::: "memory");  // GCC does not know that loading a tile reads memory
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int word = 0; word < depth; word += kTile) {
    LOAD_ROWS(4, rows + word, 4 * row_stride);
    _tile_loadd(6, panel + word * kPanel, kPanelBytes);
    ADD_TILES(Dot, 0, 4, 6);
    _tile_loadd(7, panel + word * kPanel + kLanes, kPanelBytes);
    ADD_TILES(Dot, 1, 4, 7);
    if constexpr (Both) {
      LOAD_ROWS(5, rows + kTile * row_stride + word, 4 * row_stride);
      ADD_TILES(Dot, 2, 5, 6);
      ADD_TILES(Dot, 3, 5, 7);
    }
    if constexpr (Prefetches) {
      const char* stop = ahead->at + kTile * ahead->step;
      for (const char* line = ahead->at; line < stop; line += 64) prefetch(line);
      ahead->at = stop;
    }
  }
  _tile_stored(0, out, kPanelBytes);
  _tile_stored(1, out + 1, kPanelBytes);
  if constexpr (Both) {
    _tile_stored(2, out + 2 * kTile, kPanelBytes);
    _tile_stored(3, out + 2 * kTile + 1, kPanelBytes);
  }
}

// Works as `multiply` does, for rows whose words are contiguous.
template <class Dot, bool Prefetches>
void multiply_tiled(Words left, const uint32_t* panel, typename Dot::Sum* out,
                    const typename Dot::Sum* rescale, Prefetch* ahead) {
  using Sum = typename Dot::Sum;
  auto* first = static_cast<const uint32_t*>(left.first);
  int whole = left.depth / kTile * kTile;
  for (int row = 0; row < left.rows; row += 2 * kTile) {
    int count = std::min(2 * kTile, left.rows - row);
    Sum fresh[4 * kTile], *sums = out + 2 * row;
    auto* run = count > kTile ? multiply_tiles<Dot, Prefetches, true>
                              : multiply_tiles<Dot, Prefetches, false>;
    run(first + row * left.row_stride, left.row_stride, whole, panel, rescale ? fresh : sums,
        ahead);
    if (!rescale) continue;
    const Sum low = rescale[0], high = rescale[1];
    for (int i = 0; i < 2 * count; i += 2)
      sums[i] = sums[i] * low + fresh[i], sums[i + 1] = sums[i + 1] * high + fresh[i + 1];
  }
  if (whole == left.depth) return;
  const Sum ones[2] = {Sum{} + 1, Sum{} + 1};
  Words rest{first + whole, left.row_stride, 1, left.rows, left.depth - whole};
  multiply<Dot>(rest, panel + whole * kPanel, out, ones);
}
#else
template <class Dot> constexpr bool kTiled = false;
template <class Dot> struct Tiles {};
void transpose(Floats*);
template <class Dot, bool Prefetches, class... Arguments> void multiply_tiled(Arguments...);
#endif

// The rows that one pass over a panel serves.
template <class Dot> constexpr int kPassRows = kTiled<Dot> ? 2 * kTile : Dot::kRows;

// Runs `multiply`, on AMX if possible. The caller must hold a `Tiles<Dot>`.
template <class Dot, bool Prefetches = false>
void matmul(Words left, const typename Dot::Column* panel, typename Dot::Sum* out,
            const typename Dot::Sum* rescale = nullptr, Prefetch* ahead = nullptr) {
  if constexpr (kTiled<Dot>) multiply_tiled<Dot, Prefetches>(left, panel, out, rescale, ahead);
  else multiply<Dot, Prefetches>(left, panel, out, rescale, ahead);
}
