// Decode attention: one query row for each of several sequences.
//
// Its cost is reading the cache, so each task takes a run of keys (a part, as in flash-decoding)
// for all the heads, which lie together in memory. The parts' results are then merged, always in
// the same order.
#pragma once
#include "multiply.h"
#include "pages.h"

constexpr int kPartKeys = 256, kStepKeys = 32;

// A run of one sequence's keys, with that sequence's queries.
template <class T> struct Part {
  int sequence, first, count;
  const typename DotFor<T>::Dot::Number* queries;  // [heads, head_dim], rotated and scaled
};

// The online softmax of one head over one part: the largest score and the sum of the weights.
struct SoftmaxState {
  float row_max, row_sum;
};

// Prefetches the next step's keys in order, at the pace at which the current ones are read, so that
// memory is never idle. At the end it keeps prefetching the last slot.
template <class T> struct Prefetcher {
  const T *const *slot, *const *last;
  int slot_width, at;

  void advance(int count) {
    for (int d = 0; d < count; d += 64 / sizeof(T)) prefetch(*slot + at + d);
    if ((at += count) >= slot_width) at = 0, slot += slot != last;
  }
};

// Takes `GroupSize` query heads of one KV head through a step of keys together, so that each key
// and value is converted to float once for them all.
template <class T, int GroupSize> struct HeadGroup {
  using Dot = typename DotFor<T>::Dot;
  using Number = typename Dot::Number;
  static constexpr int kSumsPerHead = kLanes / 4;  // as many as the registers allow

  const T* const* slots;  // kStepKeys of them, any past the end repeated
  int count, dim;
  alignas(64) float weights[GroupSize][kStepKeys];
  float rescales[GroupSize];  // for what earlier steps have accumulated

  void score(const Number* queries, int offset, Prefetcher<T>& caller_prefetcher) {
    Prefetcher<T> prefetcher = caller_prefetcher;
    for (int first = 0; first < count; first += kLanes) {
      Floats quarters[GroupSize][4];
      for (int quarter = 0; quarter < 4; quarter++) {
        const T* const* keys = slots + first + quarter * kSumsPerHead;
        Floats sums[GroupSize][kSumsPerHead];
        UNROLLED (i, GroupSize * kSumsPerHead) sums[i / kSumsPerHead][i % kSumsPerHead] = Floats{};
        UNROLLED (k, kSumsPerHead) prefetcher.advance(dim);
        for (ptrdiff_t d = 0; d < dim; d += sizeof(Raw) / sizeof(Number))
          UNROLLED (k, kSumsPerHead) {
            auto key = Dot::words(keys[k] + offset + d, dim - d);
            UNROLLED (m, GroupSize)
              sums[m][k] =
                  Dot::add(sums[m][k], Raw(Dot::words(queries + m * dim + d, dim - d)), key);
          }
        UNROLLED (m, GroupSize) quarters[m][quarter] = folded<kSumsPerHead>(sums[m]);
      }
      for (int m = 0; m < GroupSize; m++)
        store(weights[m] + first,
              lane_numbers() + first < count ? folded<4>(quarters[m]) : broadcast(kMasked));
    }
    caller_prefetcher = prefetcher;
  }

  void softmax(SoftmaxState* states) {
    for (int m = 0; m < GroupSize; m++) {
      Floats maxima = broadcast(states[m].row_max), row_sum{};
      for (int key = 0; key < count; key += kLanes)
        maxima = maximum(maxima, load(weights[m] + key));
      float row_max = reduce_max(maxima);
      for (int key = 0; key < count; key += kLanes) {
        Floats exps = power_of_two(load(weights[m] + key) - row_max);
        store(weights[m] + key, exps);
        row_sum += exps;
      }
      rescales[m] = power_of_two(broadcast(states[m].row_max - row_max))[0];
      states[m] = {row_max, states[m].row_sum * rescales[m] + reduce_sum(row_sum)};
    }
  }

  template <int Vectors = kSumsPerHead>
  void add_values(int offset, float* outs, Prefetcher<T>& caller_prefetcher, int d = 0) {
    Prefetcher<T> prefetcher = caller_prefetcher;
    for (; d + Vectors * kLanes <= dim; d += Vectors * kLanes) {
      Floats sums[GroupSize * Vectors];
      UNROLLED (i, GroupSize * Vectors)
        sums[i] = rescales[i / Vectors] * load(outs + i / Vectors * dim + d + i % Vectors * kLanes);
      for (int key = 0; key < count; key++) {
        prefetcher.advance(Vectors * kLanes);
        UNROLLED (v, Vectors) {
          Floats value = load(slots[key] + offset + d + v * kLanes);
          UNROLLED (m, GroupSize) sums[m * Vectors + v] += weights[m][key] * value;
        }
      }
      UNROLLED (i, GroupSize * Vectors)
        store(outs + i / Vectors * dim + d + i % Vectors * kLanes, sums[i]);
    }
    caller_prefetcher = prefetcher;
    if constexpr (Vectors > 1)
      if (d < dim) add_values<1>(offset, outs, caller_prefetcher, d);
  }
};

