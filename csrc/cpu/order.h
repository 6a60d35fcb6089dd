// Sorting and searching.
#pragma once

#include "support.h"

// The first i in [begin, end) that passes the test, or `end`. All that follow it must pass too.
INLINE int64_t first_where(int64_t begin, int64_t end, auto test) {
  while (begin < end) {
    int64_t middle = begin + (end - begin) / 2;
    if (test(middle)) end = middle;
    else begin = middle + 1;
  }
  return begin;
}

// The indices below a count, in the order of their keys. Equal keys keep their order.
class Order {
 public:
  struct Entry {
    uint64_t key;
    int64_t index;
  };

  [[nodiscard]] bool make(int64_t count, auto key_of) {
    if (!entries_.allocate(2 * count)) return false;
    count_ = count, sorted_ = entries_;
    uint64_t varying = 0;
    for (int64_t i = 0; i < count; ++i) sorted_[i] = {uint64_t(key_of(i)), i}, varying |= sorted_[i].key ^ sorted_->key;
    while (varying) {
      int shift = __builtin_ctzll(varying);
      sort_by_byte(shift);
      varying &= ~(uint64_t{255} << shift);
    }
    return true;
  }

  const Entry& operator[](int64_t place) const { return sorted_[place]; }
  int64_t count_below(uint64_t key) const {
    return first_where(0, count_, [&](int64_t place) { return sorted_[place].key >= key; });
  }

 private:
  void sort_by_byte(int shift) {
    Entry *from = sorted_, *to = from == entries_ ? from + count_ : from - count_;
    int64_t places[257] = {}, count = count_;
    for (int64_t i = 0; i < count; ++i) ++places[(from[i].key >> shift & 255) + 1];
    for (int byte = 1; byte < 256; ++byte) places[byte] += places[byte - 1];
    for (int64_t i = 0; i < count; ++i) to[places[from[i].key >> shift & 255]++] = from[i];
    sorted_ = to;
  }

  Array<Entry> entries_;
  Entry* sorted_;
  int64_t count_;
};
