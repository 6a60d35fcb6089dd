// Turns boxes into torchvision's bins, and groups them by the part of the map that they read.
#pragma once

#include "support.h"

constexpr int64_t kLanes = 16;  // channels pooled at once

struct Geometry {
  const void* rois;  // [boxes, 5], in the type that the features are computed in
  double spatial_scale;
  int64_t boxes, images, channels, height, width, pooled_height, pooled_width;
};

// torchvision truncates the batch index.
template <class R> bool names_an_image(R index, int64_t images) { return index > -1 && double(index) < images; }

// The first bad box's row plus one, or kOk.
template <class R> int64_t check_boxes(const Geometry& geometry) {
  for (int64_t row = 0; row < geometry.boxes; ++row) {
    const R* roi = (const R*)geometry.rois + 5 * row;
    bool good = names_an_image(roi[0], geometry.images);
    for (int i = 1; i < 5; ++i) good &= __builtin_fabs(roi[i] * R(geometry.spatial_scale)) <= 1 << 30;
    if (!good) return row + 1;
  }
  return kOk;
}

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

// Some rows of bins of one box: all of them, unless the box is huge or threads would stand idle.
struct Piece {
  int64_t box, image, first_row;
  Side y, x;
};

// Pieces that share one channel-interleaved copy of a window of the map.
struct Group {
  Piece* pieces;
  int64_t count, top, bottom, left, right;
  int64_t held_rows;  // the table is a ring of so many rows

  int64_t width() const { return right - left; }
  int64_t cells() const { return (bottom - top) * width(); }
};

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
  Array<Group> groups;
  int64_t group_count, rows_per_piece, table_cells;
  bool has_second_table;

  // A window of more than most_cells holds one piece, which is pooled without a table.
  Plan(const Geometry& geometry, int64_t threads, int64_t most_cells) : geometry_(geometry), most_cells_(most_cells) {
    least_groups_ = ceil_div(threads, ceil_div(geometry.channels, kLanes));
    rows_per_piece = min(ceil_div(geometry.pooled_height, ceil_div(least_groups_, geometry.boxes)),
                         ceil_div(kBinsPerPiece, geometry.pooled_width));
  }

  int64_t piece_count() const { return geometry_.boxes * pieces_per_box(); }
  int64_t pieces_per_round() const {
    return kPlanBytes / (sizeof(Piece) + sizeof(Group) + bins_per_piece() * sizeof(Bin));
  }

  // Plans `count` pieces from `first`.
  template <class R> [[nodiscard]] bool make(int64_t first, int64_t count) {
    if (!pieces_.allocate(count) || !groups.allocate(count) || !bins_.allocate(count * bins_per_piece())) return false;
    const Geometry& g = geometry_;
    for (int64_t i = 0; i < count; ++i) {
      int64_t box = (first + i) / pieces_per_box(), row = (first + i) % pieces_per_box() * rows_per_piece;
      const R* roi = (const R*)g.rois + 5 * box;
      Bin* bins = bins_ + i * bins_per_piece();
      // Clamped, in case another thread has rewritten the boxes since they were checked.
      pieces_[i] = {box, clamp<int64_t>(roi[0], 0, g.images - 1), row,
                    place_bins<R>(roi[2], roi[4], g.spatial_scale, g.pooled_height, row,
                                  min(row + rows_per_piece, g.pooled_height), g.height, bins + g.pooled_width),
                    place_bins<R>(roi[1], roi[3], g.spatial_scale, g.pooled_width, 0, g.pooled_width, g.width, bins)};
    }
    sort(pieces_, count, [](const Piece& p) { return p.image << 32 | (p.y.begin + int64_t(p.y.end)); });
    group_count = table_cells = has_second_table = 0;
    most_pieces_ = ceil_div(count, least_groups_);
    for (int64_t begin = 0, end = 0; begin < count; begin = end) {
      while (end < count && pieces_[end].image == pieces_[begin].image) ++end;
      divide(pieces_ + begin, end - begin);
    }
    return true;
  }

  bool has_table(const Group& group) const { return group.cells() <= most_cells_; }

 private:
  static constexpr int64_t kBinsPerPiece = 1024, kPlanBytes = 16 << 20;
  static constexpr int kMostLevels = 6;

  int64_t pieces_per_box() const { return ceil_div(geometry_.pooled_height, rows_per_piece); }
  int64_t bins_per_piece() const { return rows_per_piece + geometry_.pooled_width; }

  template <class Key> static void sort(Piece* pieces, int64_t count, Key) {
    qsort(pieces, count, sizeof(Piece), [](const void* a, const void* b) {
      int64_t left = Key{}(*(const Piece*)a), right = Key{}(*(const Piece*)b);
      return (left > right) - (left < right);
    });
  }

  // Halves the pieces, top from bottom, until copying their common window beats copying each one's.
  void divide(Piece* pieces, int64_t count) {
    Group group{pieces, count, geometry_.height, 0, geometry_.width, 0, 1};
    int64_t apart = 0;
    for (Piece* p = pieces; p < pieces + count; ++p) {
      if (!p->y.end || !p->x.end) continue;
      group.top = min<int64_t>(group.top, p->y.begin), group.bottom = max<int64_t>(group.bottom, p->y.end);
      group.left = min<int64_t>(group.left, p->x.begin), group.right = max<int64_t>(group.right, p->x.end);
      group.held_rows = max<int64_t>(group.held_rows, p->y.end - p->y.begin);
      apart +=
          int64_t(p->y.end - p->y.begin) * (p->x.end - p->x.begin + int64_t{16});  // rows end in part-used cache lines
    }
    if (!apart) group.top = group.left = 0;
    if (count > 1 && (count > most_pieces_ || !has_table(group) || group.cells() > apart)) {
      divide(pieces, count / 2);
      return divide(pieces + count / 2, count - count / 2);
    }
    if (has_table(group)) choose_taps(group);
    groups[group_count++] = group;
    table_cells = max(table_cells, min(group.held_rows * group.width(), most_cells_));
  }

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
    sort(group.pieces, group.count,
         [](const Piece& p) { return int64_t(p.x.level * kMostLevels + p.y.level) << 32 | p.y.end; });
  }

  const Geometry& geometry_;
  int64_t most_cells_, least_groups_, most_pieces_;
  Array<Piece> pieces_;
  Array<Bin> bins_;
};
