// roi_align, 16 channels at a time.
//
// A window of the map is copied into a table whose cells hold those channels side by side. One pass
// mixes the table's rows for each row of bins, and a second mixes the columns of those for each bin.
#include "roi_align_plan.h"

namespace {

using namespace align;
using Group = GroupOf<Piece>;

struct Call {
  Threads threads;
  Dtype dtype;
  Geometry geometry;
  Sampling sampling;
  Features input;
  void* output;
};

// For each k below `count`, to[k * step] is the weighted sum of source(tap)[at(k)] over the taps.
template <class R, class C>
INLINE void mix(const R* weights, int64_t taps, auto source, auto at, int64_t count, C* __restrict to, int64_t step) {
  auto pass = [&]<int N, bool Adds>(int64_t first) INLINE_LAMBDA {
    const C* from[N];
    R weight[N];
    for (int t = 0; t < N; ++t) from[t] = source(first + t), weight[t] = weights[first + t];
    for (int64_t k = 0; k < count; ++k) {
      int64_t place = at(k);
      C sum = weight[0] * from[0][place];
#pragma GCC unroll 4
      for (int t = 1; t < N; ++t) sum += weight[t] * from[t][place];
      to[k * step] = Adds ? to[k * step] + sum : sum;
    }
  };
  int64_t done = (taps - 1) % 4 + 1;
  if (done == 4) pass.template operator()<4, false>(0);
  else if (done == 3) pass.template operator()<3, false>(0);
  else if (done == 2) pass.template operator()<2, false>(0);
  else if (done == 1) pass.template operator()<1, false>(0);
  else
    for (int64_t k = 0; k < count; ++k) to[k * step] = C{};
  for (; done < taps; done += 4) pass.template operator()<4, true>(done);
}

template <class R, class C>
__attribute__((noinline)) void pool_piece(const Plan<R>& plan, const Group& group, const Piece& piece, const C* table,
                                          C* mixed, C* results, BinWriter& writer) {
  const Side y = piece.y, x = piece.x;
  const Bin *row_bins = plan.bins + y.bins, *column_bins = plan.bins + x.bins;
  const int32_t *rows = plan.cells + y.cells, *columns = plan.cells + x.cells;
  const R* weights = plan.weights;
  const int64_t width = group.width(), left = group.left, ring = group.held_rows, strip = rows_per_strip<C>(piece);
  const int64_t origin = y.begin - (y.begin - group.top) % ring;
  for (int64_t top = 0; top < y.bin_count; top += strip) {
    int64_t count = min(strip, y.bin_count - top);
    for (int64_t i = 0; i < count; ++i) {
      writer.backlog.send(x.bin_count);
      const Bin bin = row_bins[top + i];
      auto row = [&](int64_t tap) INLINE_LAMBDA {
        int64_t slot = rows[bin.first + tap] - origin;
        return table + (slot < ring ? slot : slot - ring) * width;
      };
      auto mix_rows = [&](auto at) INLINE_LAMBDA {
        mix(weights + bin.weights, bin.taps, row, at, x.cell_count, mixed + i * x.cell_count, 1);
      };
      if (x.consecutive) mix_rows([&](int64_t k) INLINE_LAMBDA { return x.begin - left + k; });
      else mix_rows([&](int64_t k) INLINE_LAMBDA { return columns[k] - left; });
    }
    for (int64_t j = 0; j < x.bin_count; ++j) {
      const Bin bin = column_bins[j];
      mix(
          weights + bin.weights, bin.taps, [&](int64_t tap) INLINE_LAMBDA { return mixed + bin.first + tap; },
          [&](int64_t i) INLINE_LAMBDA { return i * x.cell_count; }, count, results + top * x.bin_count + j,
          x.bin_count);
    }
  }
}

// One group of pieces, for one block of channels.
template <class T, int Lanes> struct Job {
  using R = Real<T>;
  using C = Cell<T, Lanes>;

  const Call& call;
  const Plan<R>& plan;
  const Group& group;
  int64_t channel;
  C *results, *mixed, *table;
  BinWriter& writer;
  Planes<T> planes = call.input.planes<T>(group.pieces->image, channel, call.geometry.channels);

  void run() const {
    int64_t loaded = group.top;
    for (const Piece* piece = group.pieces; piece < group.pieces + group.count; ++piece) {
      if (piece->is_empty() || !group.has_table) {
        pool_without_table(*piece);
      } else {
        // Rows are loaded as late as possible, to be still in the cache when they are read.
        for (loaded = max(loaded, piece->y.end - group.held_rows); loaded < piece->y.end; ++loaded)
          load_cells<T, Lanes>(planes, loaded, group.left, group.width(),
                               table + (loaded - group.top) % group.held_rows * group.width());
        pool_piece(plan, group, *piece, table, mixed, results, writer);
      }
      if (piece->y.drops || piece->x.drops) add_dropped_samples(*piece);
      write(*piece);
    }
  }

 private:
  INLINE void for_bins(const Piece& piece, auto body) const {
    C* result = results;
    for (int64_t i = 0; i < piece.y.bin_count; ++i)
      for (int64_t j = 0; j < piece.x.bin_count; ++j)
        body(plan.bins[piece.y.bins + i], plan.bins[piece.x.bins + j], *result++);
  }

  void pool_without_table(const Piece& piece) const {
    for_bins(piece, [&, planes = planes](const Bin y, const Bin x, C& result) INLINE_LAMBDA {
      const int32_t *rows = plan.cells + piece.y.cells + y.first, *columns = plan.cells + piece.x.cells + x.first;
      C sum{};
      for (int64_t t = 0; t < y.taps; ++t) {
        C across{};
        for (int64_t u = 0; u < x.taps; ++u) {
          R weight = plan.weights[x.weights + u];
          if constexpr (Lanes > 1) across += weight * planes.cell(rows[t], columns[u]);
          else
            across +=
                weight * load<1>(planes.first + rows[t] * planes.row_stride + columns[u] * planes.column_stride)[0];
        }
        sum += plan.weights[y.weights + t] * across;
      }
      result = sum;
    });
  }

  // torchvision gives them the map's first cell with a weight of 0, so a NaN there reaches their bins.
  void add_dropped_samples(const Piece& piece) const {
    C corner;
    load_cells<T, Lanes>(planes, 0, 0, 1, &corner);
    for_bins(piece, [&](const Bin y, const Bin x, C& result) {
      if (y.drops || x.drops) result += R(0) * corner;
    });
  }

  void write(const Piece& piece) const {
    const Geometry& g = call.geometry;
    int64_t plane = g.pooled_height * g.pooled_width;
    T* to = (T*)call.output + (g.row_of(piece.box) * g.channels + channel) * plane + piece.first_row * g.pooled_width;
    writer.write<Lanes>((const R*)results, piece.y.bin_count * g.pooled_width, min<int64_t>(Lanes, planes.lanes), to,
                        plane);
  }
};

template <class T, int Lanes> int64_t roi_align(const Call& call) {
  using C = Cell<T, Lanes>;
  const Geometry& g = call.geometry;
  int64_t blocks = ceil_div(g.channels, Lanes), outputs = g.boxes * g.channels * g.pooled_height * g.pooled_width;
  if (!outputs) return kOk;
  Threads threads =
      call.threads.for_work(g.boxes * g.channels * max(g.pooled_height * g.pooled_width, g.height * g.width / 256));
  fault_in(threads, call.output, g.new_elements() * sizeof(T));
  bool streamed = Lanes > 1 && outputs * int64_t(sizeof(T)) >= kStreamedOutput;

  Cut cut(g, threads.count, blocks);
  Plan<Real<T>> plan(g, call.sampling, cut);
  Groups<Piece> groups;
  for (int64_t first = 0; first < cut.piece_count; first += plan.pieces.count) {
    if (!plan.make(first, [](int64_t box) { return box; }) ||
        !groups.make(plan.pieces, plan.pieces.count, cut, kTableBytes / sizeof(C)))
      return kOutOfMemory;
    int64_t bins = cut.rows_per_piece * g.pooled_width, mixed = kStripBytes / sizeof(C), table = 0;
    for (const Group& group : groups) {
      if (!group.has_table) continue;
      sort_pieces(group.pieces, group.count, [](const Piece& p) { return p.y.end; });
      table = max(table, group.held_rows * group.width());
      for (int64_t i = 0; i < group.count; ++i)
        if (!group.pieces[i].is_empty()) mixed = max(mixed, group.pieces[i].x.cell_count);
    }
    int64_t jobs = blocks * groups.count(), team = min(threads.count, jobs);
    Scratch<C> scratch;
    Scratch<char> stages;
    if (!scratch.allocate(team, bins + mixed + table) ||
        (streamed && !stages.allocate(team, BinWriter::room_for(bins * sizeof(C)))))
      return kOutOfMemory;
    threads.each(jobs, [&](int64_t job, int64_t thread) {
      C* own = scratch.of(thread);
      BinWriter writer(streamed ? stages.of(thread) : nullptr);
      Job<T, Lanes>{.call = call,
                    .plan = plan,
                    .group = groups[job % groups.count()],
                    .channel = job / groups.count() * Lanes,
                    .results = own,
                    .mixed = own + bins,
                    .table = own + bins + mixed,
                    .writer = writer}
          .run();
    });
  }
  return kOk;
}

}  // namespace

EXPORT int64_t dml_roi_align(const Call* call) {
  return with_float_type(call->dtype, [&]<class T> {
    if (int64_t bad = check_boxes<Real<T>>(call->geometry)) return bad;
    return call->geometry.channels < kFewChannels ? roi_align<T, 1>(*call) : roi_align<T, kLanes>(*call);
  });
}
