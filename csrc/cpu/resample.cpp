// resample, or with the tables transposed, its adjoint.
#include "resampler.h"

namespace {

struct Call {
  Threads threads;
  Dtype dtype;
  const void* input;
  void* output;
  Table axes[kAxes];  // in memory order
};

template <class T> struct Dense {
  using Element = T;
  T* output;

  INLINE T* open(int64_t start, void*) const { return output + start; }
  INLINE void close(int64_t, const T*, int64_t) const {}
};

}  // namespace

EXPORT int64_t dml_resample(const Call* call) {
  Rows rows(call->axes);
  return with_type(call->dtype, [&]<class T> {
    prefer_huge_pages(call->output, rows.outputs * rows.across.outputs * rows.depth * sizeof(T));
    return resample(call->threads, (const T*)call->input, Dense<T>{(T*)call->output}, rows);
  });
}
