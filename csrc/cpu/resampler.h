// Applies a table to each axis of a dense tensor.
//
// A row is the last resampled axis with everything inside it. An output row is a weighted sum of
// input rows, resampled across. Whichever of the two steps meets fewer rows goes first.
#pragma once

#include "resample_across.h"

namespace {

constexpr int kAxes = 5;
constexpr int64_t kTileElements = 4096;   // of a row, so that a few of them fit the L1 cache
constexpr int64_t kMostStaged = 1 << 19;  // elements that a tile may read, and taps that it may have
constexpr int64_t kBatch = 64;            // rows summed at once

// How a call falls into rows, and its rows into tiles.
struct Rows {
  static constexpr int kDown = kAxes - 1;

  Table axes[kAxes], across;  // the first number the rows, and kDown is the innermost of those
  int64_t strides[kAxes], depth, inputs = 1, outputs = 1, reads = 1, most_planes = 1;
  int64_t tile, tiles, widest, staged;  // in pixels

  explicit Rows(const Table* all) {
    int count = kAxes;
    int64_t inner = 1;
    while (count && all[count - 1].is_copy()) inner *= all[--count].inputs;
    if (count && tile_across(all[count - 1], inner)) --count;
    else tile_across(Table::copy(inner), 1);

    int64_t stride = across.inputs * depth;
    for (int a = kDown; a >= 0; --a) {
      axes[a] = count ? all[--count] : Table::copy(1);
      strides[a] = stride, stride *= axes[a].inputs;
      inputs *= axes[a].inputs, outputs *= axes[a].outputs, reads *= axes[a].all_taps();
      if (a != kDown) most_planes *= axes[a].most_taps;
    }
  }

  Range pixels_of(int64_t index) const { return {index * tile, min((index + 1) * tile, across.outputs)}; }

  // Appends the input planes that make up an output plane, given its index over axes 0 to a.
  template <class R> Term<R>* list_planes(int a, int64_t index, Term<R> so_far, Term<R>* terms) const {
    if (a < 0) return *terms = so_far, terms + 1;
    int64_t i = index % axes[a].outputs;
    Range taps = axes[a].taps(i);
    const R* weight = axes[a].weights_of<R>(i);
    for (int64_t j = taps.begin; j < taps.end; ++j)
      terms = list_planes<R>(a - 1, index / axes[a].outputs,
                             {so_far.offset + j * strides[a], so_far.weight * *weight++}, terms);
    return terms;
  }

