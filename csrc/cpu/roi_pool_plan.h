// Turns boxes into torchvision's bins, and chooses the tables of maxima that they read.
#pragma once

#include "roi_groups.h"

namespace pool {

// A bin along one axis. First its cells [first, last); once its group is known, the offsets in the
// group's table of its first and last tap. `first` is negative if it is empty.
struct Bin {
  int32_t first, last;
};

// A piece along one axis. Its bins are read as `taps` runs of 2^level cells, which may overlap.
struct Side {
  Bin* bins;
  int32_t count, begin, end, shortest, longest, level, taps;

  int level_within(int limit) const { return min(limit, 31 - __builtin_clz(shortest)); }
  int64_t reads(int limit) const { return int64_t(count) * (((longest - 1) >> level_within(limit)) + 1); }
};

struct Piece {
  int64_t box, image, first_row;
  Side y, x;

  int64_t cost_without_table() const { return INT64_MAX; }  // it reads every cell
};

using Group = GroupOf<Piece>;

template <class R>
Side place_bins(R low, R high, R scale, int64_t pooled, int64_t from, int64_t to, int64_t size, Bin* bins) {
  auto round = [](R value) { return (int64_t(2 * value) + (value < 0 ? -1 : 1)) / 2; };  // halves away from zero
  int64_t start = round(low * scale);
  R bin_size = R(max<int64_t>(round(high * scale) - start + 1, 1)) / R(pooled);
  Side side{.bins = bins, .count = int32_t(to - from), .begin = -1, .shortest = INT32_MAX};
  for (int64_t i = from; i < to; ++i) {
    R edge = R(i + 1) * bin_size;
    int32_t first = clamp<int64_t>(start + int64_t(R(i) * bin_size), 0, size);
    int32_t last = clamp<int64_t>(start + int64_t(edge) + (R(int64_t(edge)) < edge), 0, size);
    *bins++ = {first < last ? first : -1, last};
    if (first >= last) continue;
    if (side.begin < 0) side.begin = first;
    side.end = last, side.shortest = min(side.shortest, last - first), side.longest = max(side.longest, last - first);
  }
  if (side.begin < 0) side.begin = 0, side.shortest = side.longest = 1;
  return side;
}

class Plan {
 public:
  Groups<Piece> groups;
  int64_t table_cells;
  bool has_second_table;

  // A window of more than most_cells holds one piece, which is pooled without a table.
  Plan(const Geometry& geometry, const Cut& cut, int64_t most_cells)
      : geometry_(geometry), cut_(cut), most_cells_(most_cells) {}

  int64_t pieces_per_round() const {
    return kPlanBytes / (sizeof(Piece) + sizeof(Group) + bins_per_piece() * sizeof(Bin));
  }

  // Plans `count` pieces from `first`.
  template <class R> [[nodiscard]] bool make(int64_t first, int64_t count) {
    if (!pieces_.allocate(count) || !bins_.allocate(count * bins_per_piece())) return false;
    const Geometry& g = geometry_;
    for (int64_t i = 0; i < count; ++i) {
      int64_t box = (first + i) / cut_.pieces_per_box, row = (first + i) % cut_.pieces_per_box * cut_.rows_per_piece;
      const R* roi = (const R*)g.rois + 5 * box;
      Bin* bins = bins_ + i * bins_per_piece();
      pieces_[i] = {box, image_of<R>(g, box), row,
                    place_bins<R>(roi[2], roi[4], g.spatial_scale, g.pooled_height, row,
                                  min(row + cut_.rows_per_piece, g.pooled_height), g.height, bins + g.pooled_width),
                    place_bins<R>(roi[1], roi[3], g.spatial_scale, g.pooled_width, 0, g.pooled_width, g.width, bins)};
    }
    if (!groups.make(pieces_, count, cut_, most_cells_)) return false;
    table_cells = has_second_table = 0;
    for (Group& group : groups) {
      if (group.has_table) choose_taps(group);
      table_cells = max(table_cells, min(group.held_rows * group.width(), most_cells_));
    }
    return true;
  }

 private:
  static constexpr int kMostLevels = 6;

  int64_t bins_per_piece() const { return cut_.rows_per_piece + geometry_.pooled_width; }

  // Each table of wider maxima takes a pass over the window, and saves reads in every bin that uses it.
  static int64_t cost(const Group& group, int limit) {
    int64_t reads = 0;
    int tallest[kMostLevels] = {}, widest = 0;
    for (Piece* p = group.pieces; p < group.pieces + group.count; ++p) {
      int level = p->x.level_within(limit);
      reads += p->y.reads(limit) * p->x.reads(limit);
      widest = max(widest, level), tallest[level] = max(tallest[level], p->y.level_within(limit));
    }
    int64_t passes = widest;
    for (int levels : tallest) passes += levels;
    return reads + 2 * passes * group.cells();
  }

  void choose_taps(Group& group) {
    int limit = 0;
    for (int64_t least = cost(group, 0), next; limit + 1 < kMostLevels && (next = cost(group, limit + 1)) < least;
         ++limit)
      least = next;
    has_second_table |= limit > 0;
    // Widening takes the whole window. Without it, the tallest piece's rows are enough, and stay in the cache.
    if (limit > 0) group.held_rows = max(group.held_rows, group.bottom - group.top);
    auto settle = [&](Side& side, int64_t origin, int64_t stride) {
      side.level = side.level_within(limit), side.taps = side.reads(limit) / side.count;
      for (Bin* bin = side.bins; bin < side.bins + side.count; ++bin)
        if (bin->first >= 0)
          *bin = {int32_t((bin->first - origin) * stride), int32_t((bin->last - (1 << side.level) - origin) * stride)};
    };
    for (Piece* p = group.pieces; p < group.pieces + group.count; ++p)
      settle(p->y, p->y.begin - (p->y.begin - group.top) % group.held_rows, group.width()), settle(p->x, group.left, 1);
    sort_pieces(group.pieces, group.count,
                [](const Piece& p) { return int64_t(p.x.level * kMostLevels + p.y.level) << 32 | p.y.end; });
  }

  const Geometry& geometry_;
  const Cut& cut_;
  int64_t most_cells_;
  Array<Piece> pieces_;
  Array<Bin> bins_;
};

}  // namespace pool
