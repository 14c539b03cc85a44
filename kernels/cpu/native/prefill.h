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
  static constexpr int kKeyWords = kStretch / kInWord;
  static constexpr int kKeysAtOnce = kTiled<Dot> ? kTile * kInWord : 2;

  // kPanel lanes, and their running softmax.
  struct Panel {
    Column queries[kMostHeadDim / kInWord * kPanel];
    Floats out[2 * kMostHeadDim], peak[2], total[2];
    int32_t row[kPanel], head[kPanel], position[kPanel];
    int earliest, latest;  // of the positions

    void set_lane(const Attention<T>& a, int lane, int own_row, int own_head) {
      int dim = a.batch.head_dim;
      row[lane] = own_row, head[lane] = own_head, position[lane] = a.batch.positions[own_row];
      Number turned[kMostHeadDim];
      rotate(a.batch, own_row, a.queries[own_row] + own_head * dim, query_scale(a.batch), turned);
      for (int word = 0; word < dim / kInWord; word++)
        queries[word * kPanel + lane] = read<Column>(turned + word * kInWord);
    }

    void begin(int dim) {
      std::fill_n(out, 2 * dim, Floats{});
      for (int v = 0; v < 2; v++) peak[v] = all(kUnseen), total[v] = Floats{};
      earliest = *std::min_element(position, position + kPanel);
      latest = *std::max_element(position, position + kPanel);
    }
  };

  // One key head's part of a stretch, copied out of the pages.
  struct Stretch {
    alignas(64) Number keys[kStretch * kMostHeadDim];
    // A word has neighbouring keys' numbers. Tiles want [dim, words], and vectors [words, dim].
    alignas(64) Column values[kKeyWords * kMostHeadDim];

    void read_keys(const T* const* slots, int count, int offset, int dim) {
      for (int key = 0; key < count; key++)
        for (int d = 0; d < dim; d += kLanes)
          store(keys + key * dim + d, load(slots[key] + offset + d));
    }

    // Up to a multiple of kKeysAtOnce, the missing keys have zeros.
    void read_values(const T* const* slots, int count, int offset, int dim) {
      auto words = [&](int key, int d) {
        auto value = [&](int at) { return at < count ? load(slots[at] + offset + d) : Floats{}; };
        return words_of(value(key), kInWord == 2 ? value(key + 1) : Floats{});
      };
      for (int key = 0; key < count; key += kKeysAtOnce)
        for (int d = 0; d < dim; d += kLanes) {
          Floats own[kKeysAtOnce / kInWord];
          UNROLLED (i, kKeysAtOnce / kInWord) own[i] = words(key + i * kInWord, d);
          if constexpr (kTiled<Dot>) transpose(own);
          UNROLLED (i, kKeysAtOnce / kInWord) {
            int word = key / kInWord;
            int at = kTiled<Dot> ? (d + i) * kKeyWords + word : (word + i) * dim + d;
            write(values + at, own[i]);
          }
        }
    }

    Words value_rows(int count, int dim) const {
      if constexpr (kTiled<Dot>) return {values, kKeyWords, 1, dim, count / kInWord};
      else return {values, 1, dim, dim, count / kInWord};
    }
  };

  // The words that hold these numbers. With one number in a word, `second` is left out.
  static Floats words_of(Floats first, [[maybe_unused]] Floats second) {
#ifdef __AVX512BF16__
    if constexpr (kInWord == 2) {
      Raw order = Raw(lane_numbers() | (lane_numbers() + kLanes) << 16);
      return Floats(_mm512_permutexvar_epi16(order, Raw(_mm512_cvtne2ps_pbh(second, first))));
    }
#endif
    return first;
  }

  static void score(const Stretch& stretch, int count, const Panel& panel, int dim,
                    Floats* scores) {
    product<Dot>({stretch.keys, dim / kInWord, 1, count, dim / kInWord}, panel.queries, scores);
  }

  // Hides from each lane the keys after `last`, and those that the window has passed.
  static void hide(Floats* scores, int first, int count, const int32_t* last, int window) {
    for (int v = 0; v < 2; v++) {
      Ints own = read<Ints>(last + v * kLanes) - first;
      for (int key = 0; key < count; key++)
        scores[2 * key + v] =
            Bits(own - key) < uint32_t(window) ? scores[2 * key + v] : all(kUnseen);
    }
  }

  // A lane that has seen nothing yet gathers nonsense, which its first real key fades to zero.
  static void absorb(Panel& panel, Floats* scores, const Stretch& stretch, int count, int dim) {
    constexpr int degree = kInWord == 2 ? 3 : 6;
    for (; count % kKeysAtOnce; count++) scores[2 * count] = scores[2 * count + 1] = all(kUnseen);
    Floats peak[2] = {panel.peak[0], panel.peak[1]}, total[2] = {}, fade[2];
    for (int key = 0; key < count; key += 2)
      for (int v = 0; v < 2; v++)
        peak[v] = larger(peak[v], larger(scores[2 * key + v], scores[2 * key + 2 + v]));
    for (int key = 0; key < count; key += kInWord)
      for (int v = 0; v < 2; v++) {
        Floats first = power_of_two<degree>(scores[2 * key + v] - peak[v]), second{};
        if constexpr (kInWord == 2)
          second = power_of_two<degree>(scores[2 * key + 2 + v] - peak[v]);
        total[v] += kInWord == 2 ? first + second : first;
        scores[2 * key / kInWord + v] = words_of(first, second);
      }
    for (int v = 0; v < 2; v++) {
      fade[v] = power_of_two(panel.peak[v] - peak[v]);
      panel.total[v] = panel.total[v] * fade[v] + total[v];
      panel.peak[v] = peak[v];
    }
    product<Dot>(stretch.value_rows(count, dim), reinterpret_cast<const Column*>(scores), panel.out,
                 fade);
  }

  // Each lane's last visible key in the stretch at `first`, or -1. False if no lane sees any.
  static bool last_keys(const Attention<T>& a, const Panel& panel, int first, int32_t* last) {
    bool any = false;
    for (int lane = 0; lane < kPanel; lane++) {
      ptrdiff_t own = ptrdiff_t(panel.head[lane]) * a.stretch_count + a.stretches[panel.row[lane]];
      bool kept = panel.position[lane] < first + kStretch ||
                  a.kept[own * a.key_stretches + first / kStretch];
      last[lane] = kept ? panel.position[lane] : -1;
      any |= last[lane] >= first;
    }
    return any;
  }

  // Some rows of one sequence, and the heads that share a key head.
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
    Stretch& stretch = *scratch<Flash, Stretch>(1);
    [[maybe_unused]] Tiles<Dot> tiles;
    int length = a.batch.positions[start + rows - 1] + 1;
    int from = std::max(a.batch.positions[start] - a.window + 1, 0) / kStretch * kStretch;
    for (int first = from; first < length; first += kStretch) {
      const T* slots[2 * kStretch];
      int written = std::min(kStretch, length - first),
          known = std::min(2 * kStretch, length - first);
      int fetched = written;
      bool is_read = false;
      for (Panel* panel = panels; panel != panels + panel_count; panel++) {
        int32_t last[kPanel];
        int count = std::min(kStretch, panel->latest + 1 - first);
        if (count <= 0 || first + kStretch <= panel->earliest - a.window + 1) continue;
        if (a.kept && !last_keys(a, *panel, first, last)) continue;
        if (!std::exchange(is_read, true)) {
          pages.slots(first, known, slots);
          stretch.read_keys(slots, written, kv_head * dim, dim);
          stretch.read_values(slots, written, pages.half + kv_head * dim, dim);
        }
        // Each panel fetches its share of the next stretch.
        for (int stop = std::min(known, fetched + ceil_div(kStretch, panel_count)); fetched < stop;
             fetched++)
          for (int d = kv_head * dim; d < (kv_head + 1) * dim; d += 64 / sizeof(T))
            fetch(slots[fetched] + d), fetch(slots[fetched] + pages.half + d);
        Floats scores[2 * kStretch];
        score(stretch, count, *panel, dim, scores);
        if (a.kept || first + count > panel->earliest + 1 || first <= panel->latest - a.window)
          hide(scores, first, count, a.kept ? last : panel->position, a.window);
        absorb(*panel, scores, stretch, count, dim);
      }
    }

    for (int i = 0; i < lanes; i++) {
      const Panel& panel = panels[i / kPanel];
      int lane = i % kPanel;
      float own[kMostHeadDim], share = 1 / panel.total[lane / kLanes][lane % kLanes];
      for (int d = 0; d < dim; d++)
        own[d] = reinterpret_cast<const float*>(panel.out)[d * kPanel + lane];
      T* out = a.out + (ptrdiff_t(panel.row[lane]) * a.heads + panel.head[lane]) * dim;
      for (int d = 0; d < dim; d += kLanes) store(out + d, load(own + d) * share);
    }
  }

  // Sets out[key] to the most weight that this head of any row gives it. One sequence only.
  static void peaks(const Attention<T>& a, int head, float* out) {
    int dim = a.batch.head_dim, rows = a.batch.row_starts[1];
    Pages<const T> pages(a.batch, 0, a.pages, a.kv_heads);
    Panel& panel = *scratch<Flash, Panel>(1);
    Stretch& stretch = *scratch<Flash, Stretch>(1);
    [[maybe_unused]] Tiles<Dot> tiles;
    std::fill_n(out, a.batch.positions[rows - 1] + 1, kUnseen);
    int length = 0;
    for (int start = 0; start < rows; start += kPanel) {
      for (int lane = 0; lane < kPanel; lane++)
        panel.set_lane(a, lane, std::min(start + lane, rows - 1), head);
      panel.begin(dim);
      length = panel.latest + 1;
      size_t room = size_t(length + kTile) * kPanel;
      auto* scores = reinterpret_cast<Floats*>(scratch<Flash, float>(room));
      for (int first = 0; first < length; first += kStretch) {
        const T* slots[kStretch];
        int count = std::min(kStretch, length - first);
        pages.slots(first, count, slots);
        stretch.read_keys(slots, count, head / (a.heads / a.kv_heads) * dim, dim);
        score(stretch, count, panel, dim, scores + 2 * first);
        if (first + count > panel.earliest + 1 || first <= panel.latest - a.window)
          hide(scores + 2 * first, first, count, panel.position, a.window);
      }
      Floats* shift = panel.peak;  // in the end, the logarithm of each lane's total
      for (int i = 0; i < 2 * length; i++) shift[i % 2] = larger(shift[i % 2], scores[i]);
      for (int i = 0; i < 2 * length; i++)
        panel.total[i % 2] += power_of_two(scores[i] - shift[i % 2]);
      for (int i = 0; i < kPanel; i++)
        shift[i / kLanes][i % kLanes] += std::log2(panel.total[i / kLanes][i % kLanes]);
      for (int key = 0; key < length; key++)
        out[key] = std::max(out[key], largest_of(larger(scores[2 * key] - shift[0],
                                                        scores[2 * key + 1] - shift[1])));
    }
    for (int key = 0; key < length; key += kLanes)
      store(out + key, power_of_two(load(out + key, length - key)), length - key);
  }
};
