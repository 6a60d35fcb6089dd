// Stretches each padded mask over its box, and writes zeros round it.
#include "vector.h"

namespace {

struct Call {
  Threads threads;
  Dtype dtype;
  const void* masks;     // [count, rows, columns], with their padding, and at least float32
  const int64_t* boxes;  // the first and last pixels, which may lie outside
  void* output;
  int64_t count, rows, columns, height, width;
};

// Where a pixel of a box lies among the mask's cells, as torch's bilinear resize places it.
template <class R> struct Sample {
  int64_t low, high;
  R share;

  Sample(int64_t pixel, int64_t first, int64_t last, int64_t cells) {
    R position = max<R>(R(cells) / R(last - first + 1) * (R(pixel - first) + R(0.5)) - R(0.5), 0);
    low = min(int64_t(position), cells - 1), high = min(low + 1, cells - 1), share = position - low;
  }
};

// `stretched` has room for the mask's rows at the image's width, and one more.
template <class T, class R> void paste(const Call& c, int64_t index, R* stretched) {
  const int64_t* box = c.boxes + 4 * index;
  const R* mask = (const R*)c.masks + index * c.rows * c.columns;
  int64_t left = clamp<int64_t>(box[0], 0, c.width), across = clamp<int64_t>(box[2] + 1, left, c.width) - left;
  for (int64_t x = 0; x < across; ++x) {
    Sample<R> at(left + x, box[0], box[2], c.columns);
    for (int64_t y = 0; y < c.rows; ++y)
      stretched[y * across + x] =
          mask[y * c.columns + at.low] * (1 - at.share) + mask[y * c.columns + at.high] * at.share;
  }
  for (int64_t y = 0; y < c.height; ++y) {
    T* to = (T*)c.output + (index * c.height + y) * c.width;
    memset((void*)to, 0, c.width * sizeof(T));
    if (y < box[1] || y > box[3]) continue;
    Sample<R> at(y, box[1], box[3], c.rows);
    const R *upper = stretched + at.low * across, *lower = stretched + at.high * across;
    R* row = stretched + c.rows * across;
    for (int64_t x = 0; x < across; ++x) row[x] = upper[x] * (1 - at.share) + lower[x] * at.share;
    convert(row, to + left, across);
  }
}

}  // namespace

EXPORT int64_t dml_paste_masks(const Call* call) {
  return with_float_type(call->dtype, [&]<class T>() -> int64_t {
    int64_t size = call->count * call->height * call->width;
    Threads threads = call->threads.for_work(size / 4);
    Scratch<Real<T>> stretched;
    if (!stretched.allocate(threads.count, (call->rows + 1) * call->width)) return kOutOfMemory;
    prefer_huge_pages(call->output, size * sizeof(T));
    threads.each(call->count, [&](int64_t index, int64_t thread) { paste<T>(*call, index, stretched.of(thread)); });
    return kOk;
  });
}
