// Resamples one image, and normalizes each row while it is in the cache, on its way to its place in a padded batch.
#include "resampler.h"

namespace {

struct Call {
  Threads threads;
  Dtype dtype;  // float32 or uint8
  const void* input;
  float* output;                         // the image's planes in the batch
  const float *means, *factors, *fills;  // for each of those
  int64_t channels, height, width, top, left, rows, columns, reversed, interleaved;
  Table axes[kAxes];  // in memory order
};

struct Placed {
  using Element = float;
  const Call* call;

  INLINE float* open(int64_t, float* spare) const { return spare; }

  void close(int64_t start, const float* values, int64_t count) const {
    const Call& c = *call;
    int64_t depth = c.interleaved ? c.channels : 1;
    for (int64_t pixel = start / depth, left = count / depth, run; left; pixel += run, left -= run) {
      int64_t x = pixel % c.columns, y = pixel / c.columns % c.rows, plane = pixel / c.columns / c.rows;
      run = min(left, c.columns - x);
      for (int64_t i = 0; i < depth; ++i) {
        int64_t channel = c.reversed ? c.channels - 1 - plane - i : plane + i;
        float* to = c.output + (channel * c.height + c.top + y) * c.width + c.left + x;
        if (depth == 1) write<1>(values, to, run, channel);
        else if (depth == 3) write<3>(values + i, to, run, channel);
        else write<0>(values + i, to, run, channel);
      }
      values += run * depth;
    }
  }

  // A known Depth lets the compiler pick the channel out of whole vectors.
  template <int Depth>
  INLINE void write(const float* __restrict from, float* __restrict to, int64_t count, int64_t channel) const {
    float mean = call->means[channel], factor = call->factors[channel];
    for (int64_t x = 0, depth = Depth ? Depth : call->channels; x < count; ++x)
      to[x] = (from[x * depth] - mean) * factor;
  }
};

void pad(const Call& c) {
  int64_t padding = c.height * c.width - c.rows * c.columns, bands = ceil_div(c.height, 64);
  c.threads.for_work(c.channels * padding / 4).each(padding ? c.channels * bands : 0, [&](int64_t job, int64_t) {
    auto fill = [value = c.fills[job / bands]](float* to, int64_t count) {
      for (int64_t x = 0; x < count; ++x) to[x] = value;
    };
    for (int64_t y = job % bands * 64, end = min(y + 64, c.height); y < end; ++y) {
      float* row = c.output + (job / bands * c.height + y) * c.width;
      if (y < c.top || y >= c.top + c.rows) fill(row, c.width);
      else fill(row, c.left), fill(row + c.left + c.columns, c.width - c.left - c.columns);
    }
  });
}

}  // namespace

EXPORT int64_t dml_preprocess(const Call* call) {
  Rows rows(call->axes);
  prefer_huge_pages(call->output, call->channels * call->height * call->width * sizeof(float));
  pad(*call);
  return call->dtype == kUint8 ? resample(call->threads, (const uint8_t*)call->input, Placed{call}, rows)
                               : resample(call->threads, (const float*)call->input, Placed{call}, rows);
}
