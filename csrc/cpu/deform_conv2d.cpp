// Deformable convolution's samples for one tile, and their gradients. Python multiplies them by the weights.
#include "bilinear.h"

namespace {

// One axis of the convolution.
struct Side {
  int64_t input, output, kernel, stride, padding, dilation;
};

// Some channels of the input, and some pixels of the output, of some images. Pointers are to the first of those images.
struct Tile {
  Side y, x;
  int64_t images, first_pixel, pixels, first_channel, channels;
  int64_t group_channels;  // in this tile, of each group of weights
  int64_t offset_groups, offset_group_channels;
  const void* cells;  // [images, cells, channels]
  int64_t image_stride, cell_stride;
  const void *offset, *mask;  // contiguous; there may be no mask
  void* columns;              // [groups, images, pixels, kernel, group_channels]
};

struct Forward {
  Threads threads;
  Dtype dtype;
  Tile tile;
};

// The tile's columns hold their gradient. It is added to the three others.
struct Backward {
  Threads threads;
  Dtype dtype;
  Tile tile;
  void* grad_cells;  // contiguous
  void *grad_offset, *grad_mask;
};

constexpr int64_t kRun = 32;   // pixels: the cells under all of their samples should stay in the cache
constexpr int64_t kAhead = 2;  // pixels
static_assert(kRun <= kBlock);

// A run of pixels of one image, at one place in the kernel, for the channels of one offset group.
template <class R> struct Run {
  const Tile& tile;
  int64_t image, first_pixel, pixels;
  int64_t place, begin, end;  // in the kernel, and of the tile's channels
  int64_t plane, pitch;       // of the offsets, and from one pixel's columns to the next's
  int64_t mask_at, y_at, x_at;
  Samples<R> samples;
  R scales[kRun] = {};
  bool dropped[kRun];

  static int64_t count(const Tile& tile) { return tile.images * ceil_div(tile.pixels, kRun); }

  Run(const Tile& tile, int64_t number) : tile(tile) {
    plane = tile.y.output * tile.x.output, pitch = tile.y.kernel * tile.x.kernel * tile.group_channels;
    int64_t runs = ceil_div(tile.pixels, kRun);
    image = number / runs, first_pixel = number % runs * kRun, pixels = min(kRun, tile.pixels - first_pixel);
    for (int64_t i = 0, pixel = tile.first_pixel + first_pixel; i < pixels; ++i, ++pixel) {
      tops_[i] = pixel / tile.x.output * tile.y.stride - tile.y.padding;
      lefts_[i] = pixel % tile.x.output * tile.x.stride - tile.x.padding;
    }
  }

  // Calls body() with the samples of each place and offset group, for the channels from `low` to `high`.
  // torchvision drops a sample that lies a whole cell outside, but still differentiates it by its offset.
  INLINE void cover(int64_t low, int64_t high, bool drops, auto body) {
    int64_t kernel = tile.y.kernel * tile.x.kernel;
    for (begin = low; begin < high; begin = end) {
      int64_t group = (tile.first_channel + begin) / tile.offset_group_channels;
      end = min(high, (group + 1) * tile.offset_group_channels - tile.first_channel);
      for (place = 0; place < kernel; ++place) {
        int64_t row = (image * tile.offset_groups + group) * kernel + place, pixel = tile.first_pixel + first_pixel;
        mask_at = row * plane + pixel, y_at = 2 * row * plane + pixel, x_at = y_at + plane;
        place_samples(drops);
        body();
      }
    }
  }

  // Calls body(i, channel, count, column) for each pixel's channels in each group of weights.
  INLINE void for_columns(auto body) const {
    int64_t width = tile.group_channels;
    for (int64_t channel = begin, group = begin / width, count; channel < end; channel += count, ++group) {
      count = min(end, (group + 1) * width) - channel;
      int64_t row = (group * tile.images + image) * tile.pixels + first_pixel;
      R* column = (R*)tile.columns + row * pitch + place * width + channel - group * width;
      for (int64_t i = 0; i < pixels; ++i) body(i, channel, count, column + i * pitch);
    }
  }

 private:
  int32_t tops_[kRun] = {}, lefts_[kRun] = {};

  INLINE void place_samples(bool drops) {
    R ys[kRun] = {}, xs[kRun] = {};
    int32_t down = place / tile.x.kernel * tile.y.dilation, across = place % tile.x.kernel * tile.x.dilation;
    R height = tile.y.input, width = tile.x.input;
    const R *y_offsets = (const R*)tile.offset + y_at, *x_offsets = (const R*)tile.offset + x_at;
    for (int64_t i = 0, count = pixels; i < count; ++i) {
      R y = R(tops_[i] + down) + y_offsets[i], x = R(lefts_[i] + across) + x_offsets[i];
      dropped[i] = (y <= -1) | (y >= height) | (x <= -1) | (x >= width);
      bool moves = dropped[i] & drops;
      ys[i] = moves ? -2 : y, xs[i] = moves ? -2 : x;
    }
    if (tile.mask) memcpy(scales, (const R*)tile.mask + mask_at, pixels * sizeof(R));
    else
      for (R& scale : scales) scale = 1;
    for (int64_t i = 0; i < pixels; i += 8)
      samples.place(i, load<8>(xs + i), load<8>(ys + i), load<8>(scales + i), splat<8>(int32_t(tile.y.input)),
                    splat<8>(int32_t(tile.x.input)), Ints{});
  }
};

Threads team_for(const Threads& threads, const Tile& tile) {
  return threads.for_work(tile.images * tile.pixels * tile.y.kernel * tile.x.kernel * tile.channels);
}

template <class R> int64_t sample(const Forward& call) {
  const Tile& tile = call.tile;
  Array<R> zeros;
  if (!zeros.allocate(tile.channels)) return kOutOfMemory;
  memset(zeros, 0, tile.channels * sizeof(R));
  team_for(call.threads, tile).each(Run<R>::count(tile), [&](int64_t job, int64_t) {
    Run<R> run(tile, job);
    Corners<R> corners(run.samples);
    run.cover(0, tile.channels, true, [&]() INLINE_LAMBDA {
      corners.find(run.pixels, (const R*)tile.cells + run.image * tile.image_stride, tile.cell_stride, zeros);
      run.for_columns([&](int64_t i, int64_t channel, int64_t count, R* column) INLINE_LAMBDA {
        for_channels(count, [&]<int N>(int64_t c) INLINE_LAMBDA {
          if (N >= 16 && i + kAhead < run.pixels) {
            corners.prefetch(i + kAhead, channel + c, N);
            prefetch(column + kAhead * run.pitch + c, N);
          }
          store<N>(column + c, corners.template blend<N>(i, channel + c, Vec<R, N>{}));
        });
      });
    });
  });
  return kOk;
}

template <class R> int64_t differentiate(const Backward& call) {
  const Tile& tile = call.tile;
  Threads threads = team_for(call.threads, tile);
  Scratch<R> outside;
  if (!outside.allocate(threads.count, tile.channels)) return kOutOfMemory;
  for (int64_t thread = 0; thread < threads.count; ++thread) memset(outside.of(thread), 0, tile.channels * sizeof(R));

  threads.each(Run<R>::count(tile), [&](int64_t job, int64_t thread) {
    Run<R> run(tile, job);
    Corners<R> corners(run.samples);
    run.cover(0, tile.channels, false, [&]() INLINE_LAMBDA {
      corners.find(run.pixels, (const R*)tile.cells + run.image * tile.image_stride, tile.cell_stride,
                   outside.of(thread));
      run.for_columns([&](int64_t i, int64_t channel, int64_t count, R* column) INLINE_LAMBDA {
        Slopes<R> slopes = corners.slopes(i, channel, column, count);
        ((R*)call.grad_offset)[run.y_at + i] += slopes.by_y * run.scales[i];
        ((R*)call.grad_offset)[run.x_at + i] += slopes.by_x * run.scales[i];
        if (tile.mask && !run.dropped[i]) ((R*)call.grad_mask)[run.mask_at + i] += slopes.value;
      });
    });
  });

  // One thread owns some channels of an image, so the order of the additions is fixed.
  int64_t width = 16 * ceil_div(tile.channels, 16 * ceil_div(threads.count, tile.images));
  int64_t parts = ceil_div(tile.channels, width), runs = Run<R>::count(tile) / tile.images;
  threads.each(tile.images * parts, [&](int64_t job, int64_t thread) {
    int64_t image = job / parts, low = job % parts * width;
    R* sums = (R*)call.grad_cells + image * tile.y.input * tile.x.input * tile.channels;
    for (int64_t number = image * runs; number < (image + 1) * runs; ++number) {
      Run<R> run(tile, number);
      Corners<R> corners(run.samples);
      run.cover(low, min(low + width, tile.channels), true, [&]() INLINE_LAMBDA {
        corners.find(run.pixels, sums, tile.channels, outside.of(thread));
        run.for_columns([&](int64_t i, int64_t channel, int64_t count, R* column) INLINE_LAMBDA {
          for_channels(count, [&]<int N>(int64_t c)
                                  INLINE_LAMBDA { corners.template spread<N>(i, channel + c, load<N>(column + c)); });
        });
      });
    }
  });
  return kOk;
}

}  // namespace

EXPORT int64_t dml_deform_conv2d(const Forward* call) {
  return with_real_type(call->dtype, [&]<class R> { return sample<R>(*call); });
}

EXPORT int64_t dml_deform_conv2d_backward(const Backward* call) {
  return with_real_type(call->dtype, [&]<class R> { return differentiate<R>(*call); });
}
