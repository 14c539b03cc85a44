// What Python calls. Shapes and types have been checked there.
#include <sys/syscall.h>
#include <unistd.h>

#include <functional>

#include "decode.h"
#include "hardware.h"
#include "key_weights.h"
#include "prefill.h"
#include "project.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// While a thread records, its calls are put on a tape and not made.
using Tape = std::vector<std::function<void()>>;
static thread_local Tape* recording = nullptr;

template <class Call> static void perform(Call call) {
  if (recording) recording->push_back(call);
  else call();
}

EXPORT Tape* start_recording() { return recording = new Tape; }
EXPORT void stop_recording() { recording = nullptr; }
EXPORT void discard(Tape* tape) { delete tape; }
EXPORT void replay(const Tape* tape) {
  for (auto& call : *tape) call();
}

// Linux lets a process use tiles only once it has asked.
EXPORT bool is_permitted() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return !kTiled<Quads> || syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

EXPORT void use_threads(int own, int borrowed) { team.resize(own, borrowed); }

EXPORT void project(const Projection* p, const void* x, int rows, const void* residual, void* out) {
  auto* run = project<Quads>;
#ifdef __AVX512BF16__
  if (p->numbers_in_word == 2) run = project<Pairs>;
#endif
  if (p->numbers_in_word == 1)
    with_type(p->weight_type, [&](auto t) { run = project<Singles<decltype(t)>>; });
  perform([=] { run(*p, x, rows, residual, out); });
}

// Fills `Batch::turns`. Never recorded.
EXPORT void turn(const int32_t* positions, int rows, const float* frequencies, int half,
                 float* out) {
  for (int row = 0; row < rows; row++, out += 2 * half)
    for (int d = 0; d < half; d++)
      sincosf(positions[row] * frequencies[d], out + half + d, out + d);
}

EXPORT void write_pages(const Batch* batch, Type type, const void* kv, int64_t row_step,
                        void* pages, int kv_heads, int layers, int64_t layer_step) {
  with_type(type, [&](auto t) {
    using T = decltype(t);
    Strided<T> rows{static_cast<const T*>(kv), row_step};
    perform(
        [=] { write_pages(*batch, rows, static_cast<T*>(pages), kv_heads, layers, layer_step); });
  });
}

template <class T> static void attend(const Attention<T>& a) {
  struct Span {
    int sequence, start, rows;
  };
  std::vector<Span> spans;
  std::vector<int> singles;
  for (int sequence = 0; sequence < a.batch.sequences; sequence++) {
    int start = a.batch.row_starts[sequence], stop = a.batch.row_starts[sequence + 1];
    if (stop - start == 1 && !a.kept) singles.push_back(sequence);
    else
      for (; start < stop; start += kStretch)
        spans.push_back({sequence, start, std::min(kStretch, stop - start)});
  }
  // Within a key head the late rows go first, since they take the longest.
  team.run(spans.size() * a.kv_heads, [&](int task) {
    Span span = spans[spans.size() - 1 - task % spans.size()];
    Flash<T>::attend(a, span.sequence, span.start, span.rows, task / spans.size());
  });
  if (!singles.empty()) attend_singles(a, singles);
}

EXPORT void attend(const Batch* batch, Type type, const void* queries, int64_t row_step,
                   const void* pages, int heads, int kv_heads, int window, const bool* kept,
                   const int32_t* stretches, int stretch_count, int key_stretches, void* out) {
  with_type(type, [&](auto t) {
    using T = decltype(t);
    Attention<T> a{*batch,
                   {static_cast<const T*>(queries), row_step},
                   static_cast<const T*>(pages),
                   heads,
                   kv_heads,
                   window,
                   kept,
                   stretches,
                   stretch_count,
                   key_stretches,
                   static_cast<T*>(out)};
    perform([=] { attend(a); });
  });
}

// Never recorded.
EXPORT void peaks(const Batch* batch, Type type, const void* queries, int64_t row_step,
                  const void* pages, int heads, int kv_heads, int window, float* out) {
  with_type(type, [&](auto t) {
    using T = decltype(t);
    Attention<T> a{*batch,
                   {static_cast<const T*>(queries), row_step},
                   static_cast<const T*>(pages),
                   heads,
                   kv_heads,
                   window};
    ptrdiff_t keys = batch->positions[batch->row_starts[1] - 1] + 1;
    team.run(heads, [&](int head) { Flash<T>::peaks(a, head, out + head * keys); });
  });
}

// Never recorded.
EXPORT void add_key_weights(const Batch* batch, Type type, const void* queries, int64_t row_step,
                            const void* pages, int heads, int kv_heads, float* out, int keys) {
  with_type(type, [&](auto t) {
    using T = decltype(t);
    Strided<T> rows{static_cast<const T*>(queries), row_step};
    add_key_weights<T>({*batch, rows, static_cast<const T*>(pages), heads, kv_heads}, out, keys);
  });
}

EXPORT int64_t only_arithmetic(int numbers_in_word) {
  auto* run = numbers_in_word == 4 ? only_arithmetic<Quads> : only_arithmetic<Singles<float>>;
#ifdef __AVX512BF16__
  if (numbers_in_word == 2) run = only_arithmetic<Pairs>;
#endif
  return run() * 2 * kLanes * numbers_in_word;
}

EXPORT void only_reading(const void* bytes, int mebibytes) {
  only_reading(static_cast<const char*>(bytes), mebibytes);
}
