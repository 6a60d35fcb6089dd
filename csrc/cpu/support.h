// Memory and threads for the kernels. The core links no C++ runtime, so nothing here throws.
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "../export.h"

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))

// What an entry point returns. From a roi kernel, a positive value is a bad box's row, plus one.
enum : int64_t { kOk = 0, kOutOfMemory = -1 };

template <class T> INLINE T min(T a, T b) { return a < b ? a : b; }
// Also on vectors. A NaN in `a` loses.
template <class T> INLINE T max(T a, T b) { return a > b ? a : b; }
template <class T> INLINE T clamp(T value, T low, T high) { return min(max(value, low), high); }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// For runs that are too short, or too many, for the hardware's prefetcher.
template <class T> INLINE void prefetch(const T* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(from + i);
}

constexpr int64_t kHugePage = 2 << 20;

// With 4 KB pages, faulting in a fresh output costs several times the kernel that fills it.
inline void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  if (bytes < 2 * kHugePage) return;
  uintptr_t start = (uintptr_t(memory) + 4095) & ~uintptr_t{4095};
  madvise((void*)start, (uintptr_t(memory) + bytes - start) & ~uintptr_t{4095}, MADV_HUGEPAGE);
#endif
}

// Whether the page is known to have been used before. If not, the system clears it when it is first touched.
inline bool is_recycled([[maybe_unused]] const void* address) {
  unsigned char resident = 0;
#ifdef __linux__
  mincore((void*)(uintptr_t(address) & ~uintptr_t{4095}), 1, &resident);
#endif
  return resident & 1;
}

// An uninitialised array, aligned for any vector.
template <class T> class Array {
 public:
  Array() = default;
  Array(const Array&) = delete;
  ~Array() { free(block_); }

  [[nodiscard]] bool allocate(int64_t count) {
    free(block_);
    block_ = malloc(count * sizeof(T) + kAlignment);
    items_ = (T*)((uintptr_t(block_) + kAlignment) & ~(kAlignment - 1));
    if (block_) prefer_huge_pages(items_, count * sizeof(T));
    return block_;
  }
  operator T*() const { return items_; }

 private:
  static constexpr uintptr_t kAlignment = 128;
  void* block_ = nullptr;
  T* items_ = nullptr;
};

// An array that grows at its end.
template <class T> class List {
 public:
  int64_t count = 0;

  List() = default;
  List(const List&) = delete;
  ~List() { free(items_); }

  // Makes room for `more` past the count. The items may move.
  [[nodiscard]] bool reserve(int64_t more) {
    if (count + more <= room_) return true;
    int64_t room = max<int64_t>(2 * count + more, 256);
    T* items = (T*)realloc(items_, room * sizeof(T));
    if (items) items_ = items, room_ = room;
    return items;
  }
  int64_t bytes() const { return count * sizeof(T); }
  operator T*() const { return items_; }

 private:
  T* items_ = nullptr;
  int64_t room_ = 0;
};

// An array for each thread. They lie pages apart, or one core's prefetcher would take the lines that the next writes.
template <class T> class Scratch {
 public:
  [[nodiscard]] bool allocate(int64_t threads, int64_t count) {
    stride_ = count + ceil_div(8192, sizeof(T));
    return items_.allocate((threads - 1) * stride_ + count);
  }
  T* of(int64_t thread) const { return items_ + thread * stride_; }

 private:
  Array<T> items_;
  int64_t stride_ = 0;
};

// torch's OpenMP team, entered through its runtime's own fork function.
struct Threads {
  void* fork;
  int (*thread_number)();
  int64_t count;

  static constexpr int64_t kMost = 256;

  // Waking the team costs about as much as touching this many elements.
  Threads for_work(int64_t elements) const { return {fork, thread_number, elements < 16384 ? 1 : min(count, kMost)}; }

  // Calls body(job, thread) for each job. A thread starts on the share that torch would give it, which
  // its cache is likeliest to hold, and then helps with the others' shares.
  void each(int64_t jobs, auto body) const {
    int64_t team = min(count, jobs);
    struct alignas(64) {
      int64_t next;
    } runs[kMost];
    for (int64_t i = 0; i < team; ++i) runs[i].next = jobs * i / team;
    auto work = [&] {
      int64_t thread = team > 1 ? thread_number() : 0;
      if (thread >= team) return;
      for (int64_t i = 0; i < team; ++i) {
        int64_t run = (thread + i) % team, end = jobs * (run + 1) / team;
        for (int64_t job; (job = __atomic_fetch_add(&runs[run].next, 1, __ATOMIC_RELAXED)) < end;) body(job, thread);
      }
    };
    if (team > 1) on_every_thread(work);
    else work();
  }

 private:
  // Always the whole team: libgomp destroys the threads that a smaller one leaves out.
  template <class Work> void on_every_thread(Work& work) const {
#ifdef __linux__
    using GompParallel = void(void (*)(void*), void*, unsigned, unsigned);
    ((GompParallel*)fork)([](void* data) { (*(Work*)data)(); }, &work, 0, 0);
#else
    static struct {
      int32_t fields[4];
      const char* source;
    } location{{0, 2}, ";unknown;unknown;0;0;;"};  // ident_t
    using KmpcForkCall = void(void*, int32_t, void (*)(int32_t*, int32_t*, void*), ...);
    ((KmpcForkCall*)fork)(
        &location, 1, [](int32_t*, int32_t*, void* data) { (*(Work*)data)(); }, &work);
#endif
  }
};
