// Attention for one row of each of some sequences.
//
// Its cost is reading the cache, so each task takes a stretch of keys for all the heads, which
// lie together in memory. The stretches' results are then joined, always in the same order.
#pragma once
#include "pages.h"

// What one head found in one stretch, before dividing by the total.
struct Share { float peak, total; };

// The products of a query with Count keys, as partial sums that fill one vector.
template <int Count, int Vectors> Floats products(const Floats* query, const Floats* keys, int vectors) {
  if constexpr (Count == 1) {
    Floats sum = query[0] * keys[0];
    for (int v = 1; v < (Vectors ? Vectors : vectors); v++) sum += query[v] * keys[v];
    return sum;
  } else {
    return pair_sums(products<Count / 2, Vectors>(query, keys, vectors),
                     products<Count / 2, Vectors>(query, keys + Count / 2 * vectors, vectors));
  }
}

// Vectors is a head's, where the compiler may know it, or else 0.
template <class T, int Vectors>
void attend_stretch(const Attention<T>& a, int sequence, int first, int count, int next_count,
                    const Floats* queries, Share* shares, Floats* outs) {
  const int vectors = Vectors ? Vectors : a.batch.head_dim / kLanes, group = a.heads / a.kv_heads;
  Pages<const T> pages(a.batch, sequence, a.pages, a.kv_heads);
  const T* slots[2 * kStretch];
  pages.slots(first, count + next_count, slots);
  auto* widened = reinterpret_cast<Floats*>(scratch<struct Widened, float>(kStretch * vectors * kLanes));
  float* weights = scratch<struct Weights, float>(group * kStretch);
  auto widen = [&](int offset) {
    for (int key = 0; key < count; key++) {
      for (int v = 0; v < vectors; v++) widened[key * vectors + v] = load(slots[key] + offset + v * kLanes);
      if (key < next_count)
        for (int d = 0; d < vectors * kLanes; d += 64 / sizeof(T)) __builtin_prefetch(slots[count + key] + offset + d, 0, 2);
    }
  };

  for (int kv_head = 0; kv_head < a.kv_heads; kv_head++) {
    widen(kv_head * vectors * kLanes);
    for (int member = 0; member < group; member++) {
      int head = kv_head * group + member, used = ceil_div(count, kLanes);
      Floats scores[kStretch / kLanes], peak = all(kUnseen), total{};
      for (int s = 0; s < used; s++) {
        scores[s] = products<kLanes, Vectors>(queries + head * vectors, widened + s * kLanes * vectors, vectors);
        scores[s] = lane_numbers() + s * kLanes < count ? scores[s] : all(kUnseen);
        peak = larger(peak, scores[s]);
      }
      shares[head].peak = largest_of(peak);
      for (int s = 0; s < used; s++) {
        total += scores[s] = power_of_two(scores[s] - shares[head].peak);
        store(weights + member * kStretch + s * kLanes, scores[s]);
      }
      shares[head].total = sum_of(total);
    }
    widen(pages.half + kv_head * vectors * kLanes);
    for (int member = 0; member < group; member++) {
      constexpr int kAtOnce = Vectors ? std::min(Vectors, 8) : 1;
      for (int start = 0; start < vectors; start += kAtOnce) {
        Floats sums[kAtOnce] = {};
        for (int key = 0; key < count; key++)
#pragma GCC unroll 8
          for (int v = 0; v < kAtOnce; v++) sums[v] += weights[member * kStretch + key] * widened[key * vectors + start + v];
        std::copy_n(sums, kAtOnce, outs + (kv_head * group + member) * vectors + start);
      }
    }
  }
}

template <class T> void attend_singles(const Attention<T>& a, const std::vector<int>& sequences) {
  struct Part { int single, first, count, next_count; };
  int dim = a.batch.head_dim, vectors = dim / kLanes, singles = sequences.size();
  auto* queries = reinterpret_cast<Floats*>(scratch<struct Queries, float>(size_t(singles) * a.heads * dim));
  std::vector<Part> parts;
  std::vector<int> part_starts{0};
  for (int single = 0; single < singles; single++) {
    int row = a.batch.row_starts[sequences[single]], length = a.batch.positions[row] + 1;
    for (int head = 0; head < a.heads; head++)
      rotate(a.batch, row, a.queries[row] + head * dim, query_scale(a.batch),
             reinterpret_cast<float*>(queries + (single * a.heads + head) * vectors));
    for (int first = std::max(length - a.window, 0); first < length; first += kStretch)
      parts.push_back({single, first, std::min(length - first, kStretch), std::clamp(length - first - kStretch, 0, kStretch)});
    part_starts.push_back(parts.size());
  }

  auto* shares = scratch<struct Shares, Share>(parts.size() * a.heads);
  auto* outs = reinterpret_cast<Floats*>(scratch<struct Outs, float>(parts.size() * a.heads * dim));
  auto* attend = dim == 64 ? attend_stretch<T, 64 / kLanes> : dim == 128 ? attend_stretch<T, 128 / kLanes> : attend_stretch<T, 0>;
  team.run(parts.size(), [&](size_t index) {
    Part part = parts[index];
    attend(a, sequences[part.single], part.first, part.count, part.next_count,
           queries + part.single * a.heads * vectors, shares + index * a.heads, outs + index * a.heads * vectors);
  });

  team.run(singles * a.heads, [&](int task) {
    int single = task / a.heads, head = task % a.heads;
    size_t start = size_t(part_starts[single]) * a.heads + head, stop = size_t(part_starts[single + 1]) * a.heads;
    float peak = kUnseen;
    for (size_t i = start; i < stop; i += a.heads) peak = std::max(peak, shares[i].peak);
    Floats sums[kMostHeadDim / kLanes], total{};
    std::fill_n(sums, vectors, Floats{});
    for (size_t i = start; i < stop; i += a.heads) {
      Floats fade = power_of_two(all(shares[i].peak - peak));
      total += fade * shares[i].total;
      for (int v = 0; v < vectors; v++) sums[v] += fade * outs[i * vectors + v];
    }
    T* out = a.out + (ptrdiff_t(a.batch.row_starts[sequences[single]]) * a.heads + head) * dim;
    for (int v = 0; v < vectors; v++) store(out + v * kLanes, sums[v] / total);
  });
}
