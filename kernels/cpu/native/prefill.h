// Flash attention for many rows of a sequence, at any ascending positions.
//
// Each lane of a vector is one head of one row. The softmax then needs nothing across lanes, and
// the keys and values take the part of `multiply`'s rows, which need no transposing.
#pragma once
#include <utility>

#include "pages.h"
#include "tiles.h"

template <class T> struct Flash {
  using Dot = typename DotFor<T>::Dot;
  using Number = typename Dot::Number;
  using Column = typename Dot::Column;
  static constexpr int kInWord = 4 / sizeof(Number);
  static constexpr int kKeyWords = kSparseBlock / kInWord;
  static constexpr int kKeysAtOnce = kTiled<Dot> ? kTile * kInWord : 2;

  // The queries of kPanel lanes, and their online softmax.
  struct Panel {
    Column queries[kMaxHeadDim / kInWord * kPanel];
    Floats out[2 * kMaxHeadDim], row_max[2], row_sum[2];
    int32_t row[kPanel], head[kPanel], position[kPanel];
    int earliest, latest;  // of the positions

    void set_lane(const Attention<T>& a, int lane, int query_row, int query_head) {
      int dim = a.batch.head_dim;
      row[lane] = query_row, head[lane] = query_head, position[lane] = a.batch.positions[query_row];
      Number rotated[kMaxHeadDim];
      rotate(a.batch, query_row, a.queries[query_row] + query_head * dim, query_scale(a.batch),
             rotated);
      for (int word = 0; word < dim / kInWord; word++)
        queries[word * kPanel + lane] = read<Column>(rotated + word * kInWord);
    }

    void begin(int dim) {
      std::fill_n(out, 2 * dim, Floats{});
      for (int v = 0; v < 2; v++) row_max[v] = broadcast(kMasked), row_sum[v] = Floats{};
      earliest = *std::min_element(position, position + kPanel);
      latest = *std::max_element(position, position + kPanel);
    }
  };

  // One KV head's keys and values in a sparse block, copied out of the pages.
  struct KvBlock {
    alignas(64) Number keys[kSparseBlock * kMaxHeadDim];
    // A word has neighbouring keys' numbers. Tiles want [dim, words], and vectors [words, dim].
    alignas(64) Column values[kKeyWords * kMaxHeadDim];

    void read_keys(const T* const* slots, int count, int offset, int dim) {
      for (int key = 0; key < count; key++)
        for (int d = 0; d < dim; d += kLanes)
          store(keys + key * dim + d, load(slots[key] + offset + d));
    }

    // Packs the values, padded with zeros to a multiple of kKeysAtOnce keys.
    void read_values(const T* const* slots, int count, int offset, int dim) {
      auto words = [&](int key, int d) {
        auto value = [&](int at) { return at < count ? load(slots[at] + offset + d) : Floats{}; };
        return words_of<kInWord>(value(key), kInWord == 2 ? value(key + 1) : Floats{});
      };
      for (int key = 0; key < count; key += kKeysAtOnce)
        for (int d = 0; d < dim; d += kLanes) {
          Floats packed[kKeysAtOnce / kInWord];
          UNROLLED (i, kKeysAtOnce / kInWord) packed[i] = words(key + i * kInWord, d);
          if constexpr (kTiled<Dot>) transpose(packed);
          UNROLLED (i, kKeysAtOnce / kInWord) {
            int word = key / kInWord;
            int at = kTiled<Dot> ? (d + i) * kKeyWords + word : (word + i) * dim + d;
            write(values + at, packed[i]);
          }
        }
    }

    Words value_rows(int count, int dim) const {
      if constexpr (kTiled<Dot>) return {values, kKeyWords, 1, dim, count / kInWord};
      else return {values, 1, dim, dim, count / kInWord};
    }
  };

  static void score(const KvBlock& block, int count, const Panel& panel, int dim, Floats* scores) {
    matmul<Dot>({block.keys, dim / kInWord, 1, count, dim / kInWord}, panel.queries, scores);
  }

  // Masks, in each lane, the keys after `last` and those that the sliding window has passed.
  static void mask(Floats* scores, int first, int count, const int32_t* last, int window) {
    for (int v = 0; v < 2; v++) {
      Ints visible = read<Ints>(last + v * kLanes) - first;
      for (int key = 0; key < count; key++)
        scores[2 * key + v] =
            Bits(visible - key) < uint32_t(window) ? scores[2 * key + v] : broadcast(kMasked);
    }
  }

  // Takes one step of the online softmax. A lane that has seen no key yet accumulates garbage,
  // which its first real key rescales to zero.
  static void accumulate(Panel& panel, Floats* scores, const KvBlock& block, int count, int dim) {
    constexpr int degree = kInWord == 2 ? 3 : 6;
    for (; count % kKeysAtOnce; count++)
      scores[2 * count] = scores[2 * count + 1] = broadcast(kMasked);
    Floats row_max[2] = {panel.row_max[0], panel.row_max[1]}, row_sum[2] = {}, rescale[2];
    for (int key = 0; key < count; key += 2)
      for (int v = 0; v < 2; v++)
        row_max[v] = maximum(row_max[v], maximum(scores[2 * key + v], scores[2 * key + 2 + v]));
    for (int key = 0; key < count; key += kInWord)
      for (int v = 0; v < 2; v++) {
        Floats first = power_of_two<degree>(scores[2 * key + v] - row_max[v]), second{};
        if constexpr (kInWord == 2)
          second = power_of_two<degree>(scores[2 * key + 2 + v] - row_max[v]);
        row_sum[v] += kInWord == 2 ? first + second : first;
        scores[2 * key / kInWord + v] = words_of<kInWord>(first, second);
      }
    for (int v = 0; v < 2; v++) {
      rescale[v] = power_of_two(panel.row_max[v] - row_max[v]);
      panel.row_sum[v] = panel.row_sum[v] * rescale[v] + row_sum[v];
      panel.row_max[v] = row_max[v];
    }
    matmul<Dot>(block.value_rows(count, dim), reinterpret_cast<const Column*>(scores), panel.out,
                rescale);
  }

  // Sets each lane's last visible key in the block at `first`, or -1. Returns whether any lane sees
  // a key.
  static bool last_keys(const Attention<T>& a, const Panel& panel, int first, int32_t* last) {
    bool any = false;
    for (int lane = 0; lane < kPanel; lane++) {
      ptrdiff_t mask_row =
          ptrdiff_t(panel.head[lane]) * a.query_block_count + a.query_blocks[panel.row[lane]];
      bool kept = panel.position[lane] < first + kSparseBlock ||
                  a.kept[mask_row * a.key_block_count + first / kSparseBlock];
      last[lane] = kept ? panel.position[lane] : -1;
      any |= last[lane] >= first;
    }
    return any;
  }

  // Attends for some rows of one sequence, in the heads that share one KV head.
  static void attend(const Attention<T>& a, int sequence, int start, int rows, int kv_head) {
    int dim = a.batch.head_dim, group = a.heads / a.kv_heads, lanes = rows * group;
    int panel_count = ceil_div(lanes, kPanel);
    Panel* panels = scratch<Flash, Panel>(panel_count);
    for (int i = 0; i < panel_count * kPanel; i++) {
      // A panel pays for every key that any of its lanes sees. So it takes few rows, or with
      // a mask few heads. Spare lanes repeat the last.
      int lane = std::min(i, lanes - 1);
      int row = a.kept ? lane % rows : lane / group, head = a.kept ? lane / rows : lane % group;
      panels[i / kPanel].set_lane(a, i % kPanel, start + row, kv_head * group + head);
    }
    for (int i = 0; i < panel_count; i++) panels[i].begin(dim);

    Pages<const T> pages(a.batch, sequence, a.pages, a.kv_heads);
    KvBlock& block = *scratch<Flash, KvBlock>(1);
    [[maybe_unused]] Tiles<Dot> tiles;
    int length = a.batch.positions[start + rows - 1] + 1;
    int from = std::max(a.batch.positions[start] - a.window + 1, 0) / kSparseBlock * kSparseBlock;
    for (int first = from; first < length; first += kSparseBlock) {
      const T* slots[2 * kSparseBlock];
      int block_keys = std::min(kSparseBlock, length - first),
          lookahead_keys = std::min(2 * kSparseBlock, length - first);
      int prefetched = block_keys;
      bool is_read = false;
      for (Panel* panel = panels; panel != panels + panel_count; panel++) {
        int32_t last[kPanel];
        int count = std::min(kSparseBlock, panel->latest + 1 - first);
        if (count <= 0 || first + kSparseBlock <= panel->earliest - a.window + 1) continue;
        if (a.kept && !last_keys(a, *panel, first, last)) continue;
        if (!std::exchange(is_read, true)) {
          pages.slots(first, lookahead_keys, slots);
          block.read_keys(slots, block_keys, kv_head * dim, dim);
          block.read_values(slots, block_keys, pages.half + kv_head * dim, dim);
        }
        // Each panel prefetches its share of the next block.
        for (int stop = std::min(lookahead_keys, prefetched + ceil_div(kSparseBlock, panel_count));
             prefetched < stop; prefetched++)
          for (int d = kv_head * dim; d < (kv_head + 1) * dim; d += 64 / sizeof(T))
            prefetch(slots[prefetched] + d), prefetch(slots[prefetched] + pages.half + d);
        Floats scores[2 * kSparseBlock];
        score(block, count, *panel, dim, scores);
        if (a.kept || first + count > panel->earliest + 1 || first <= panel->latest - a.window)
          mask(scores, first, count, a.kept ? last : panel->position, a.window);
        accumulate(*panel, scores, block, count, dim);
      }
    }

    for (int i = 0; i < lanes; i++) {
      const Panel& panel = panels[i / kPanel];
      int lane = i % kPanel;
      float sink = a.sink_weight(panel.head[lane], panel.row_max[lane / kLanes][lane % kLanes]);
      float result[kMaxHeadDim],
          inverse_sum = 1 / (panel.row_sum[lane / kLanes][lane % kLanes] + sink);
      for (int d = 0; d < dim; d++)
        result[d] = reinterpret_cast<const float*>(panel.out)[d * kPanel + lane];
      T* out = a.out + (ptrdiff_t(panel.row[lane]) * a.heads + panel.head[lane]) * dim;
      for (int d = 0; d < dim; d += kLanes) store(out + d, load(result + d) * inverse_sum);
    }
  }

  // Sets out[key] to the largest weight that any row gives it in this head. The batch must hold one
  // sequence.
  static void peaks(const Attention<T>& a, int head, float* out) {
    int dim = a.batch.head_dim, rows = a.batch.row_starts[1];
    Pages<const T> pages(a.batch, 0, a.pages, a.kv_heads);
    Panel& panel = *scratch<Flash, Panel>(1);
    KvBlock& block = *scratch<Flash, KvBlock>(1);
    [[maybe_unused]] Tiles<Dot> tiles;
    std::fill_n(out, a.batch.positions[rows - 1] + 1, kMasked);
    int length = 0;
    for (int start = 0; start < rows; start += kPanel) {
      for (int lane = 0; lane < kPanel; lane++)
        panel.set_lane(a, lane, std::min(start + lane, rows - 1), head);
      panel.begin(dim);
      length = panel.latest + 1;
      size_t room = size_t(length + kTile) * kPanel;
      auto* scores = reinterpret_cast<Floats*>(scratch<Flash, float>(room));
      for (int first = 0; first < length; first += kSparseBlock) {
        const T* slots[kSparseBlock];
        int count = std::min(kSparseBlock, length - first);
        pages.slots(first, count, slots);
        block.read_keys(slots, count, head / (a.heads / a.kv_heads) * dim, dim);
        score(block, count, panel, dim, scores + 2 * first);
        if (first + count > panel.earliest + 1 || first <= panel.latest - a.window)
          mask(scores + 2 * first, first, count, panel.position, a.window);
      }
      Floats* shift = panel.row_max;  // in the end, the logarithm of each lane's total
      for (int i = 0; i < 2 * length; i++) shift[i % 2] = maximum(shift[i % 2], scores[i]);
      for (int i = 0; i < 2 * length; i++)
        panel.row_sum[i % 2] += power_of_two(scores[i] - shift[i % 2]);
      for (int i = 0; i < kPanel; i++)
        shift[i / kLanes][i % kLanes] += std::log2(panel.row_sum[i / kLanes][i % kLanes]);
      for (int key = 0; key < length; key++)
        out[key] = std::max(out[key], reduce_max(maximum(scores[2 * key] - shift[0],
                                                         scores[2 * key + 1] - shift[1])));
    }
    for (int key = 0; key < length; key += kLanes)
      store(out + key, power_of_two(load(out + key, length - key)), length - key);
  }
};
