// The forward's two passes, transposed. A job sums a band of the map's rows for a block of channels, and
// takes the boxes in order, so the sums need no atomics and do not depend on the number of threads.
#include "roi_align_plan.h"

namespace {

using namespace align;

struct Call {
  Threads threads;
  Dtype dtype;
  Geometry geometry;
  Sampling sampling;
  const void* grad;
  void* output;
};

constexpr int64_t kBandBytes = 512 << 10;  // of sums, to stay in the cache

template <class C> struct Band {
  C* sums;
  int64_t top, bottom, width;
};

// Adds the gradients of a piece's rows of bins from `begin` to `end`.
template <class R, class C>
__attribute__((noinline)) void spread(const Plan<R>& plan, const Piece& piece, int64_t begin, int64_t end,
                                      const C* __restrict grad, C* __restrict mixed, const Band<C> band) {
  const Side y = piece.y, x = piece.x;
  const int32_t *rows = plan.cells + y.cells, *columns = plan.cells + x.cells;
  const R* weights = plan.weights;
  for (int64_t strip = rows_per_strip<C>(piece), top = begin; top < end; top += strip, grad += strip * x.bin_count) {
    int64_t count = min(strip, end - top);
    memset(mixed, 0, count * x.cell_count * sizeof(C));
    for (int64_t j = 0; j < x.bin_count; ++j) {
      const Bin bin = plan.bins[x.bins + j];
      for (int64_t t = 0; t < bin.taps; ++t) {
        R weight = weights[bin.weights + t];
        for (int64_t i = 0; i < count; ++i)
          mixed[i * x.cell_count + bin.first + t] += weight * grad[i * x.bin_count + j];
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      const Bin bin = plan.bins[y.bins + top + i];
      const int32_t* row = rows + bin.first;
      auto is_reached = [&](int64_t t) INLINE_LAMBDA { return row[t] >= band.top; };
      for (int64_t t = y.begin < band.top ? first_where(0, bin.taps, is_reached) : 0;
           t < bin.taps && row[t] < band.bottom; ++t) {
        R weight = weights[bin.weights + t];
        C *to = band.sums + (row[t] - band.top) * band.width, *from = mixed + i * x.cell_count;
        if (x.consecutive)
          for (int64_t k = 0; k < x.cell_count; ++k) to[x.begin + k] += weight * from[k];
        else
          for (int64_t k = 0; k < x.cell_count; ++k) to[columns[k]] += weight * from[k];
      }
    }
  }
}

// One band of one image, for one block of channels.
template <class T, int Lanes> struct Job {
  using R = Real<T>;
  using C = Cell<T, Lanes>;

  const Call& call;
  const Plan<R>& plan;
  int64_t image, channel;
  C *grad, *mixed;
  Band<C> band;

  // If the image has `begun`, the output holds the sums of an earlier round.
  void run(const Piece* piece, const Piece* last, bool begun) const {
    const Geometry& g = call.geometry;
    int64_t lanes = min<int64_t>(Lanes, g.channels - channel), plane = g.height * g.width;
    int64_t cells = (band.bottom - band.top) * g.width, bins = g.pooled_height * g.pooled_width;
    T* output = (T*)call.output + (image * g.channels + channel) * plane + band.top * g.width;
    bool reached = false;
    for (; piece < last; ++piece) {
      if (piece->y.end <= band.top || piece->y.begin >= band.bottom || piece->is_empty()) continue;
      if (!reached && begun) load_cells<T, Lanes>({output, lanes, plane, 0, 1}, 0, 0, cells, band.sums);
      if (!reached && !begun) memset(band.sums, 0, cells * sizeof(C));
      reached = true;
      int64_t begin = 0, end = piece->y.bin_count;
      while (begin < end && !reaches(*piece, begin)) ++begin;
      while (begin < end && !reaches(*piece, end - 1)) --end;
      Planes<T> planes{(const T*)call.grad + (piece->box * g.channels + channel) * bins, lanes, bins, g.pooled_width,
                       1};
      load_cells<T, Lanes>(planes, piece->first_row + begin, 0, (end - begin) * g.pooled_width, grad);
      // The next box's gradients are too far for the hardware to guess.
      if (piece + 1 < last && lanes * bins < 4096)
        for (int64_t i = 0; i < lanes * bins; i += 64 / sizeof(T))
          __builtin_prefetch(planes.first + (piece[1].box - piece->box) * g.channels * bins + i, 0, 2);
      spread(plan, *piece, begin, end, grad, mixed, band);
    }
    if (reached) separate_channels<Lanes>((const R*)band.sums, cells, lanes, output, plane);
    else if (!begun)
      for (int64_t lane = 0; lane < lanes; ++lane) memset(output + lane * plane, 0, cells * sizeof(T));
  }

 private:
  bool reaches(const Piece& piece, int64_t row_of_bins) const {
    const Bin bin = plan.bins[piece.y.bins + row_of_bins];
    const int32_t* rows = plan.cells + piece.y.cells + bin.first;
    return bin.taps && rows[0] < band.bottom && rows[bin.taps - 1] >= band.top;
  }
};

template <class T, int Lanes> int64_t roi_align_backward(const Call& call) {
  using C = Cell<T, Lanes>;
  const Geometry& g = call.geometry;
  int64_t size = g.images * g.channels * g.height * g.width;
  int64_t grads = g.boxes * g.channels * g.pooled_height * g.pooled_width;
  if (!size) return kOk;
  if (!grads) return memset(call.output, 0, size * sizeof(T)), kOk;
  Threads threads = call.threads.for_work(size / 4 + grads);
  prefer_huge_pages(call.output, size * sizeof(T));

  int64_t blocks = ceil_div(g.channels, Lanes);
  int64_t least_bands =
      max(ceil_div(threads.count, g.images * blocks), g.height * g.width / (kBandBytes / int64_t(sizeof(C))));
  int64_t band_rows = ceil_div(g.height, least_bands), bands = ceil_div(g.height, band_rows);
  Cut cut(g, 1, 1);
  Plan<Real<T>> plan(g, call.sampling, cut);
  Order order;
  if (!order_by_image<Real<T>>(g, order)) return kOutOfMemory;
  auto image_at = [&](int64_t piece) {
    return piece < cut.piece_count ? int64_t(order[piece / cut.pieces_per_box].key) : g.images;
  };
  for (int64_t first = 0, last; first < cut.piece_count; first = last) {
    if (!plan.make(first, [&](int64_t place) { return order[place].index; })) return kOutOfMemory;
    last = first + plan.pieces.count;
    // A round also clears the images without boxes that follow it.
    int64_t first_image = first ? image_at(first) : 0, last_image = max(image_at(last - 1) + 1, image_at(last));
    int64_t jobs = (last_image - first_image) * blocks * bands;
    int64_t bins = cut.rows_per_piece * g.pooled_width, mixed = kStripBytes / sizeof(C);
    for (int64_t i = 0; i < plan.pieces.count; ++i) mixed = max(mixed, plan.pieces[i].x.cell_count);
    Scratch<C> scratch;
    if (!scratch.allocate(min(threads.count, jobs), bins + mixed + band_rows * g.width)) return kOutOfMemory;
    threads.each(jobs, [&](int64_t job, int64_t thread) {
      int64_t image = first_image + job / bands / blocks, top = job % bands * band_rows;
      int64_t begin = order.count_below(image) * cut.pieces_per_box,
              end = order.count_below(image + 1) * cut.pieces_per_box;
      C* own = scratch.of(thread);
      Band<C> band{own + bins + mixed, top, min(top + band_rows, g.height), g.width};
      Job<T, Lanes>{call, plan, image, job / bands % blocks * Lanes, own, own + bins, band}.run(
          plan.pieces + (max(begin, first) - first), plan.pieces + (min(end, last) - first), begin < first);
    });
  }
  return kOk;
}

}  // namespace

EXPORT int64_t dml_roi_align_backward(const Call* call) {
  return with_float_type(call->dtype, [&]<class T> {
    const Geometry& g = call->geometry;
    if (int64_t bad = check_boxes<Real<T>>(g)) return bad;
    bool narrow = g.channels < kFewChannels || g.width > int64_t(kTableBytes / 2 / sizeof(Cell<T, kLanes>));
    return narrow ? roi_align_backward<T, 1>(*call) : roi_align_backward<T, kLanes>(*call);
  });
}
