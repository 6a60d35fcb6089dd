// roi_pool, 16 channels at a time.
//
// A window of the map is copied into a table whose cells hold those channels side by side, so that
// one vector maximum serves them all. Where boxes overlap enough, the table is widened to hold the
// maxima of 2^i x 2^j cells, and a bin of any size takes a few reads.
#include <float.h>

#include "roi_channels.h"
#include "roi_pool_plan.h"

namespace {

using namespace pool;

struct Call {
  Threads threads;
  Dtype dtype;
  Geometry geometry;
  Features input;
  void* output;
  uint32_t* indices;  // null unless wanted
};

constexpr uint32_t kNoIndex = -1;
using Indices = Vec<uint32_t, kLanes>;

template <class R, bool Indexed> struct Cell {
  static constexpr bool kIndexed = false;
  Vec<R, kLanes> value;

  INLINE static Cell filled(R value) { return {splat<kLanes>(value)}; }
  INLINE void take_later(const Cell& other) { value = max(other.value, value); }
  INLINE void take(const Cell& other) { take_later(other); }
};

template <class R> struct Cell<R, true> {
  static constexpr bool kIndexed = true;
  Vec<R, kLanes> value;
  Indices index;

  INLINE static Cell filled(R value) { return {splat<kLanes>(value), splat<kLanes>(kNoIndex)}; }
  // The first maximum wins. `other` is known to come later in the map.
  INLINE void take_later(const Cell& other) {
    index = __builtin_convertvector(other.value > value, Vec<int32_t, kLanes>) != 0 ? other.index : index;
    value = max(other.value, value);
  }
  // A loser's index becomes kNoIndex, the largest there is.
  INLINE void take(const Cell& other) {
    index = min(index | __builtin_convertvector(other.value > value, Indices),
                other.index | __builtin_convertvector(value > other.value, Indices));
    value = max(other.value, value);
  }
};

// Each cell becomes the maximum of itself and the one `shift` further on.
// Not inlined: knowing that from == to, the compiler would use masked stores, which are slow on AMD.
template <class C> __attribute__((noinline)) void widen(const C* from, C* to, int64_t cells, int64_t shift) {
  for (int64_t i = 0; i < cells - shift; ++i) {
    C cell = from[i];
    cell.take_later(from[i + shift]);
    to[i] = cell;
  }
}

struct Writers {
  BinWriter values, indices;
};

// A count of 0 taps stands for the piece's own.
template <int TapsY, int TapsX, class C>
void pool_bins(const C* table, const Group& group, const Piece& piece, C* results, Writers& writers) {
  const Side y = piece.y, x = piece.x;
  const int width = group.width(), ring = group.held_rows * width;
  auto tap = [](Bin bin, int t, int taps, int step) INLINE_LAMBDA {
    return t == taps - 1 ? bin.last : t == 0 ? bin.first : min(bin.first + t * step, bin.last);
  };
  int taps_y = TapsY ? TapsY : y.taps, taps_x = TapsX ? TapsX : x.taps, step_y = width << y.level,
      step_x = 1 << x.level;
  Backlog values = writers.values.backlog;
  for (int i = 0; i < y.count; ++i) {
    Bin rows = y.bins[i];
    for (int j = 0; j < x.count; ++j, ++results) {
      if constexpr (!C::kIndexed) values.send_line();  // with indices, sending both at once measures faster
      Bin columns = x.bins[j];
      if ((rows.first | columns.first) < 0) {
        *results = C::filled(0);
        continue;
      }
      auto row_maximum = [&](int t) INLINE_LAMBDA {
        int offset = tap(rows, t, taps_y, step_y);
        const C* row = table + (offset < ring ? offset : offset - ring);
        C best = row[columns.first];
        for (int u = 1; u < taps_x; ++u) best.take(row[tap(columns, u, taps_x, step_x)]);
        return best;
      };
      C best = row_maximum(0);
      for (int t = 1; t < taps_y; ++t) best.take_later(row_maximum(t));
      *results = best;
    }
  }
  writers.values.backlog = values;
}

template <class C>
void pool_piece(const C* table, const Group& group, const Piece& piece, C* results, Writers& writers) {
  // Wider bins have the same kernel for any height.
  static constexpr decltype(&pool_bins<0, 0, C>) kernels[4][6] = {
      {pool_bins<1, 1>, pool_bins<1, 2>, pool_bins<1, 3>, pool_bins<0, 4>, pool_bins<0, 5>, pool_bins<0, 0>},
      {pool_bins<2, 1>, pool_bins<2, 2>, pool_bins<2, 3>, pool_bins<0, 4>, pool_bins<0, 5>, pool_bins<0, 0>},
      {pool_bins<3, 1>, pool_bins<3, 2>, pool_bins<3, 3>, pool_bins<0, 4>, pool_bins<0, 5>, pool_bins<0, 0>},
      {pool_bins<0, 1>, pool_bins<0, 2>, pool_bins<0, 3>, pool_bins<0, 4>, pool_bins<0, 5>, pool_bins<0, 0>}};
  kernels[min(piece.y.taps, 4) - 1][min(piece.x.taps, 6) - 1](table, group, piece, results, writers);
}

// One group of pieces, for one block of channels.
template <class T, bool Indexed> struct Job {
  using R = Real<T>;
  using C = Cell<R, Indexed>;

  const Call& call;
  const Group& group;
  int64_t channel;
  C* results;
  Writers& writers;
  Planes<T> planes = call.input.planes<T>(group.pieces->image, channel, call.geometry.channels);

  // `table` has room for a second table at `second`.
  void pool(C* table, C* second) const {
    int64_t width = group.width(), loaded = group.top;
    auto load_until = [&](int64_t bottom) {
      for (loaded = max(loaded, bottom - group.held_rows); loaded < bottom; ++loaded)
        load_cells(loaded, group.left, width, table + (loaded - group.top) % group.held_rows * width);
    };
    int level_x = 0, level_y = 0;
    for (const Piece* piece = group.pieces; piece < group.pieces + group.count; ++piece) {
      // Rows are loaded as late as possible, to be still in the cache when they are read.
      load_until(piece->x.level || piece->y.level ? group.bottom : min<int64_t>(piece->y.end, group.bottom));
      for (; level_x < piece->x.level; ++level_x, level_y = 0) widen(table, table, group.cells(), 1 << level_x);
      for (; level_y < piece->y.level; ++level_y)
        widen(level_y ? second : table, second, group.cells(), width << level_y);
      pool_piece(level_y ? second : table, group, *piece, results, writers);
      write(*piece);
    }
  }

  // For a piece whose window no table would hold: each bin is read through `run`, a few cells at a time.
  void pool_without_table(C* run) const {
    constexpr int64_t kRun = 256;
    const Piece& piece = *group.pieces;
    C* best = results;
    for (const Bin* rows = piece.y.bins; rows < piece.y.bins + piece.y.count; ++rows)
      for (const Bin* columns = piece.x.bins; columns < piece.x.bins + piece.x.count; ++columns, ++best) {
        bool empty = (rows->first | columns->first) < 0;
        *best = C::filled(empty ? 0 : -FLT_MAX);
        for (int64_t y = rows->first; !empty && y < rows->last; ++y)
          for (int64_t x = columns->first; x < columns->last; x += kRun) {
            int64_t count = min(kRun, columns->last - x);
            load_cells(y, x, count, run);
            for (int64_t i = 0; i < count; ++i) best->take_later(run[i]);
          }
      }
    write(piece);
  }

 private:
  void load_cells(int64_t y, int64_t x, int64_t count, C* cells) const {
    const uint32_t first_index = y * call.geometry.width + x;
    // As in torchvision, only a value above -FLT_MAX can win: never NaN.
    planes.interleave(y, x, count, [=]<int N>(int64_t i, int64_t lane, Vec<R, N> value) INLINE_LAMBDA {
      auto floor = splat<N>(R(-FLT_MAX));
      store_raw((R*)&cells[i].value + lane, max(value, floor));
      if constexpr (Indexed)
        store_raw((uint32_t*)&cells[i].index + lane,
                  uint32_t(first_index + i) | ~__builtin_convertvector(value > floor, Vec<uint32_t, N>));
    });
  }

  void write(const Piece& piece) const {
    const Geometry& g = call.geometry;
    int64_t plane = g.pooled_height * g.pooled_width, bins = piece.y.count * g.pooled_width;
    int64_t offset = (g.row_of(piece.box) * g.channels + channel) * plane + piece.first_row * g.pooled_width;
    writers.values.write<sizeof(C) / sizeof(R)>((const R*)&results->value, bins, planes.lanes, (T*)call.output + offset,
                                                plane);
    if constexpr (Indexed)
      writers.indices.write<sizeof(C) / sizeof(uint32_t)>((const uint32_t*)&results->index, bins, planes.lanes,
                                                          call.indices + offset, plane);
  }
};

template <class T, bool Indexed> int64_t roi_pool(const Call& call) {
  using C = typename Job<T, Indexed>::C;
  const Geometry& g = call.geometry;
  int64_t blocks = ceil_div(g.channels, kLanes), outputs = g.boxes * g.channels * g.pooled_height * g.pooled_width;
  if (!outputs) return kOk;
  Threads threads =
      call.threads.for_work(g.boxes * g.channels * max(g.pooled_height * g.pooled_width, g.height * g.width / 256));
  fault_in(threads, call.output, g.new_elements() * sizeof(T));
  if (Indexed) fault_in(threads, call.indices, g.new_elements() * sizeof(uint32_t));
  bool streamed = outputs * int64_t(sizeof(T)) >= kStreamedOutput;

  Cut cut(g, threads.count, blocks);
  Plan plan(g, cut, kTableBytes / sizeof(C));
  for (int64_t first = 0; first < cut.piece_count; first += plan.pieces_per_round()) {
    if (!plan.make<Real<T>>(first, min(plan.pieces_per_round(), cut.piece_count - first))) return kOutOfMemory;
    int64_t bins = cut.rows_per_piece * g.pooled_width, jobs = blocks * plan.groups.count();
    int64_t cells = bins + plan.table_cells * (1 + plan.has_second_table), team = min(threads.count, jobs);
    int64_t stage = BinWriter::room_for(bins * kLanes * sizeof(Real<T>));
    Scratch<C> scratch;
    Scratch<char> stages;
    if (!scratch.allocate(team, cells) || (streamed && !stages.allocate(team, 2 * stage))) return kOutOfMemory;
    threads.each(jobs, [&](int64_t index, int64_t thread) {
      int64_t channel = index / plan.groups.count() * kLanes;
      C *results = scratch.of(thread), *table = results + bins;
      Writers writers{BinWriter(streamed ? stages.of(thread) : nullptr),
                      BinWriter(streamed ? stages.of(thread) + stage : nullptr)};
      Job<T, Indexed> job{call, plan.groups[index % plan.groups.count()], channel, results, writers};
      if (job.group.has_table) job.pool(table, table + plan.table_cells);
      else job.pool_without_table(table);
    });
  }
  return kOk;
}

}  // namespace

EXPORT int64_t dml_roi_pool(const Call* call) {
  return with_float_type(call->dtype, [&]<class T> {
    if (int64_t bad = check_boxes<Real<T>>(call->geometry)) return bad;
    return call->indices ? roi_pool<T, true>(*call) : roi_pool<T, false>(*call);
  });
}