 private:
  // False if each pixel had better be a row: it is long, or a tile would be too large or mostly unread.
  bool tile_across(const Table& axis, int64_t pixel_size) {
    across = axis, depth = pixel_size;
    int64_t step = max(ceil_div(axis.inputs, axis.outputs), axis.most_taps / 16);
    tiles = ceil_div(axis.outputs, max<int64_t>(kTileElements / (depth * step), depth < 8 ? 2 * kWidth : 1));
    tile = ceil_div(axis.outputs, tiles), tiles = ceil_div(axis.outputs, tile), widest = staged = 0;
    for (int64_t i = 0; i < tiles; ++i) {
      int64_t source = axis.source_of(pixels_of(i)).size();
      widest = max(widest, source), staged += source;
    }
    return depth <= (axis.most_taps > 1 ? kTileElements : 63) &&
           max(widest, tile * axis.most_taps) * depth <= kMostStaged &&
           (staged - axis.all_taps()) * depth <= 128 * axis.outputs;
  }
};

template <class In, class Out>
__attribute__((noinline)) void sum_rows(const In* from, const Term<Real<In>>* terms, int64_t count, Out* to,
                                        int64_t size) {
  mix(from, count, [=](int64_t t) INLINE_LAMBDA { return terms[t]; }, to, size);
}

template <class In, class Out> INLINE void copy_row(const In* from, Out* to, int64_t size) {
  static constexpr Term<Real<In>> kWhole{0, 1};
  sum_rows(from, &kWhole, 1, to, size);
}

// What one thread needs in order to write bands of rows. The Target takes each run of the output: `open` says where to
// put the run that starts at an element, given spare room for it, and `close` follows.
template <class T, class Target> class Resampler {
  using R = Real<T>;
  using Out = typename Target::Element;

 public:
  // How the scratch memory is divided: a stage for one input row, slots for resampled rows, and Across's weights.
  struct Sizes {
    bool across_first;
    int64_t ring = 1, stage, slot, slots, weights, spare;

    explicit Sizes(const Rows& rows) {
      auto padded = [](int64_t size) { return ceil_div(size, 16) * 16; };
      while (ring < rows.axes[Rows::kDown].most_taps) ring *= 2;
      int64_t held = rows.most_planes * ring;
      // Picking cells again costs no more than copying them.
      across_first = !rows.across.is_copy() && rows.outputs > rows.inputs && held <= kBatch &&
                     (held > 1 || !kSame<T, R> || !kSame<Out, R>);
      stage = padded(rows.widest * rows.depth + Across<R>::overrun(rows.across, rows.depth));
      slot = padded(rows.tile * rows.depth), slots = across_first ? slot * held : max(slot, stage);
      weights = Across<R>::weights_for(rows.across, rows.tile, rows.depth), spare = slot;
    }
  };

  Resampler(const T* whole, const Target& target, const Rows& rows, const Sizes& sizes, R* values, int32_t* indices,
            Term<R>* planes)
      : whole_(whole),
        target_(target),
        rows_(rows),
        sizes_(sizes),
        stage_(values),
        slots_(values + sizes.stage),
        planes_(planes),
        across_(rows.across, rows.depth, indices, slots_ + sizes.slots) {}

  void run(Range band, int64_t tile) {
    const Table down = rows_.axes[Rows::kDown];
    if (tile != tile_) start_tile(tile);
    int64_t row_size = rows_.across.outputs * rows_.depth, stride = rows_.strides[Rows::kDown];
    int64_t start = band.begin * row_size + rows_.pixels_of(tile).begin * rows_.depth;
    for (int64_t row = band.begin; row < band.end;) {
      const Term<R>* last_plane = rows_.list_planes<R>(Rows::kDown - 1, row / down.outputs, {0, 1}, planes_);
      bool one_plane = last_plane == planes_ + 1 && planes_->weight == 1;
      for (int64_t y = row % down.outputs; y < down.outputs && row < band.end; ++y, ++row, start += row_size) {
        Out* to = target_.open(start, slots_ + sizes_.slots + sizes_.weights);
        Range taps = down.taps(y);
        const R* weights = down.weights_of<R>(y);
        auto each_term = [&](auto body) INLINE_LAMBDA {
          for (const Term<R>* plane = planes_; plane < last_plane; ++plane)
            for (int64_t j = taps.begin; j < taps.end; ++j)
              body(Term<R>{plane->offset + j * stride, plane->weight * weights[j - taps.begin]}, plane - planes_, j);
        };
        if (one_plane && from_one_or_two_rows(taps, weights, stride, to)) {
        } else if (sizes_.across_first) {
          across_then_down(each_term, stride, to);
        } else {
          Range next = down.taps(min(y + 1, down.outputs - 1));
          int64_t plane = last_plane > planes_ ? planes_->offset : 0;
          down_then_across(each_term, upcoming(plane + next.begin * stride, plane + (next.end - 1) * stride), to);
        }
        target_.close(start, to, out_size_);
      }
    }
  }

 private:
  void start_tile(int64_t tile) {
    Range pixels = rows_.pixels_of(tile), source = rows_.across.source_of(pixels);
    tile_ = tile, in_size_ = source.size() * rows_.depth, out_size_ = pixels.size() * rows_.depth;
    input_ = whole_ + source.begin * rows_.depth;
    int64_t overrun = Across<R>::overrun(rows_.across, rows_.depth);
    last_in_place_ = (rows_.inputs * rows_.across.inputs - source.end) * rows_.depth - overrun;
    fetch_step_ = in_size_ * sizeof(T) * 8 / out_size_;
    memset(stage_ + in_size_, 0, overrun * sizeof(R));
    memset(held_, -1, sizeof held_);
    across_.plan(pixels, rows_.outputs);
  }

  INLINE Upcoming upcoming(int64_t first, int64_t last) const {
    return {uintptr_t(input_) + first * sizeof(T), uintptr_t(input_) + last * sizeof(T), fetch_step_};
  }

  // An input row as Across needs it.
  INLINE const R* readable(int64_t offset) {
    if (kSame<T, R> && offset <= last_in_place_) return (const R*)input_ + offset;
    copy_row(input_ + offset, stage_, in_size_);
    return stage_;
  }

  // Slots keep the input rows that were last resampled, for the output rows that share them.
  // Returns where row j of this plane is among them.
  INLINE int64_t resampled(int64_t plane, int64_t j, int64_t offset, int64_t stride) {
    int64_t slot = plane * sizes_.ring + (j & (sizes_.ring - 1));
    if (held_[slot] != offset)
      across_.run(readable(offset), slots_ + slot * sizes_.slot, upcoming(offset + stride, offset + stride));
    held_[slot] = offset;
    return slot * sizes_.slot;
  }

  // Nearest and linear enlargements, without a list of terms. On short rows that saves a fifth of the time.
  INLINE bool from_one_or_two_rows(Range taps, const R* weights, int64_t stride, Out* to) {
    int64_t offset = planes_->offset + taps.begin * stride;
    if (sizes_.across_first && taps.size() == 2) {
      Term<R> terms[] = {{resampled(0, taps.begin, offset, stride), weights[0]},
                         {resampled(0, taps.begin + 1, offset + stride, stride), weights[1]}};
      auto term = [&](int64_t t) INLINE_LAMBDA { return terms[t]; };
      mix(slots_, 2, term, to, out_size_);
      return true;
    }
    if (!kSame<Out, R> || sizes_.across_first || taps.size() != 1 || weights[0] != 1 || rows_.across.is_copy())
      return false;
    for (int64_t i = 0; i < out_size_; i += 16) fetch_ahead<16>(to + i);
    across_.run(readable(offset), (R*)to, upcoming(offset + stride, offset + stride));
    return true;
  }

  INLINE void across_then_down(auto each_term, int64_t stride, Out* to) {
    int64_t count = 0;
    each_term([&](Term<R> term, int64_t plane, int64_t j)
                  INLINE_LAMBDA { terms_[count++] = {resampled(plane, j, term.offset, stride), term.weight}; });
    sum_rows(slots_, terms_, count, to, out_size_);
  }

  INLINE void down_then_across(auto each_term, const Upcoming& upcoming, Out* to) {
    int64_t count = 0, batches = 0;
    each_term([&](Term<R> term, int64_t, int64_t) INLINE_LAMBDA {
      if (count == kBatch) add_batch(count, batches++), count = 0;
      terms_[count++] = term;
    });
    bool only_down = rows_.across.is_copy();
    if (!count || (only_down && !batches)) return sum_rows(input_, terms_, count, to, out_size_);

    const R* row = stage_;
    if (count == 1 && !batches && terms_[0].weight == 1) row = readable(terms_[0].offset);
    else add_batch(count, batches);
    if (!only_down) across_.run(row, kSame<Out, R> ? (R*)to : slots_, upcoming), row = slots_;
    if (only_down || !kSame<Out, R>) copy_row(row, to, out_size_);
  }

  // Adds the rows in terms_ to the stage, which holds so many batches already.
  INLINE void add_batch(int64_t count, int64_t batches) {
    sum_rows(input_, terms_, count, batches ? slots_ : stage_, in_size_);
    for (int64_t i = 0; batches && i < in_size_; ++i) stage_[i] += slots_[i];
  }

  const T* whole_;
  Target target_;
  Rows rows_;
  Sizes sizes_;
  R *stage_, *slots_;
  Term<R>*planes_, terms_[kBatch];
  Across<R> across_;
  const T* input_;
  int64_t tile_ = -1, in_size_, out_size_, last_in_place_;
  uintptr_t fetch_step_;
  int64_t held_[kBatch];  // the offset of the input row in each slot
};

template <class T, class Target>
int64_t resample(Threads team, const T* input, const Target& target, const Rows& rows) {
  using R = Real<T>;
  using Own = Resampler<T, Target>;
  typename Own::Sizes sizes(rows);
  int64_t size = rows.outputs * rows.across.outputs * rows.depth;
  Threads threads = team.for_work(max(size, rows.reads * rows.staged * rows.depth / 8));
  Scratch<R> values;
  Scratch<int32_t> indices;
  Scratch<Term<R>> planes;
  Scratch<Own> resamplers;
  if (!values.allocate(threads.count, sizes.stage + sizes.slots + sizes.weights + sizes.spare) ||
      !indices.allocate(threads.count, Across<R>::indices_for(rows.tile, rows.depth)) ||
      !planes.allocate(threads.count, rows.most_planes) || !resamplers.allocate(threads.count, 1))
    return kOutOfMemory;
  for (int64_t i = 0; i < threads.count; ++i)
    *resamplers.of(i) = Own(input, target, rows, sizes, values.of(i), indices.of(i), planes.of(i));

  // A thread's share of the rows is a few bands. It takes them tile by tile, so as to plan each tile once.
  int64_t shares = min(threads.count, rows.outputs), each = shares > 1 ? min<int64_t>(rows.outputs / shares, 8) : 1;
  threads.each(shares * rows.tiles * each, [&](int64_t job, int64_t thread) {
    int64_t band = job / (rows.tiles * each) * each + job % each, bands = shares * each;
    resamplers.of(thread)->run({rows.outputs * band / bands, rows.outputs * (band + 1) / bands},
                               job / each % rows.tiles);
  });
  return kOk;
}

}  // namespace
