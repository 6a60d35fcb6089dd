// Multi-scale deformable attention, and its gradients. A thread works on one head of one image at a time.
#include "bilinear.h"

namespace {

struct Level {
  int64_t height, width, points;
};

// All tensors are contiguous.
struct Attention {
  const void *value, *locations, *weights;
  const Level* levels;
  int64_t images, cells, heads, depth, queries;
  int64_t points;  // of all levels together
};

struct Forward {
  Threads threads;
  Dtype dtype;
  Attention attention;
  void* output;
};

struct Backward {
  Threads threads;
  Dtype dtype;
  Attention attention;
  const void* grad;
  void *grad_value, *grad_locations, *grad_weights;
};

constexpr int64_t kMostPackedBytes = 24 << 20;
constexpr int64_t kJobSamples = 4096;
constexpr int64_t kAhead = 3;  // samples

// The heads' cells alternate in memory, so one head can use only a few sets of each cache. A copy without the gaps
// pays if its cells are read often enough.
template <class R> bool is_worth_packing(const Attention& a) {
  return a.heads > 1 && a.queries * a.points >= 2 * a.cells && a.cells * a.depth * sizeof(R) <= kMostPackedBytes;
}

template <class R> void copy_cells(const Attention& a, const R* from, int64_t from_stride, R* to, int64_t to_stride) {
  for (int64_t cell = 0; cell < a.cells; ++cell, from += from_stride, to += to_stride)
    for_channels(a.depth, [=]<int N>(int64_t c) INLINE_LAMBDA { store<N>(to + c, load<N>(from + c)); });
}

// Some queries of one head, with a run of points of each.
template <class R> struct Block {
  Samples<R> samples;
  int64_t first_point, points, first_query, queries;
  R locations[2 * kBlock] = {}, weights[kBlock] = {};
  int32_t heights[kBlock] = {}, widths[kBlock] = {}, first_cells[kBlock] = {};

  // Calls body() with the block placed on each part of the queries from `begin` to `end`.
  INLINE void cover(const Attention& a, int64_t image, int64_t head, int64_t begin, int64_t end, auto body) {
    for (first_point = 0; first_point < a.points; first_point += kBlock) {
      points = min(kBlock, a.points - first_point);
      list_levels(a);
      for (first_query = begin; first_query < end; first_query += queries) {
        queries = min(kBlock / points, end - first_query);
        place(a, (image * a.queries + first_query) * a.heads + head);
        body();
      }
    }
  }

 private:
  void list_levels(const Attention& a) {
    const Level* level = a.levels;
    for (int64_t i = 0, passed = 0, first_cell = 0; i < points; ++i) {
      for (; first_point + i >= passed + level->points; ++level)
        passed += level->points, first_cell += level->height * level->width;
      for (int64_t at = i; at < kBlock; at += points)
        heights[at] = level->height, widths[at] = level->width, first_cells[at] = first_cell;
    }
  }

  INLINE void place(const Attention& a, int64_t row) {
    for (int64_t query = 0; query < queries; ++query, row += a.heads) {
      int64_t at = row * a.points + first_point, next = queries * a.heads * a.points;
      const R *xy = (const R*)a.locations + 2 * at, *weight = (const R*)a.weights + at;
      R *xy_to = locations + 2 * query * points, *weight_to = weights + query * points;
      for_channels(points, [=]<int N>(int64_t i) INLINE_LAMBDA {
        store<N>(weight_to + i, load<N>(weight + i));
        store<2 * N>(xy_to + 2 * i, load<2 * N>(xy + 2 * i));
      });
      if (first_query + query + queries < a.queries)
        prefetch(xy + 2 * next, 2 * points), prefetch(weight + next, points);
    }
    for (int64_t i = 0; i < queries * points; i += 8) {
      auto low = load<8>(locations + 2 * i), high = load<8>(locations + 2 * i + 8);
      Ints height = load_raw<8>(heights + i), width = load_raw<8>(widths + i);
      samples.place(i, position(__builtin_shufflevector(low, high, 0, 2, 4, 6, 8, 10, 12, 14), width),
                    position(__builtin_shufflevector(low, high, 1, 3, 5, 7, 9, 11, 13, 15), height),
                    load<8>(weights + i), height, width, load_raw<8>(first_cells + i));
    }
  }

  // By way of grid_sample's coordinates, so that it rounds as the definition does.
  static INLINE Vec<R, 8> position(Vec<R, 8> location, Ints size) {
    return (2 * location - 1 + 1) * (__builtin_convertvector(size, Vec<R, 8>) / 2) - R(0.5);
  }
};

template <class R> int64_t attend(const Forward& call) {
  const Attention& a = call.attention;
  int64_t stride = a.heads * a.depth, job_queries = ceil_div(kJobSamples, a.points);
  int64_t parts = ceil_div(a.queries, job_queries), jobs = a.images * a.heads * parts;
  Threads threads = call.threads.for_work(a.images * a.queries * a.points * stride);
  bool packs = is_worth_packing<R>(a);
  Array<R> zeros;
  Scratch<R> packed;
  if (!zeros.allocate(a.depth) || (packs && !packed.allocate(min(threads.count, jobs), a.cells * a.depth)))
    return kOutOfMemory;
  memset(zeros, 0, a.depth * sizeof(R));
  prefer_huge_pages(call.output, a.images * a.queries * stride * sizeof(R));
  const R* in_scratch[Threads::kMost] = {};

  threads.each(jobs, [&](int64_t job, int64_t thread) {
    int64_t image = job / parts / a.heads, head = job / parts % a.heads, begin = job % parts * job_queries;
    const R* value = (const R*)a.value + image * a.cells * stride + head * a.depth;
    if (packs && in_scratch[thread] != value)
      copy_cells(a, in_scratch[thread] = value, stride, packed.of(thread), a.depth);
    Block<R> block;
    Corners<R> corners(block.samples);
    block.cover(a, image, head, begin, min(begin + job_queries, a.queries), [&]() INLINE_LAMBDA {
      int64_t points = block.points;
      corners.find(block.queries * points, packs ? packed.of(thread) : value, packs ? a.depth : stride, zeros);
      R* output = (R*)call.output + (image * a.queries + block.first_query) * stride + head * a.depth;
      for (int64_t query = 0; query < block.queries; ++query, output += stride)
        for_channels(a.depth, [&]<int N>(int64_t c) INLINE_LAMBDA {
          // Two sums, so that one need not wait for the other.
          Vec<R, N> even = block.first_point ? load<N>(output + c) : Vec<R, N>{}, odd = {};
          int64_t i = query * points, end = i + points;
          for (; i + 1 < end; i += 2)
            even = corners.template blend<N>(i, c, even), odd = corners.template blend<N>(i + 1, c, odd);
          if (i < end) even = corners.template blend<N>(i, c, even);
          store<N>(output + c, even + odd);
        });
    });
  });
  return kOk;
}

// One thread owns all of a head's gradient, so the order of the additions is fixed.
template <class R> int64_t differentiate(const Backward& call) {
  const Attention& a = call.attention;
  int64_t stride = a.heads * a.depth, jobs = a.images * a.heads, size = a.cells * a.depth;
  Threads threads = call.threads.for_work(a.images * (a.queries * a.points + a.cells) * stride);
  bool packs = is_worth_packing<R>(a);
  Scratch<R> scratch;
  if (!scratch.allocate(min(threads.count, jobs), 2 * (a.depth + packs * size))) return kOutOfMemory;
  prefer_huge_pages(call.grad_value, jobs * size * sizeof(R));
  if (!packs) {
    int64_t total = jobs * size, piece = kHugePage / sizeof(R);
    threads.each(ceil_div(total, piece), [&](int64_t job, int64_t) {
      memset((R*)call.grad_value + job * piece, 0, min(piece, total - job * piece) * sizeof(R));
    });
  }

  threads.each(jobs, [&](int64_t job, int64_t thread) {
    int64_t image = job / a.heads, head = job % a.heads, first = image * a.cells * stride + head * a.depth;
    R *zeros = scratch.of(thread), *discarded = zeros + a.depth, *grad_value = (R*)call.grad_value + first;
    R* sums = packs ? discarded + a.depth : grad_value;
    const R* value = (const R*)a.value + first;
    memset(zeros, 0, (2 * a.depth + packs * size) * sizeof(R));
    if (packs) copy_cells(a, value, stride, sums + size, a.depth), value = sums + size;

    Block<R> block;
    Corners<R> sources(block.samples), targets(block.samples);
    block.cover(a, image, head, 0, a.queries, [&]() INLINE_LAMBDA {
      int64_t points = block.points, row = (image * a.queries + block.first_query) * a.heads + head;
      sources.find(block.queries * points, value, packs ? a.depth : stride, zeros);
      targets.find(block.queries * points, sums, packs ? a.depth : stride, discarded);
      for (int64_t query = 0; query < block.queries; ++query, row += a.heads) {
        const R* grad = (const R*)call.grad + row * a.depth;
        int64_t begin = query * points, at = row * a.points + block.first_point;
        for (int64_t i = begin; i < begin + points; ++i, ++at) {
          if (!packs && i + kAhead < block.queries * points)
            sources.prefetch(i + kAhead, 0, a.depth), targets.prefetch(i + kAhead, 0, a.depth);
          Slopes<R> slopes = sources.slopes(i, 0, grad, a.depth);
          ((R*)call.grad_weights)[at] = slopes.value;
          ((R*)call.grad_locations)[2 * at] = slopes.by_x * block.weights[i] * block.widths[i];
          ((R*)call.grad_locations)[2 * at + 1] = slopes.by_y * block.weights[i] * block.heights[i];
        }
        for_channels(a.depth, [&]<int N>(int64_t c) INLINE_LAMBDA {
          Vec<R, N> channels = load<N>(grad + c);
          for (int64_t i = begin; i < begin + points; ++i) targets.template spread<N>(i, c, channels);
        });
      }
    });
    if (packs) copy_cells<R>(a, sums, a.depth, grad_value, stride);
  });
  return kOk;
}

}  // namespace

EXPORT int64_t dml_deformable_attention(const Forward* call) {
  return with_real_type(call->dtype, [&]<class R> { return attend<R>(*call); });
}

EXPORT int64_t dml_deformable_attention_backward(const Backward* call) {
  return with_real_type(call->dtype, [&]<class R> { return differentiate<R>(*call); });
}