// Writes each head's softmax state and unnormalised output for one part.
template <class T, int GroupSize = 4>
void attend_part(const Attention<T>& a, const Part<T>& part, SoftmaxState* states, float* outs) {
  int dim = a.batch.head_dim, group = a.heads / a.kv_heads;
  if constexpr (GroupSize > 1)
    if (group % GroupSize) return attend_part<T, GroupSize - 1>(a, part, states, outs);
  Pages<const T> pages(a.batch, part.sequence, a.pages, a.kv_heads);
  const T* slots[kPartKeys + kStepKeys];
  pages.slots(part.first, part.count, slots);
  std::fill(slots + part.count, std::end(slots), slots[part.count - 1]);
  Prefetcher<T> prefetcher{slots, std::end(slots) - 1, 2 * pages.half, 0};
  for (int key = 0; key < kStepKeys; key++) prefetcher.advance(2 * pages.half);
  std::fill_n(states, a.heads, SoftmaxState{kMasked, 0});
  std::fill_n(outs, a.heads * dim, 0);
  HeadGroup<T, GroupSize> heads;
  heads.dim = dim;
  for (int first = 0; first < part.count; first += kStepKeys) {
    heads.slots = slots + first;
    heads.count = std::min(kStepKeys, part.count - first);
    for (int head = 0; head < a.heads; head += GroupSize) {
      heads.score(part.queries + head * dim, head / group * dim, prefetcher);
      heads.softmax(states + head);
      heads.add_values(pages.half + head / group * dim, outs + head * dim, prefetcher);
    }
  }
}

template <class T> void attend_decode(const Attention<T>& a, const std::vector<int>& sequences) {
  size_t dim = a.batch.head_dim, width = a.heads * dim;
  auto* queries =
      scratch<struct Queries, typename DotFor<T>::Dot::Number>(sequences.size() * width);
  std::vector<Part<T>> parts;
  std::vector<size_t> part_starts{0};
  for (int sequence : sequences) {
    int row = a.batch.row_starts[sequence], length = a.batch.positions[row] + 1;
    for (size_t at = 0; at < width; at += dim)
      rotate(a.batch, row, a.queries[row] + at, query_scale(a.batch), queries + at);
    // Parts are even in length and in number, which suits the usual counts of threads.
    int first = std::max(length - a.window, 0), count = 2 * ceil_div(length - first, 2 * kPartKeys);
    for (int keys = ceil_div(length - first, count * kStepKeys) * kStepKeys; first < length;
         first += keys)
      parts.push_back({sequence, first, std::min(keys, length - first), queries});
    part_starts.push_back(parts.size());
    queries += width;
  }

  SoftmaxState* states = scratch<struct States, SoftmaxState>(parts.size() * a.heads);
  float* outs = scratch<struct Outs, float>(parts.size() * width);
  team.run(parts.size(),
           [&](size_t i) { attend_part(a, parts[i], states + i * a.heads, outs + i * width); });

  team.run(sequences.size(), [&](int index) {
    T* out = a.out + a.batch.row_starts[sequences[index]] * width;
    for (int head = 0; head < a.heads; head++, out += dim) {
      size_t start = part_starts[index] * a.heads + head, stop = part_starts[index + 1] * a.heads;
      float row_max = kMasked;
      for (size_t i = start; i < stop; i += a.heads) row_max = std::max(row_max, states[i].row_max);
      Floats sums[kMaxHeadDim / kLanes], row_sum = broadcast(a.sink_weight(head, row_max));
      std::fill_n(sums, dim / kLanes, Floats{});
      for (size_t i = start; i < stop; i += a.heads) {
        Floats rescale = power_of_two(broadcast(states[i].row_max - row_max));
        row_sum += rescale * states[i].row_sum;
        for (size_t d = 0; d < dim; d += kLanes)
          sums[d / kLanes] += rescale * load(outs + i * dim + d);
      }
      for (size_t d = 0; d < dim; d += kLanes) store(out + d, sums[d / kLanes] / row_sum);
    }
  });
}
