// One axis of a resample, as torch_dml_ops/_planning/tables.py describes it. The kernels know no geometry.
#pragma once

#include "vector.h"

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Output i is the sum of weights_of(i)[t] * input[taps(i).begin + t]. Neither end of taps(i) ever moves back.
struct Table {
  int64_t inputs, outputs, most_taps;
  const int32_t* first;  // null for an axis that is only copied
  const int32_t* starts;
  const void* weights;

  static Table copy(int64_t size) { return {size, size, 1, nullptr, nullptr, nullptr}; }
  bool is_copy() const { return !first; }
  int64_t all_taps() const { return is_copy() ? outputs : starts[outputs]; }

  INLINE Range taps(int64_t i) const {
    return is_copy() ? Range{i, i + 1} : Range{first[i], first[i] + (starts[i + 1] - starts[i])};
  }
  Range source_of(Range range) const { return {taps(range.begin).begin, taps(range.end - 1).end}; }

  template <class R> INLINE const R* weights_of(int64_t i) const {
    static constexpr R kOne = 1;
    return is_copy() ? &kOne : (const R*)weights + starts[i];
  }
};

template <class R> struct Term {
  int64_t offset;
  R weight;
};

// to[i] = the sum of weight * from[offset + i] over term(0) to term(count - 1).
template <class In, class Out> INLINE void mix(const In* from, int64_t count, auto term, Out* to, int64_t size) {
  if (count == 0) return void(memset(to, 0, size * sizeof(Out)));
  const In* a = from + term(0).offset;
  auto u = term(0).weight;
  if (count == 1)
    return for_vectors(to, size, [=]<int N>(int64_t i) INLINE_LAMBDA {
      fetch_ahead<N>(to + i);
      store<N>(to + i, u * load<N>(a + i));
    });
  const In* b = from + term(1).offset;
  auto v = term(1).weight;
  // The processor does not follow so many rows at once. Half of the next sum's lie this far on.
  uintptr_t ahead = (b - a) * sizeof(In) * (count / 2);
  for_vectors(to, size, [=]<int N>(int64_t i) INLINE_LAMBDA {
    auto sum = u * load<N>(a + i) + v * load<N>(b + i);
    for (int64_t t = 2; t < count; ++t) {
      const In* at = from + term(t).offset + i;
      for (unsigned line = 0; line + 64 <= N * sizeof(In); line += 64)
        __builtin_prefetch((const void*)(uintptr_t(at) + ahead + line));
      sum += term(t).weight * load<N>(at);
    }
    fetch_ahead<N>(to + i);
    store<N>(to + i, sum);
  });
}
