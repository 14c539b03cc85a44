// Where a batch's rows sit in the paged cache, RoPE, and writing the cache.
#pragma once
#include "team.h"
#include "vectors.h"

constexpr int kStretch = 64;       // as in interface.py
constexpr int kMostHeadDim = 256;  // and a multiple of 16; attention.py sees to both
constexpr float kUnseen =
    -1e30f;  // the score of a hidden key; finite, so that it can be subtracted

// Mirrored in attention.py.
struct Batch {
  const int32_t* positions;     // [rows]
  const int32_t* row_starts;    // [sequences + 1]
  const int32_t* tables;        // the sequences' block tables, end to end
  const int32_t* table_starts;  // [sequences]
  const float* turns;           // [rows, head_dim]: cosines, then sines
  int32_t sequences, block_size, head_dim;
};

// Rows of queries, or of keys and values.
template <class T> struct Strided {
  const T* first;
  ptrdiff_t step;
  const T* operator[](int row) const { return first + row * step; }
};

// One sequence's view of a layer's cache.
template <class T> class Pages {
 public:
  Pages(const Batch& batch, int sequence, T* pages, int kv_heads)
      : half(kv_heads * batch.head_dim),
        pages_(pages),
        size_(batch.block_size),
        table_(batch.tables + batch.table_starts[sequence]) {}

  T* slot(unsigned position) const {
    return pages_ + (ptrdiff_t(table_[position / size_]) * size_ + position % size_) * 2 * half;
  }

  // Of `count` positions, with a division only for each block.
  void slots(int first, int count, T** out) const {
    for (int i = 0, left_in_block = 0; i < count; i++, left_in_block--) {
      out[i] = left_in_block ? out[i - 1] + 2 * half : slot(first + i);
      if (!left_in_block) left_in_block = size_ - (first + i) % size_;
    }
  }

  const int half;  // a slot has so many numbers of keys, and then as many of values

 private:
  T* pages_;
  unsigned size_;
  const int32_t* table_;
};

// One head of a row, through RoPE and times `scale`.
template <class T, class Out>
void rotate(const Batch& batch, int row, const T* x, float scale, Out* out) {
  int half = batch.head_dim / 2;
  const float* turns = batch.turns + ptrdiff_t(row) * batch.head_dim;
  for (int d = 0; d < half; d += kLanes) {
    int count = half - d;
    Floats cos = scale * load(turns + d, count), sin = scale * load(turns + half + d, count);
    Floats a = load(x + d, count), b = load(x + half + d, count);
    store(out + d, a * cos - b * sin, count);
    store(out + half + d, b * cos + a * sin, count);
  }
}

// Scores are in base 2.
inline float query_scale(const Batch& batch) { return kLog2E / std::sqrt(float(batch.head_dim)); }

// Each row of kv is [layers, 2, kv_heads, head_dim]. The layers' pages lie `layer_step` apart.
template <class T>
void write_pages(const Batch& batch, Strided<T> kv, T* pages, int kv_heads, int layers,
                 ptrdiff_t layer_step) {
  constexpr int kTaskRows = 32;
  int rows = batch.row_starts[batch.sequences], bands = ceil_div(rows, kTaskRows);
  team.run(layers * bands, [&](int task) {
    int layer = task / bands, start = task % bands * kTaskRows, sequence = 0;
    for (int row = start; row < std::min(start + kTaskRows, rows); row++) {
      while (row >= batch.row_starts[sequence + 1]) sequence++;
      Pages<T> own(batch, sequence, pages + layer * layer_step, kv_heads);
      const T* from = kv[row] + layer * 2 * own.half;
      T* to = own.slot(batch.positions[row]);
      for (int at = 0; at < own.half; at += batch.head_dim)
        rotate(batch, row, from + at, 1, to + at);
      std::copy_n(from + own.half, own.half, to + own.half);
    }
  });
}

// The arguments of one layer's attention.
template <class T> struct Attention {
  const Batch& batch;
  Strided<T> queries;  // each row is [heads, head_dim]
  const T* pages;
  int heads, kv_heads;
  int window = INT32_MAX;              // the most positions that a row sees
  const bool* kept = nullptr;          // [heads, stretches, key_stretches], or null
  const int32_t* stretches = nullptr;  // [rows], with `kept`
  int stretch_count = 0, key_stretches = 0;
  T* out = nullptr;  // [rows, heads, head_dim]
};
