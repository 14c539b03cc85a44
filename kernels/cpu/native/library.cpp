// The entry points that Python calls. Shapes and types have been checked there.
#include <sys/syscall.h>
#include <unistd.h>

#include <functional>

#include "decode.h"
#include "hardware.h"
#include "key_weights.h"
#include "prefill.h"
#include "project.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// While a thread records, its calls are appended to a tape and not run.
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

// Linux lets a process use AMX tiles only once it has asked.
EXPORT bool is_permitted() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return !kTiled<Int8Dot> || syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

EXPORT void use_threads(int owned, int borrowed) { team.resize(owned, borrowed); }

static void project_packed(const Projection& p, const void* x, int rows, const void* residual,
                           void* out) {
#ifdef __AVX512BF16__
  if (p.numbers_in_word == 2 && (p.packing.has_nibbles() || rows > kFewRows<FloatDot<float>>))
    return project<Bf16Dot, true>(p, x, rows, residual, out);
#endif
  Projection in_floats = p;
  in_floats.depth = p.inputs;
  project<FloatDot<float>, true>(in_floats, x, rows, residual, out);
}

EXPORT void project(const Projection* p, const void* x, int rows, const void* residual, void* out) {
  auto* run = project<Int8Dot>;
#ifdef __AVX512BF16__
  if (p->numbers_in_word == 2) run = project<Bf16Dot>;
#endif
  if (p->numbers_in_word == 1)
    with_type(p->weight_type, [&](auto t) { run = project<FloatDot<decltype(t)>>; });
  if (p->packing.element != kPlain) run = project_packed;
  perform([=] { run(*p, x, rows, residual, out); });
}

// Computes `Batch::cos_sin`. This call is never recorded.
EXPORT void rope_cos_sin(const int32_t* positions, int rows, const float* frequencies, int half,
                         float* out) {
  for (int row = 0; row < rows; row++, out += 2 * half)
    for (int d = 0; d < half; d++)
      sincosf(positions[row] * frequencies[d], out + half + d, out + d);
}

EXPORT void write_pages(const Batch* batch, Type type, const void* kv, int64_t row_stride,
                        void* pages, int kv_heads, int layers, int64_t layer_stride) {
  with_type(type, [&](auto t) {
    using T = decltype(t);
    Strided<T> rows{static_cast<const T*>(kv), row_stride};
    perform(
        [=] { write_pages(*batch, rows, static_cast<T*>(pages), kv_heads, layers, layer_stride); });
  });
}

template <class T> static void attend(const Attention<T>& a) {
  struct Span {
    int sequence, start, rows;
  };
  std::vector<Span> spans;
  std::vector<int> decoding;
  for (int sequence = 0; sequence < a.batch.sequences; sequence++) {
    int start = a.batch.row_starts[sequence], stop = a.batch.row_starts[sequence + 1];
    if (stop - start == 1 && !a.kept) decoding.push_back(sequence);
    else
      for (; start < stop; start += kSparseBlock)
        spans.push_back({sequence, start, std::min(kSparseBlock, stop - start)});
  }
  // Within a KV head the late rows go first, since they take the longest.
  team.run(spans.size() * a.kv_heads, [&](int task) {
    Span span = spans[spans.size() - 1 - task % spans.size()];
    Flash<T>::attend(a, span.sequence, span.start, span.rows, task / spans.size());
  });
  if (!decoding.empty()) attend_decode(a, decoding);
}

EXPORT void attend(const Batch* batch, Type type, const void* queries, int64_t row_stride,
                   const void* pages, int heads, int kv_heads, int window, const bool* kept,
                   const int32_t* query_blocks, int query_block_count, int key_block_count,
                   const float* sinks, void* out) {
  with_type(type, [&](auto t) {
    using T = decltype(t);
    Attention<T> a{*batch,
                   {static_cast<const T*>(queries), row_stride},
                   static_cast<const T*>(pages),
                   heads,
                   kv_heads,
                   window,
                   kept,
                   query_blocks,
                   query_block_count,
                   key_block_count,
                   static_cast<T*>(out),
                   sinks};
    perform([=] { attend(a); });
  });
}

// This call is never recorded.
EXPORT void peaks(const Batch* batch, Type type, const void* queries, int64_t row_stride,
                  const void* pages, int heads, int kv_heads, int window, float* out) {
  with_type(type, [&](auto t) {
    using T = decltype(t);
    Attention<T> a{*batch,
                   {static_cast<const T*>(queries), row_stride},
                   static_cast<const T*>(pages),
                   heads,
                   kv_heads,
                   window};
    ptrdiff_t keys = batch->positions[batch->row_starts[1] - 1] + 1;
    team.run(heads, [&](int head) { Flash<T>::peaks(a, head, out + head * keys); });
  });
}

// This call is never recorded.
EXPORT void add_key_weights(const Batch* batch, Type type, const void* queries, int64_t row_stride,
                            const void* pages, int heads, int kv_heads, float* out, int keys) {
  with_type(type, [&](auto t) {
    using T = decltype(t);
    Strided<T> rows{static_cast<const T*>(queries), row_stride};
    add_key_weights<T>({*batch, rows, static_cast<const T*>(pages), heads, kv_heads}, out, keys);
  });
}

EXPORT int64_t only_arithmetic(int numbers_in_word) {
  auto* run = numbers_in_word == 4 ? only_arithmetic<Int8Dot> : only_arithmetic<FloatDot<float>>;
#ifdef __AVX512BF16__
  if (numbers_in_word == 2) run = only_arithmetic<Bf16Dot>;
#endif
  return run() * 2 * kLanes * numbers_in_word;
}

EXPORT void only_reading(const void* bytes, int mebibytes) {
  only_reading(static_cast<const char*>(bytes), mebibytes);
}
