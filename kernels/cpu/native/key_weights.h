// Computes how sharply each row attends to each key: its softmax weights, squared and summed over
// the heads.
#pragma once
#include "decode.h"

// Writes every head's scores for one part's keys. The heads' scores lie `head_stride` apart.
template <class T, int GroupSize = 4>
void score_part(const Attention<T>& a, const Part<T>& part, float* scores, size_t head_stride) {
  int dim = a.batch.head_dim, group = a.heads / a.kv_heads;
  if constexpr (GroupSize > 1)
    if (group % GroupSize) return score_part<T, GroupSize - 1>(a, part, scores, head_stride);
  Pages<const T> pages(a.batch, part.sequence, a.pages, a.kv_heads);
  const T* slots[kPartKeys + kStepKeys];
  pages.slots(part.first, part.count, slots);
  std::fill(slots + part.count, std::end(slots), slots[part.count - 1]);
  Prefetcher<T> prefetcher{slots, std::end(slots) - 1, pages.half, 0};
  for (int key = 0; key < kStepKeys; key++) prefetcher.advance(pages.half);
  HeadGroup<T, GroupSize> heads;
  heads.dim = dim;
  for (int first = 0; first < part.count; first += kStepKeys) {
    heads.slots = slots + first;
    heads.count = std::min(kStepKeys, part.count - first);
    for (int head = 0; head < a.heads; head += GroupSize) {
      heads.score(part.queries + head * dim, head / group * dim, prefetcher);
      for (int m = 0; m < GroupSize; m++)
        std::copy_n(heads.weights[m], ceil_div(heads.count, kLanes) * kLanes,
                    scores + (head + m) * head_stride + part.first + first);
    }
  }
}

// Takes the softmax of one head's scores, in place, and adds its squares to `out`.
inline void add_squared_weights(float* scores, int length, float* out) {
  Floats maxima = broadcast(kMasked), sums{};
  for (int key = 0; key < length; key += kLanes) maxima = maximum(maxima, load(scores + key));
  float row_max = reduce_max(maxima);
  for (int key = 0; key < length; key += kLanes) {
    Floats exps = power_of_two(load(scores + key) - row_max);
    store(scores + key, exps);
    sums += exps;
  }
  float inverse_sum = 1 / reduce_sum(sums);
  for (int key = 0; key < length; key += kLanes) {
    Floats weights = inverse_sum * load(scores + key);
    store(out + key, load(out + key, length - key) + weights * weights, length - key);
  }
}

// Adds to out [rows, keys]. It takes one sequence at a time, which bounds the scratch memory.
template <class T> void add_key_weights(const Attention<T>& a, float* out, size_t keys) {
  size_t dim = a.batch.head_dim, width = a.heads * dim;
  for (int sequence = 0; sequence < a.batch.sequences; sequence++) {
    int start = a.batch.row_starts[sequence], rows = a.batch.row_starts[sequence + 1] - start;
    const int32_t* positions = a.batch.positions + start;
    size_t parts = ceil_div(positions[rows - 1] + 1, kPartKeys), head_stride = parts * kPartKeys;
    auto* queries = scratch<struct RotatedQueries, typename DotFor<T>::Dot::Number>(rows * width);
    float* scores = scratch<struct Scores, float>(rows * a.heads * head_stride);
    for (int row = 0; row < rows; row++)
      for (size_t at = 0; at < width; at += dim)
        rotate(a.batch, start + row, a.queries[start + row] + at, query_scale(a.batch),
               queries + row * width + at);
    team.run(parts, [&](int part) {
      for (int row = 0, first = part * kPartKeys; row < rows; row++)
        if (int count = std::min(kPartKeys, positions[row] + 1 - first); count > 0)
          score_part<T>(a, {sequence, first, count, queries + row * width},
                        scores + row * a.heads * head_stride, head_stride);
    });
    team.run(rows, [&](int row) {
      for (int head = 0; head < a.heads; head++)
        add_squared_weights(scores + (row * a.heads + head) * head_stride, positions[row] + 1,
                            out + (start + row) * keys);
    });
  }
}
