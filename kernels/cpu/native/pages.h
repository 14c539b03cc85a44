// Addresses a batch's rows in the paged KV cache, applies RoPE and writes the cache.
#pragma once
#include "team.h"
#include "vectors.h"

constexpr int kSparseBlock = 64;  // as in interface.py
constexpr int kMaxHeadDim = 256;  // and a multiple of 16; attention.py checks both
// The score of a masked key. It is finite, so that it can be subtracted.
constexpr float kMasked = -1e30f;

// A batch's positions and block tables. attention.py mirrors this layout.
struct Batch {
  const int32_t* positions;     // [rows]
  const int32_t* row_starts;    // [sequences + 1]
  const int32_t* tables;        // the sequences' block tables, end to end
  const int32_t* table_starts;  // [sequences]
  const float* cos_sin;         // [rows, head_dim]: cosines, then sines
  int32_t sequences, block_size, head_dim;
};

// Rows of queries, or of keys and values.
template <class T> struct Strided {
  const T* first;
  ptrdiff_t stride;
  const T* operator[](int row) const { return first + row * stride; }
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

  // Finds the slots of `count` positions, with only one division for each block.
  void slots(int first, int count, T** out) const {
    for (int i = 0, left_in_block = 0; i < count; i++, left_in_block--) {
      out[i] = left_in_block ? out[i - 1] + 2 * half : slot(first + i);
      if (!left_in_block) left_in_block = size_ - (first + i) % size_;
    }
  }

  const int half;  // a slot holds this many numbers of keys, and then as many of values

 private:
  T* pages_;
  unsigned size_;
  const int32_t* table_;
};

// Applies RoPE to one head of a row, and multiplies it by `scale`.
template <class T, class Out>
void rotate(const Batch& batch, int row, const T* x, float scale, Out* out) {
  int half = batch.head_dim / 2;
  const float* cos_sin = batch.cos_sin + ptrdiff_t(row) * batch.head_dim;
  for (int d = 0; d < half; d += kLanes) {
    int count = half - d;
    Floats cos = scale * load(cos_sin + d, count), sin = scale * load(cos_sin + half + d, count);
    Floats a = load(x + d, count), b = load(x + half + d, count);
    store(out + d, a * cos - b * sin, count);
    store(out + half + d, b * cos + a * sin, count);
  }
}

// Returns the softmax scale, for scores in base 2.
inline float query_scale(const Batch& batch) { return kLog2E / std::sqrt(float(batch.head_dim)); }

// Writes kv, whose rows are [layers, 2, kv_heads, head_dim], to the cache and rotates the keys. The
// layers' pages lie `layer_stride` apart.
template <class T>
void write_pages(const Batch& batch, Strided<T> kv, T* pages, int kv_heads, int layers,
                 ptrdiff_t layer_stride) {
  constexpr int kTaskRows = 32;
  int rows = batch.row_starts[batch.sequences], bands = ceil_div(rows, kTaskRows);
  team.run(layers * bands, [&](int task) {
    int layer = task / bands, start = task % bands * kTaskRows, sequence = 0;
    for (int row = start; row < std::min(start + kTaskRows, rows); row++) {
      while (row >= batch.row_starts[sequence + 1]) sequence++;
      Pages<T> cache(batch, sequence, pages + layer * layer_stride, kv_heads);
      const T* from = kv[row] + layer * 2 * cache.half;
      T* to = cache.slot(batch.positions[row]);
      for (int at = 0; at < cache.half; at += batch.head_dim)
        rotate(batch, row, from + at, 1, to + at);
      std::copy_n(from + cache.half, cache.half, to + cache.half);
    }
  });
}

// The arguments of one layer's attention.
template <class T> struct Attention {
  const Batch& batch;
  Strided<T> queries;  // each row is [heads, head_dim]
  const T* pages;
  int heads, kv_heads;
  int window = INT32_MAX;                 // the most positions that a row sees
  const bool* kept = nullptr;             // [heads, query_block_count, key_block_count], or null
  const int32_t* query_blocks = nullptr;  // [rows], with `kept`
  int query_block_count = 0, key_block_count = 0;
  T* out = nullptr;              // [rows, heads, head_dim]
  const float* sinks = nullptr;  // [heads], or null

  // Returns what a head's sink adds to the sum of a softmax whose largest score is `row_max`.
  float sink_weight(int head, float row_max) const {
    return sinks ? std::exp2(sinks[head] * kLog2E - row_max) : 0;
  }
};
