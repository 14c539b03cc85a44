// What Python calls. Shapes and types have been checked there.
#include "decode.h"
#include "limits.h"
#include "prefill.h"
#include "project.h"

template <class T> static void attend(const Attention<T>& a) {
  struct Tile { int sequence, start, rows; };
  std::vector<Tile> tiles;
  std::vector<int> singles;
  for (int sequence = 0; sequence < a.batch.sequences; sequence++) {
    int start = a.batch.row_starts[sequence], stop = a.batch.row_starts[sequence + 1];
    if (stop - start == 1 && !a.kept) singles.push_back(sequence);
    else for (; start < stop; start += kStretch) tiles.push_back({sequence, start, std::min(kStretch, stop - start)});
  }
  // Within a key head the late rows go first, since they take the longest.
  team.run(tiles.size() * a.kv_heads, [&](int task) {
    Tile tile = tiles[tiles.size() - 1 - task % tiles.size()];
    Flash<T>::attend(a, tile.sequence, tile.start, tile.rows, task / tiles.size());
  });
  if (!singles.empty()) attend_singles(a, singles);
}

#define EXPORT extern "C" __attribute__((visibility("default"))) void

EXPORT use_threads(int own, int borrowed) { team.resize(own, borrowed); }

EXPORT project(const Projection* p, const void* x, int rows, const void* residual, void* out) {
  if (p->numbers_in_word == 4) return project<Quads>(*p, x, rows, residual, out);
#ifdef __AVX512BF16__
  if (p->numbers_in_word == 2) return project<Pairs>(*p, x, rows, residual, out);
#endif
  with_type(p->weight_type, [&](auto t) { project<Singles<decltype(t)>>(*p, x, rows, residual, out); });
}

EXPORT write_pages(const Batch* batch, Type type, const void* kv, int64_t row_step, void* pages,
                   int kv_heads, int layers, int64_t layer_step) {
  with_type(type, [&](auto t) {
    using T = decltype(t);
    write_pages<T>(*batch, {static_cast<const T*>(kv), row_step}, static_cast<T*>(pages), kv_heads, layers, layer_step);
  });
}

EXPORT attend(const Batch* batch, Type type, const void* queries, int64_t row_step, const void* pages,
              int heads, int kv_heads, int window, const bool* kept, const int32_t* stretches,
              int stretch_count, int key_stretches, void* out) {
  with_type(type, [&](auto t) {
    using T = decltype(t);
    attend<T>({*batch, {static_cast<const T*>(queries), row_step}, static_cast<const T*>(pages), heads,
               kv_heads, window, kept, stretches, stretch_count, key_stretches, static_cast<T*>(out)});
  });
}

EXPORT peaks(const Batch* batch, Type type, const void* queries, int64_t row_step, const void* pages,
             int heads, int kv_heads, float* out) {
  with_type(type, [&](auto t) {
    using T = decltype(t);
    Attention<T> a{*batch, {static_cast<const T*>(queries), row_step}, static_cast<const T*>(pages), heads,
                   kv_heads, INT32_MAX, nullptr, nullptr, 0, 0, nullptr};
    ptrdiff_t keys = batch->positions[batch->row_starts[1] - 1] + 1;
    team.run(heads, [&](int head) { Flash<T>::peaks(a, head, out + head * keys); });
  });
}

EXPORT only_arithmetic(int numbers_in_word, int64_t* operations) {
  auto* run = numbers_in_word == 4 ? only_arithmetic<Quads> : only_arithmetic<Singles<float>>;
#ifdef __AVX512BF16__
  if (numbers_in_word == 2) run = only_arithmetic<Pairs>;
#endif
  *operations = run() * 2 * kLanes * numbers_in_word;
}

EXPORT only_reading(const void* bytes, int mebibytes) { only_reading(static_cast<const char*>(bytes), mebibytes); }
