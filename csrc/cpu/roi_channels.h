// Between planes of one channel, and cells that hold several channels side by side.
#pragma once

#include "vector.h"

constexpr int64_t kLanes = 16;  // channels in a cell

// Up to kLanes channels of one image.
template <class T> struct Planes {
  const T* first;
  int64_t lanes, channel_stride, row_stride, column_stride;

  // Spare lanes repeat the last channel.
  INLINE Vec<Real<T>, kLanes> cell(int64_t y, int64_t x) const {
    const T* from = first + y * row_stride + x * column_stride;
    if (channel_stride == 1 && lanes == kLanes) return load<kLanes>(from);
    Vec<Real<T>, kLanes> value;
#pragma GCC unroll 16
    for (int64_t lane = 0; lane < kLanes; ++lane)
      value[lane] = load<1>(from + min(lane, lanes - 1) * channel_stride)[0];
    return value;
  }

  // Reads `count` cells along a row. put<N>(i, lane, value) receives N lanes of the i-th, perhaps twice.
  INLINE void interleave(int64_t y, int64_t x, int64_t count, auto put) const {
    if (column_stride != 1 || count < 8) {
      const Planes planes = *this;  // which no store can change
      for (int64_t i = 0; i < count; ++i) put.template operator()<kLanes>(i, 0, planes.cell(y, x + i));
      return;
    }
    for (int64_t lane = 0; lane < kLanes; lane += 8) {
      const T* rows[8];
      for (int i = 0; i < 8; ++i) rows[i] = first + min(lane + i, lanes - 1) * channel_stride + y * row_stride + x;
      for (int64_t next = 0; next < count; next += 8) {
        int64_t at = min(next, count - 8);
        // Sixteen short runs a plane apart are more than the hardware's prefetcher follows.
        if (next % 16 == 0)
          for (const T* row : rows) __builtin_prefetch((const void*)(uintptr_t(row + at) + 512));
        transpose([&](int i, int j) INLINE_LAMBDA { return load<4>(rows[i] + at + j); },
                  [&](int j, auto column) INLINE_LAMBDA { put.template operator()<8>(at + j, lane, column); });
      }
    }
  }
};

// The input, [images, channels, height, width].
struct Features {
  const void* data;
  int64_t image_stride, channel_stride, row_stride, column_stride;

  template <class T> Planes<T> planes(int64_t image, int64_t first_channel, int64_t channels) const {
    return {(const T*)data + image * image_stride + first_channel * channel_stride,
            min(kLanes, channels - first_channel), channel_stride, row_stride, column_stride};
  }
};

// From `count` cells, Pitch apart, to a run in each of `lanes` planes.
template <int64_t Pitch, class From, class To>
void separate_channels(const From* cells, int64_t count, int64_t lanes, To* to, int64_t plane) {
  if constexpr (Pitch == 1) return convert(cells, to, count);
  auto put = [](To* at, auto value) INLINE_LAMBDA {
    if constexpr (kSame<From, To>) store_raw(at, value);
    else store<sizeof value / sizeof(From)>(at, value);
  };
  int64_t whole = count < 8 ? 0 : lanes / 8 * 8;
  for (int64_t lane = 0; lane < whole; lane += 8)
    for (int64_t next = 0; next < count; next += 8) {
      int64_t at = min(next, count - 8);
      transpose([&](int i, int j) INLINE_LAMBDA { return load_raw<4>(cells + (at + i) * Pitch + lane + j); },
                [&](int j, auto column) INLINE_LAMBDA { put(to + (lane + j) * plane + at, column); });
    }
  for (int64_t lane = whole; lane < lanes; ++lane)
    for (int64_t at = 0; at < count; ++at) put(to + lane * plane + at, load_raw<1>(cells + at * Pitch + lane));
}

constexpr int64_t kStreamedOutput = 8 << 20;  // bytes: a larger one would not stay in the cache

// Whole lines that wait to be streamed. A loop sends from a copy, which can stay in registers.
struct Backlog {
  char *to = nullptr, *end = nullptr;
  const char* from = nullptr;

  INLINE void send_line() {
    if (to != end) stream_line(to, from), to += kLine, from += kLine;
  }
  INLINE void send(int64_t lines) {
    Backlog rest = *this;
    while (lines-- && rest.to != rest.end) rest.send_line();
    *this = rest;
  }
};

// Writes the bins of one box after another. Given room for a stage, whole planes wait there, and bypass the
// cache a line at a time while the next box is worked out. Sent at once, they would stall the core.
class BinWriter {
 public:
  Backlog backlog;

  // A stage starts on a page: the transposes' stores are unaligned, and one across two pages is very slow.
  static int64_t room_for(int64_t bytes) { return bytes + kPage; }
  explicit BinWriter(char* room) : stage_(room ? room + -uintptr_t(room) % kPage : nullptr) {}
  BinWriter(const BinWriter&) = delete;
  ~BinWriter() {
    flush();
    if (stage_) finish_streaming();
  }

  // As separate_channels.
  template <int64_t Pitch, class From, class To>
  void write(const From* cells, int64_t count, int64_t lanes, To* to, int64_t plane) {
    if (!stage_ || count != plane) return separate_channels<Pitch>(cells, count, lanes, to, plane);
    flush();
    separate_channels<Pitch>(cells, count, lanes, (To*)stage_, plane);
    to_ = (char*)to, size_ = lanes * plane * sizeof(To);
    head_ = min<int64_t>(-uintptr_t(to) % kLine, size_), tail_ = (size_ - head_) % kLine;
    backlog = {to_ + head_, to_ + size_ - tail_, stage_ + head_};
    // Lines that other boxes share must go through the cache.
    if (head_) __builtin_prefetch(to_);
    if (tail_) __builtin_prefetch(backlog.end);
  }

 private:
  static constexpr int64_t kPage = 4096;

  void flush() {
    backlog.send(INT64_MAX);
    if (head_) memcpy(to_, stage_, head_);
    if (tail_) memcpy(backlog.end, stage_ + size_ - tail_, tail_);
  }

  char *stage_, *to_ = nullptr;
  int64_t size_ = 0, head_ = 0, tail_ = 0;  // in bytes
};

// Threads write all over the output, so they would race to fault in, and each clear, the same pages.
inline void fault_in(Threads threads, void* memory, int64_t bytes) {
  if (bytes < kHugePage) return;
  prefer_huge_pages(memory, bytes);
  int64_t before = uintptr_t(memory) % kHugePage;
  threads.each(ceil_div(before + bytes, kHugePage), [=](int64_t page, int64_t) {
    char* last = (char*)memory + min((page + 1) * kHugePage - before, bytes) - 1;
    if (is_recycled(last)) return;
#ifdef __linux__
    // The ends of an output have small pages, which one call maps faster than a fault for each.
    constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which is newer than our glibc
    uintptr_t first = (uintptr_t(memory) + max<int64_t>(page * kHugePage - before, 0)) & ~uintptr_t{4095};
    madvise((void*)first, uintptr_t(last) + 1 - first, kPopulateWrite);
#endif
    *(volatile char*)last = 0;
  });
}
