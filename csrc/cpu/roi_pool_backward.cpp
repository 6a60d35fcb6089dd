// Adds each gradient to the cell that its index names. A thread owns whole planes and takes the
// boxes in order, so the sums need no atomics and are torchvision's, bit for bit.
#include "roi_boxes.h"
#include "vector.h"

namespace {

struct Call {
  Threads threads;
  Dtype dtype;
  Geometry geometry;
  const void* grad;
  const uint32_t* indices;
  void* output;
};

constexpr int64_t kBlockBytes = 256 << 10;  // of sums, to stay in the cache

// Neighbouring bins often name one cell. Taking Planes channels in turn hides that dependency.
template <int Planes, class T>
INLINE void scatter(const T* grad, const uint32_t* indices, int64_t bins, Real<T>* sums, int64_t plane) {
  for (int64_t bin = 0; bin < bins; ++bin)
#pragma GCC unroll 4
    for (int c = 0; c < Planes; ++c)
      if (uint32_t index = indices[c * bins + bin]; index < plane)
        sums[c * plane + index] += load<1>(grad + c * bins + bin)[0];
}

template <class T> int64_t roi_pool_backward(const Call& call) {
  using R = Real<T>;
  const Geometry& g = call.geometry;
  const R* rois = (const R*)g.rois;
  for (int64_t box = 0; box < g.boxes; ++box)
    if (!names_an_image(rois[5 * box], g.images)) return box + 1;
  int64_t plane = g.height * g.width, bins = g.pooled_height * g.pooled_width, size = g.images * g.channels * plane;
  if (!size) return kOk;

  Threads threads = call.threads.for_work(size / 4 + g.boxes * g.channels * bins);
  int64_t block = clamp<int64_t>(
      min<int64_t>(ceil_div(kBlockBytes, plane * sizeof(R)), g.images * g.channels / threads.count), 1, 16);
  int64_t blocks = ceil_div(g.channels, block);
  Order order;
  if (!order_by_image<R>(g, order)) return kOutOfMemory;
  Scratch<R> scratch;
  if (!kSame<T, R> && !scratch.allocate(min(threads.count, g.images * blocks), block * plane)) return kOutOfMemory;
  prefer_huge_pages(call.output, size * sizeof(T));

  threads.each(g.images * blocks, [&](int64_t job, int64_t thread) {
    int64_t image = job / blocks, channel = job % blocks * block, planes = min(block, g.channels - channel);
    T* output = (T*)call.output + (image * g.channels + channel) * plane;
    R* sums = kSame<T, R> ? (R*)output : scratch.of(thread);
    memset(sums, 0, planes * plane * sizeof(R));
    for (int64_t place = order.count_below(image); place < g.boxes && int64_t(order[place].key) == image; ++place) {
      int64_t box = order[place].index;
      const T* grad = (const T*)call.grad + (box * g.channels + channel) * bins;
      const uint32_t* indices = call.indices + (box * g.channels + channel) * bins;
      // Too far for the hardware to guess.
      int64_t ahead = (order[min(place + 2, g.boxes - 1)].index - box) * g.channels * bins;
      for (int64_t c = 0, step; c < planes; c += step) {
        step = planes - c >= 4 ? 4 : 1;
        for (int64_t i = c * bins; i < (c + step) * bins; i += 16)
          __builtin_prefetch(grad + ahead + i), __builtin_prefetch(indices + ahead + i);
        if (step == 4) scatter<4>(grad + c * bins, indices + c * bins, bins, sums + c * plane, plane);
        else scatter<1>(grad + c * bins, indices + c * bins, bins, sums + c * plane, plane);
      }
    }
    if constexpr (!kSame<T, R>) convert(sums, output, planes * plane);
  });
  return kOk;
}

}  // namespace

EXPORT int64_t dml_roi_pool_backward(const Call* call) {
  return with_float_type(call->dtype, [&]<class T> { return roi_pool_backward<T>(*call); });
}
