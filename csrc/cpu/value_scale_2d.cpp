// scale[c] * input + bias[c], rounded after each step as torch's `x * scale + bias` is. Or its inverse,
// (input - bias[c]) / scale[c], which subtracts first so that no digits cancel.
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "vector.h"

namespace {

struct Call {
  Threads threads;
  Dtype dtype;
  const void* input;
  void* output;
  const double *scales, *biases;   // one for each channel
  int64_t outer, channels, inner;  // the input's shape, in memory order
  int64_t inverse;
};

constexpr int64_t kJobElements = 65536, kStageElements = 256;
constexpr int64_t kLargerThanCache = 32 << 20;  // bytes

// One pass is bound by memory, where the makers differ. AMD's cores gain by bypassing the cache, and lose by
// prefetching the input. Intel's do the opposite.
const bool kIsAmd = [] {
#ifdef __x86_64__
  unsigned leaves, name[3];
  __cpuid(0, leaves, name[0], name[2], name[1]);
  return !memcmp(name, "AuthenticAMD", sizeof name);
#else
  return false;
#endif
}();

// Goes through four parts of a long run at once, which keeps more lines on their way than one stream does.
template <class T> INLINE void for_four_streams(const T* output, int64_t count, auto body) {
  constexpr int kStep = 4 * kWidth;
  int64_t start = -uintptr_t(output) / sizeof(T) % kWidth, part = ((count - start) / (4 * kStep) - 1 | 1) * kStep;
  for (int64_t i = start; i < start + part; i += kStep)  // an odd number of steps, so the parts use other cache sets
    for (int stream = 0; stream < 4; ++stream) body.template operator()<kStep>(i + stream * part);
  body.template operator()<kWidth>(0);
  int64_t done = start + 4 * part;
  for_vectors(output + done, count - done,
              [=]<int N>(int64_t i) INLINE_LAMBDA { body.template operator()<N>(done + i); });
}

template <class In, class Out> int64_t scale_values(const Call& call) {
  using R = Real<In>;
  auto* input = (const In*)call.input;
  auto* output = (Out*)call.output;
  int64_t period = call.channels * call.inner, total = call.outer * period;
  prefer_huge_pages(output, total * sizeof(Out));

  // Where the channel changes too often to broadcast, its values are written out as a pattern.
  bool patterned = call.inner < 64;
  int64_t run = patterned ? period * ceil_div(min<int64_t>(1024, total), period) : call.inner;
  Array<R> scales, biases;
  if (patterned) {
    if (!scales.allocate(run) || !biases.allocate(run)) return kOutOfMemory;
    for (int64_t i = 0; i < period; ++i)
      scales[i] = call.scales[i / call.inner], biases[i] = call.biases[i / call.inner];
    for (int64_t i = period; i < run; ++i) scales[i] = scales[i - period], biases[i] = biases[i - period];
  }

  // A fresh page is in the cache already, because the system has just cleared it.
  bool streamed = kIsAmd && total * int64_t(sizeof(Out)) >= kLargerThanCache && is_recycled(output + total / 2);
  // On AMD, fetching the output pays only where it is most of the traffic.
  bool fetches_input = !kIsAmd, fetches_output = !kIsAmd || (sizeof(Out) > sizeof(In) && !streamed);
  auto apply = [=, inverse = call.inverse]<int N>(const In* from, Out* to, auto scale, auto bias) INLINE_LAMBDA {
    if constexpr (sizeof(Out) > 2) {  // in 16 bits, even the branches cost a tenth
      if (fetches_output) fetch_ahead<N>(to);
      if (fetches_input) fetch_ahead<N>(from);
    }
    store<N>(to, inverse ? (load<N>(from) - bias) / scale : load<N>(from) * scale + bias);
  };
  int64_t job_size = total < 16 * kJobElements ? kJobElements / 4 : kJobElements;
  call.threads.for_work(total / 4).each(ceil_div(total, job_size), [&](int64_t job, int64_t) {
    alignas(kLine) Out stage[kStageElements];
    for (int64_t at = job * job_size, end = min(at + job_size, total), count; at < end; at += count) {
      count = min(run - at % run, end - at);
      if (streamed) count = min(count, kStageElements - at % kStageElements);
      const In* from = input + at;
      Out* to = streamed ? stage : output + at;
      if (patterned) {
        const R *scale = scales + at % run, *bias = biases + at % run;
        for_vectors(to, count, [=]<int N>(int64_t i) INLINE_LAMBDA {
          apply.template operator()<N>(from + i, to + i, load<N>(scale + i), load<N>(bias + i));
        });
      } else {
        int64_t channel = at / run % call.channels;
        R scale = call.scales[channel], bias = call.biases[channel];
        auto body = [=]<int N>(int64_t i)
                        INLINE_LAMBDA { apply.template operator()<N>(from + i, to + i, scale, bias); };
        if (kIsAmd && sizeof(In) > 2 && count >= 4096) for_four_streams(to, count, body);
        else for_vectors(to, count, body);
      }
      if (streamed) stream_copy(output + at, stage, count * sizeof(Out));
    }
    if (streamed) finish_streaming();
  });
  return kOk;
}

}  // namespace

EXPORT int64_t dml_value_scale_2d(const Call* call) {
  if (call->dtype == kUint8) return scale_values<uint8_t, float>(*call);
  return with_float_type(call->dtype, [&]<class T> { return scale_values<T, T>(*call); });
}
