// Cuts boxes into pieces, and groups those by the part of the map that they read.
#pragma once

#include "roi_boxes.h"

constexpr int64_t kTableBytes = 16 << 20;
constexpr int64_t kPlanBytes = 16 << 20;  // more boxes than this describes are taken in rounds

// A piece is some rows of bins of one box: all of them, unless the box is huge or threads would stand idle.
struct Cut {
  int64_t least_groups, rows_per_piece, pieces_per_box, piece_count;

  // Each group of pieces makes a job for each of `blocks` of channels.
  Cut(const Geometry& g, int64_t threads, int64_t blocks)
      : least_groups(ceil_div(threads, blocks)),
        rows_per_piece(
            min(ceil_div(g.pooled_height, ceil_div(least_groups, g.boxes)), ceil_div(kBinsPerPiece, g.pooled_width))),
        pieces_per_box(ceil_div(g.pooled_height, rows_per_piece)),
        piece_count(g.boxes * pieces_per_box) {}

  static constexpr int64_t kBinsPerPiece = 1024;
};

// Pieces that share one channel-interleaved copy of a window of the map, the table.
template <class Piece> struct GroupOf {
  Piece* pieces;
  int64_t count, top, bottom, left, right;
  int64_t held_rows;  // the table is a ring of so many rows
  bool has_table;     // if not, there is one piece, which reads the map itself

  int64_t width() const { return right - left; }
  int64_t cells() const { return (bottom - top) * width(); }
};

template <class Piece, class Key> void sort_pieces(Piece* pieces, int64_t count, Key) {
  qsort(pieces, count, sizeof(Piece), [](const void* a, const void* b) {
    int64_t left = Key{}(*(const Piece*)a), right = Key{}(*(const Piece*)b);
    return (left > right) - (left < right);
  });
}

// A Piece has an `image`, sides `y` and `x` that cover the cells from `begin` to `end`, and a `cost_without_table()`
// in cells copied.
template <class Piece> class Groups {
 public:
  using Group = GroupOf<Piece>;

  [[nodiscard]] bool make(Piece* pieces, int64_t count, const Cut& cut, int64_t most_cells) {
    if (!groups_.allocate(count)) return false;
    count_ = 0, most_pieces_ = ceil_div(count, cut.least_groups), most_cells_ = most_cells;
    sort_pieces(pieces, count, [](const Piece& p) { return p.image << 32 | (p.y.begin + int64_t(p.y.end)); });
    for (int64_t begin = 0, end = 0; begin < count; begin = end) {
      while (end < count && pieces[end].image == pieces[begin].image) ++end;
      divide(pieces + begin, end - begin);
    }
    return true;
  }

  int64_t count() const { return count_; }
  Group* begin() const { return groups_; }
  Group* end() const { return groups_ + count_; }
  Group& operator[](int64_t index) const { return groups_[index]; }

 private:
  // Halves the pieces, top from bottom, until copying their common window beats serving each alone.
  void divide(Piece* pieces, int64_t count) {
    Group group{pieces, count, INT64_MAX, 0, INT64_MAX, 0, 1};
    int64_t apart = 0;
    for (Piece* p = pieces; p < pieces + count; ++p) {
      if (!p->y.end || !p->x.end) continue;
      group.top = min<int64_t>(group.top, p->y.begin), group.bottom = max<int64_t>(group.bottom, p->y.end);
      group.left = min<int64_t>(group.left, p->x.begin), group.right = max<int64_t>(group.right, p->x.end);
      int64_t rows = p->y.end - p->y.begin, columns = p->x.end - p->x.begin;
      group.held_rows = max(group.held_rows, rows);
      apart += min(rows * (columns + 16), p->cost_without_table());  // rows end in part-used cache lines
    }
    if (!apart) group.top = group.left = 0;
    group.has_table = group.cells() <= min(most_cells_, apart);
    if (count > 1 && (count > most_pieces_ || !group.has_table)) {
      divide(pieces, count / 2);
      return divide(pieces + count / 2, count - count / 2);
    }
    groups_[count_++] = group;
  }

  Array<Group> groups_;
  int64_t count_, most_pieces_, most_cells_;
};
