// Turns boxes into the weights of torchvision's samples.
//
// A bin's samples form a grid, so its weights are a product of one list for each axis. Samples that
// touch the same cell merge into one tap.
#pragma once

#include "roi_channels.h"
#include "roi_groups.h"

namespace align {

struct Sampling {
  int64_t ratio, aligned;
};

// A bin along one axis: a weight for each of `taps` of its side's cells, from the `first`.
struct Bin {
  uint32_t first, taps, weights;
  bool drops;  // a sample, as off the map
};

// A piece along one axis. `bins` and `cells` are places in the plan's lists.
struct Side {
  int64_t bins, bin_count, cells, cell_count, taps, begin, end;
  bool drops, consecutive;  // the cells are all those from begin to end, in order
};

struct Piece {
  int64_t box, image, first_row;
  Side y, x;

  bool is_empty() const { return !y.taps || !x.taps; }
  int64_t cost_without_table() const { return 3 * y.taps * x.taps; }
};

// With fewer channels than this, a cell holds one, and vectors run along the rows.
constexpr int64_t kFewChannels = 4;

template <class R, int Lanes> struct CellOf { using type = Vec<R, Lanes>; };
template <class R> struct CellOf<R, 1> { using type = R; };
template <class T, int Lanes> using Cell = typename CellOf<Real<T>, Lanes>::type;

template <class T, int Lanes>
__attribute__((noinline)) void load_cells(const Planes<T>& planes, int64_t y, int64_t x, int64_t count,
                                          Cell<T, Lanes>* cells) {
  if constexpr (Lanes > 1) {
    planes.interleave(y, x, count, [=]<int N>(int64_t i, int64_t lane, Vec<Real<T>, N> value) INLINE_LAMBDA {
      store_raw((Real<T>*)(cells + i) + lane, value);
    });
  } else {
    const T* from = planes.first + y * planes.row_stride + x * planes.column_stride;
    if (planes.column_stride == 1) return convert(from, cells, count);
    for (int64_t i = 0; i < count; ++i) cells[i] = load<1>(from + i * planes.column_stride)[0];
  }
}

// Between the two passes, a row of bins is a row of cells. A strip of those rows stays in the first cache.
constexpr int64_t kStripBytes = 16 << 10;

template <class C> int64_t rows_per_strip(const Piece& piece) {
  return max<int64_t>(kStripBytes / (piece.x.cell_count * sizeof(C)), 1);
}

// One box along one axis. The arithmetic is torchvision's step by step, because dropping a sample is a step.
template <class R> struct Span {
  R start, bin;
  int64_t samples;  // in a bin

  Span(R low, R high, R scale, int64_t bins, Sampling sampling) {
    R shift = sampling.aligned ? 0.5 : 0;
    start = low * scale - shift;
    R side = high * scale - shift - start;
    bin = (sampling.aligned ? side : max<R>(side, 1)) / R(bins);
    R cells = clamp<R>(bin, 0, 1ll << 32);
    samples = sampling.ratio > 0 ? sampling.ratio : int64_t(cells) + (R(int64_t(cells)) < cells);
  }

  // Never less for a later sample: those of an inverted box are counted backwards.
  INLINE R position(int64_t index, int64_t sample) const {
    return start + R(index) * bin + R(float(bin < 0 ? samples - 1 - sample : sample) + 0.5f) * bin / R(samples);
  }
};

template <class R> class Plan {
 public:
  List<Piece> pieces;
  List<Bin> bins;
  List<int32_t> cells;
  List<R> weights;

  Plan(const Geometry& geometry, Sampling sampling, const Cut& cut) : g_(geometry), sampling_(sampling), cut_(cut) {}

  // Plans a round of pieces from `first`. box_at(place) puts the boxes in order.
  [[nodiscard]] bool make(int64_t first, auto box_at) {
    pieces.count = bins.count = cells.count = weights.count = 0;
    for (int64_t next = first; next < cut_.piece_count && bytes() < kPlanBytes; ++next)
      if (!add(box_at(next / cut_.pieces_per_box), next % cut_.pieces_per_box * cut_.rows_per_piece)) return false;
    return true;
  }

 private:
  int64_t bytes() const { return pieces.bytes() + bins.bytes() + cells.bytes() + weights.bytes(); }

  bool add(int64_t box, int64_t first_row) {
    const R* roi = (const R*)g_.rois + 5 * box;
    Span<R> y(roi[2], roi[4], g_.spatial_scale, g_.pooled_height, sampling_);
    Span<R> x(roi[1], roi[3], g_.spatial_scale, g_.pooled_width, sampling_);
    if (!y.samples || !x.samples || !g_.height || !g_.width) y.samples = x.samples = 0;
    if (!pieces.reserve(1)) return false;
    Piece& piece = pieces[pieces.count++] = {box, image_of<R>(g_, box), first_row};
    return place(piece.y, y, first_row, min(cut_.rows_per_piece, g_.pooled_height - first_row), g_.height) &&
           place(piece.x, x, 0, g_.pooled_width, g_.width);
  }

  bool place(Side& result, const Span<R> span, int64_t first_bin, int64_t bin_count, int64_t size) {
    if (!bins.reserve(bin_count)) return false;
    Side side{.bins = bins.count, .bin_count = bin_count, .cells = cells.count, .begin = size, .consecutive = true};
    bins.count += bin_count;
    const R share = R(1) / R(max<int64_t>(span.samples, 1));
    for (int64_t i = 0; i < bin_count; ++i) {
      int64_t place = span.bin < 0 ? bin_count - 1 - i : i, first = 0, last = span.samples;
      auto position = [&](int64_t sample) INLINE_LAMBDA { return span.position(first_bin + place, sample); };
      if (last && !(position(0) >= -1 && position(last - 1) <= R(size))) {
        first = first_where(0, last, [&](int64_t sample) { return position(sample) >= -1; });
        last = first_where(first, last, [&](int64_t sample) { return position(sample) > R(size); });
      }
      int64_t most_taps = min(2 * (last - first), size) + 2;
      if (!cells.reserve(most_taps) || !weights.reserve(most_taps)) return false;
      int32_t* touched = cells + side.cells;
      R* weight = weights + weights.count;
      int64_t count = side.cell_count, first_tap = 0, taps = 0;
      for (int64_t sample = first; sample < last; ++sample) {
        R at = max<R>(position(sample), 0);
        int64_t low = min<int64_t>(at, size - 1), pair = low + 1 < size;
        R fraction = pair ? at - R(low) : 0;
        // The sample before may have touched the same cells.
        int64_t tap = count - (count > 0 && touched[count - 1] == low) -
                      2 * (count > 1 && touched[count - 2] == low && touched[count - 1] == low + 1);
        if (sample == first) first_tap = tap;
        touched[tap] = low, touched[tap + 1] = low + pair, count = tap + 1 + pair;
        tap -= first_tap;
        weight[taps] = weight[taps + 1] = 0, taps = tap + 1 + pair;
        weight[tap] += (1 - fraction) * share, weight[tap + 1] += fraction * share;
      }
      bool drops = last - first < span.samples;
      bins[side.bins + place] = {uint32_t(first_tap), uint32_t(taps), uint32_t(weights.count), drops};
      weights.count += taps, cells.count = side.cells + count;
      side.cell_count = count, side.taps += taps, side.drops |= drops;
    }
    for (int64_t i = 0; i < side.cell_count; ++i) {
      int64_t cell = cells[side.cells + i];
      side.begin = min(side.begin, cell), side.end = max(side.end, cell + 1),
      side.consecutive &= cell == side.begin + i;
    }
    result = side;
    return true;
  }

  const Geometry& g_;
  Sampling sampling_;
  const Cut& cut_;
};

}  // namespace align
