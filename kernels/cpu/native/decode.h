// Attention for one row of each of some sequences.
//
// Its cost is reading the cache, so each task takes a run of keys for all the heads, which lie
// together in memory. The runs' results are then joined, always in the same order.
#pragma once
#include "multiply.h"
#include "pages.h"

constexpr int kPartKeys = 256, kStepKeys = 32;

// Some of one sequence's keys.
template <class T> struct Part {
  int sequence, first, count;
  const typename DotFor<T>::Dot::Number* queries;  // [heads, head_dim], turned and scaled
};

// What one head found in one part, before dividing by the total.
struct Share {
  float peak, total;
};

// Fetches the next step's keys in order, at the pace at which these are read, so that memory is
// never idle. Past its last slot it goes round that one again.
template <class T> struct Fetcher {
  const T *const *slot, *const *last;
  int slot_numbers, at;

  void advance(int numbers) {
    for (int d = 0; d < numbers; d += 64 / sizeof(T)) fetch(*slot + at + d);
    if ((at += numbers) >= slot_numbers) at = 0, slot += slot != last;
  }
};

// `Members` query heads of one key head take a step together, so that each key and value
// is widened once for them all.
template <class T, int Members> struct Heads {
  using Dot = typename DotFor<T>::Dot;
  using Number = typename Dot::Number;
  static constexpr int kAtOnce = kLanes / 4;  // sums for each head, as the registers allow

  const T* const* slots;  // kStepKeys of them, any past the end repeated
  int count, dim;
  alignas(64) float weights[Members][kStepKeys];
  float fades[Members];  // of what earlier steps have gathered

  void score(const Number* queries, int offset, Fetcher<T>& shared) {
    Fetcher<T> fetcher = shared;
    for (int first = 0; first < count; first += kLanes) {
      Floats quarters[Members][4];
      for (int quarter = 0; quarter < 4; quarter++) {
        const T* const* keys = slots + first + quarter * kAtOnce;
        Floats sums[Members][kAtOnce];
        UNROLLED (i, Members * kAtOnce) sums[i / kAtOnce][i % kAtOnce] = Floats{};
        UNROLLED (k, kAtOnce) fetcher.advance(dim);
        for (ptrdiff_t d = 0; d < dim; d += sizeof(Raw) / sizeof(Number))
          UNROLLED (k, kAtOnce) {
            auto key = Dot::words(keys[k] + offset + d, dim - d);
            UNROLLED (m, Members)
              sums[m][k] =
                  Dot::add(sums[m][k], Raw(Dot::words(queries + m * dim + d, dim - d)), key);
          }
        UNROLLED (m, Members) quarters[m][quarter] = folded<kAtOnce>(sums[m]);
      }
      for (int m = 0; m < Members; m++)
        store(weights[m] + first,
              lane_numbers() + first < count ? folded<4>(quarters[m]) : all(kUnseen));
    }
    shared = fetcher;
  }

  void soften(Share* shares) {
    for (int m = 0; m < Members; m++) {
      Floats peaks = all(shares[m].peak), total{};
      for (int key = 0; key < count; key += kLanes) peaks = larger(peaks, load(weights[m] + key));
      float peak = largest_of(peaks);
      for (int key = 0; key < count; key += kLanes) {
        Floats own = power_of_two(load(weights[m] + key) - peak);
        store(weights[m] + key, own);
        total += own;
      }
      fades[m] = power_of_two(all(shares[m].peak - peak))[0];
      shares[m] = {peak, shares[m].total * fades[m] + sum_of(total)};
    }
  }

  template <int Vectors = kAtOnce>
  void weigh(int offset, float* outs, Fetcher<T>& shared, int d = 0) {
    Fetcher<T> fetcher = shared;
    for (; d + Vectors * kLanes <= dim; d += Vectors * kLanes) {
      Floats sums[Members * Vectors];
      UNROLLED (i, Members * Vectors)
        sums[i] = fades[i / Vectors] * load(outs + i / Vectors * dim + d + i % Vectors * kLanes);
      for (int key = 0; key < count; key++) {
        fetcher.advance(Vectors * kLanes);
        UNROLLED (v, Vectors) {
          Floats value = load(slots[key] + offset + d + v * kLanes);
          UNROLLED (m, Members) sums[m * Vectors + v] += weights[m][key] * value;
        }
      }
      UNROLLED (i, Members * Vectors)
        store(outs + i / Vectors * dim + d + i % Vectors * kLanes, sums[i]);
    }
    shared = fetcher;
    if constexpr (Vectors > 1)
      if (d < dim) weigh<1>(offset, outs, shared, d);
  }
};

template <class T, int Members = 4>
void attend_part(const Attention<T>& a, const Part<T>& part, Share* shares, float* outs) {
  int dim = a.batch.head_dim, group = a.heads / a.kv_heads;
  if constexpr (Members > 1)
    if (group % Members) return attend_part<T, Members - 1>(a, part, shares, outs);
  Pages<const T> pages(a.batch, part.sequence, a.pages, a.kv_heads);
  const T* slots[kPartKeys + kStepKeys];
  pages.slots(part.first, part.count, slots);
  std::fill(slots + part.count, std::end(slots), slots[part.count - 1]);
  Fetcher<T> fetcher{slots, std::end(slots) - 1, 2 * pages.half, 0};
  for (int key = 0; key < kStepKeys; key++) fetcher.advance(2 * pages.half);
  std::fill_n(shares, a.heads, Share{kUnseen, 0});
  std::fill_n(outs, a.heads * dim, 0);
  Heads<T, Members> heads;
  heads.dim = dim;
  for (int first = 0; first < part.count; first += kStepKeys) {
    heads.slots = slots + first;
    heads.count = std::min(kStepKeys, part.count - first);
    for (int head = 0; head < a.heads; head += Members) {
      heads.score(part.queries + head * dim, head / group * dim, fetcher);
      heads.soften(shares + head);
      heads.weigh(pages.half + head / group * dim, outs + head * dim, fetcher);
    }
  }
}

template <class T> void attend_singles(const Attention<T>& a, const std::vector<int>& sequences) {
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

  Share* shares = scratch<struct Shares, Share>(parts.size() * a.heads);
  float* outs = scratch<struct Outs, float>(parts.size() * width);
  team.run(parts.size(),
           [&](size_t i) { attend_part(a, parts[i], shares + i * a.heads, outs + i * width); });

  team.run(sequences.size(), [&](int single) {
    T* out = a.out + a.batch.row_starts[sequences[single]] * width;
    for (int head = 0; head < a.heads; head++, out += dim) {
      size_t start = part_starts[single] * a.heads + head, stop = part_starts[single + 1] * a.heads;
      float peak = kUnseen;
      for (size_t i = start; i < stop; i += a.heads) peak = std::max(peak, shares[i].peak);
      Floats sums[kMostHeadDim / kLanes], total{};
      std::fill_n(sums, dim / kLanes, Floats{});
      for (size_t i = start; i < stop; i += a.heads) {
        Floats fade = power_of_two(all(shares[i].peak - peak));
        total += fade * shares[i].total;
        for (size_t d = 0; d < dim; d += kLanes)
          sums[d / kLanes] += fade * load(outs + i * dim + d);
      }
      for (size_t d = 0; d < dim; d += kLanes) store(out + d, sums[d / kLanes] / total);
    }
  });
}
