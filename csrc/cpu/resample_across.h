// Resamples along a row, where each lane of a vector has its own taps.
#pragma once

#include "resample_axis.h"

// The input rows that come next. Fetching them during the arithmetic on this one hides their latency.
struct Upcoming {
  uintptr_t first, last, step;  // the bytes of input for eight outputs

  template <int Outputs> INLINE void fetch(int rows) {
    for (int i = 0; i < Outputs; i += 8) {
      if (rows > 0) __builtin_prefetch((const void*)last), last += step;
      if (rows > 1) __builtin_prefetch((const void*)first), first += step;
    }
  }
};

// The plan for some pixels of a row, each of `depth` elements.
//
// Neighbouring outputs form a group, which fills a vector, and the last group overlaps the one before it.
// Zero weights pad all of them to the same number of taps.
template <class R> class Across {
 public:
  static constexpr int64_t kDeep = 8;  // a pixel this deep fills vectors by itself

  // How far past its source run() may read. What it finds there has no effect.
  static int64_t overrun(const Table& axis, int64_t depth) {
    return depth < kDeep ? (axis.most_taps + 3) * depth + 2 * kWidth : 0;
  }
  static int64_t indices_for(int64_t pixels, int64_t depth) {
    return depth < kDeep ? 3 * (pixels * depth + kWidth) : 0;
  }
  static int64_t weights_for(const Table& axis, int64_t pixels, int64_t depth) {
    return depth < kDeep ? (pixels * depth + kWidth) * (axis.most_taps + 3) : 0;
  }

  Across(const Table& axis, int64_t depth, int32_t* indices, R* weights)
      : axis_(axis), depth_(depth), indices_(indices), weights_(weights) {}

  void plan(Range pixels, int64_t rows) {
    pixels_ = pixels, origin_ = axis_.taps(pixels.begin).begin, size_ = pixels.size() * depth_;
    kernel_ = depth_ >= kDeep ? &Across::by_deep_pixels : &Across::by_elements;
    if (depth_ >= kDeep || size_ < kWidth || axis_.is_copy()) return;
    if (rows < 4 && axis_.most_taps <= 2) return;  // a plan would not pay, and two taps round alike in every kernel

    bool picks = true;
    taps_ = 1;
    for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
      int64_t taps = axis_.taps(pixel).size();
      taps_ = max(taps_, taps), picks = picks && taps == 1 && *axis_.weights_of<R>(pixel) == 1;
    }
    int64_t reach = plan_lookups();
    if (picks) {
      kernel_ = by_reach<kPick>(reach);
    } else if (kPermutes<R> && reach <= 2 * kWidth) {
      spread_weights<kWidth>(taps_, [](int64_t lane, int64_t t) { return t * kWidth + lane; });
      if constexpr (kPermutes<R>) kernel_ = taps_ == 2 ? by_reach<2>(reach) : by_reach<kAnyTaps>(reach);
    } else if (depth_ == 1 && taps_ <= 2) {
      spread_weights<8>(2, [](int64_t lane, int64_t t) { return lane / 2 % 2 * 8 + lane / 4 * 4 + lane % 2 * 2 + t; });
      kernel_ = &Across::by_pairs;
    } else if (depth_ == 1) {
      taps_ = ceil_div(taps_, 4) * 4;
      spread_weights<8>(taps_,
                        [](int64_t lane, int64_t t) { return t / 4 * 32 + lane % 4 * 8 + lane / 4 * 4 + t % 4; });
      kernel_ = &Across::by_quads;
    } else {
      kernel_ = depth_ <= 4 ? &Across::by_pixels<4> : &Across::by_pixels<8>;
    }
  }

  // `from` starts at the first pixel that the plan reads.
  INLINE void run(const R* from, R* to, const Upcoming& upcoming) const { (this->*kernel_)(from, to, upcoming); }

 private:
  using Kernel = void (Across::*)(const R*, R*, const Upcoming&) const;
  static constexpr int kPick = -1, kAnyTaps = 0;

  // `indices_` holds where each output's taps start, then the same within each group, then each group's start.
  int32_t* lanes() const { return indices_ + size_; }
  int32_t* bases() const { return indices_ + 2 * size_ + kWidth; }

  // Returns how many elements a group's first taps span at most.
  int64_t plan_lookups() {
    for (int64_t pixel = pixels_.begin, i = 0; pixel < pixels_.end; ++pixel)
      for (int64_t element = 0; element < depth_; ++element)
        indices_[i++] = (axis_.first[pixel] - origin_) * depth_ + element;
    int32_t reach = 0, *lane = lanes(), *base = bases();
    for (int64_t i = 0; i < size_; i += kWidth) {
      const int32_t* group = indices_ + min(i, size_ - kWidth);
      int32_t lowest = group[0];
      for (int l = 1; l < kWidth; ++l) lowest = min(lowest, group[l]);
      for (int l = 0; l < kWidth; ++l) reach = max(reach, (*lane++ = group[l] - lowest) + 1);
      *base++ = lowest;
    }
    return reach;
  }

  // place(lane, t) says where a tap's weight goes among its group's.
  template <int Lanes> void spread_weights(int64_t taps, auto place) {
    memset(weights_, 0, ceil_div(size_, Lanes) * Lanes * taps * sizeof(R));
    for (int64_t i = 0; i < size_; i += Lanes) {
      int64_t start = min(i, size_ - Lanes), pixel = pixels_.begin + start / depth_, element = start % depth_;
      for (int64_t lane = 0; lane < Lanes; ++lane) {
        const R* weights = axis_.weights_of<R>(pixel);
        for (int64_t t = axis_.taps(pixel).size(); t--;) weights_[i * taps + place(lane, t)] = weights[t];
        if (++element == depth_) element = 0, ++pixel;
      }
    }
  }

  template <int Taps> static Kernel by_reach(int64_t reach) {
    if constexpr (Taps == kPick)
      if (!kPermutes<R> || reach > 2 * kWidth) return &Across::by_lookups<Taps, 0>;
    return reach > kWidth ? &Across::by_lookups<Taps, 2 * kWidth> : &Across::by_lookups<Taps, kWidth>;
  }

  // Stores group(i) for each group's first output. A zero weight must not let a NaN or an infinity in,
  // so a row that has one is summed again without the padding.
  template <int Lanes, bool Padded, int Fetched = 2>
  INLINE void run_groups(const R* from, R* to, Upcoming upcoming, auto group) const {
    Vec<R, Lanes> total{};
    auto write = [&](int64_t i) INLINE_LAMBDA {
      auto sums = group(i);
      upcoming.fetch<Lanes>(Fetched), store_raw(to + i, sums), total += sums;
    };
    int64_t last = size_ - Lanes;
    for (int64_t i = 0; i < last; i += Lanes) write(i);
    write(last);
    if (Padded && has_nan(total)) repair(from, to);
  }

  // Where a group's taps lie close together, a permute finds each tap of all its lanes.
  template <int Taps, int Reach> void by_lookups(const R* from, R* to, const Upcoming& upcoming) const {
    const int32_t *lane = lanes(), *base = bases();
    const R* weights = weights_;
    int64_t taps = Taps > 0 ? Taps : taps_, depth = depth_;
    constexpr int kFetched = Reach == kWidth ? Taps != kPick : 2;  // a row that grows has less to fetch
    run_groups<kWidth, Taps != kPick, kFetched>(from, to, upcoming, [&](int64_t) INLINE_LAMBDA {
      const R* at = from + *base++;
      auto sums = lookup<Reach>(at, lane);
      if constexpr (Taps != kPick) {
        sums *= load_raw<kWidth>(weights);
        for (int64_t t = 1; t < taps; ++t)
          sums += load_raw<kWidth>(weights + t * kWidth) * lookup<Reach>(at + t * depth, lane);
        weights += taps * kWidth;
      }
      return lane += kWidth, sums;
    });
  }

  // Where they lie far apart, each output loads its own taps: here two at a time.
  void by_pairs(const R* from, R* to, const Upcoming& upcoming) const {
    const int32_t* indices = indices_;
    const R* weights = weights_;
    run_groups<8, true>(from, to, upcoming, [&](int64_t i) INLINE_LAMBDA {
      auto terms = [&](int k) INLINE_LAMBDA {
        auto pair = [&](int lane) INLINE_LAMBDA { return load_raw<2>(from + indices[i + k + lane]); };
        return load_raw<8>(weights + 4 * k) * join(join(pair(0), pair(1)), join(pair(4), pair(5)));
      };
      auto sums = add_pairs(terms(0), terms(2));
      return weights += 16, sums;
    });
  }

  // And here four at a time.
  void by_quads(const R* from, R* to, const Upcoming& upcoming) const {
    const int32_t* indices = indices_;
    const R* weights = weights_;
    int64_t taps = taps_;
    run_groups<8, true>(from, to, upcoming, [&](int64_t i) INLINE_LAMBDA {
      Vec<R, 8> sums[4]{};
      for (const R* at = from; at < from + taps; at += 4)
#pragma GCC unroll 4
        for (int k = 0; k < 4; ++k, weights += 8)
          sums[k] +=
              load_raw<8>(weights) * join(load_raw<4>(at + indices[i + k]), load_raw<4>(at + indices[i + k + 4]));
      return add_pairs(add_pairs(sums[0], sums[1]), add_pairs(sums[2], sums[3]));
    });
  }

  // A pixel takes the first lanes of a vector, and the next pixel overwrites the others.
  template <int Lanes> void by_pixels(const R* from, R* to, const Upcoming& rows) const {
    Upcoming upcoming{rows.first, rows.last, rows.step * depth_ / 8};
    const int32_t *indices = indices_, *starts = axis_.starts + pixels_.begin;
    const R* weights = (const R*)axis_.weights;
    for (int64_t i = 0, depth = depth_, size = size_; i < size; i += depth, ++starts) {
      Vec<R, Lanes> sums{};
      const R* at = from + indices[i];
      for (int64_t t = starts[0], end = starts[1]; t < end; ++t, at += depth) sums += weights[t] * load_raw<Lanes>(at);
      upcoming.fetch<8>(2);
      if (i + Lanes <= size) store_raw(to + i, sums);
      else
        for (int64_t element = 0; element < depth; ++element) to[i + element] = sums[element];
    }
  }

  void by_deep_pixels(const R* from, R* to, const Upcoming&) const {
    for (int64_t pixel = pixels_.begin, depth = depth_; pixel < pixels_.end; ++pixel, to += depth) {
      Range taps = axis_.taps(pixel);
      auto term = [=, weights = axis_.weights_of<R>(pixel)](int64_t t) { return Term<R>{t * depth, weights[t]}; };
      mix(from + (taps.begin - origin_) * depth, taps.size(), term, to, depth);
    }
  }

  void by_elements(const R* from, R* to, const Upcoming&) const {
    for (int64_t pixel = pixels_.begin; pixel < pixels_.end; ++pixel)
      for (int64_t element = 0; element < depth_; ++element) *to++ = sum_of(from + element, pixel);
  }

  void repair(const R* from, R* to) const {
    for (int64_t pixel = pixels_.begin; pixel < pixels_.end; ++pixel)
      for (int64_t element = 0; element < depth_; ++element, ++to)
        if (*to != *to) *to = sum_of(from + element, pixel);
  }

  R sum_of(const R* from, int64_t pixel) const {
    Range taps = axis_.taps(pixel);
    const R *weights = axis_.weights_of<R>(pixel), *at = from + (taps.begin - origin_) * depth_;
    if (!taps.size()) return 0;
    double sum = weights[0] * at[0];
    for (int64_t t = 1; t < taps.size(); ++t) sum += weights[t] * at[t * depth_];
    return sum;
  }

  Table axis_;
  int64_t depth_;
  int32_t* indices_;
  R* weights_;
  Range pixels_{};
  int64_t origin_ = 0, size_ = 0, taps_ = 0;
  Kernel kernel_ = nullptr;
};
