// Bilinear samples of a map whose cells hold their channels side by side, and which is 0 outside.
// Deformable attention and deformable convolution differ only in where they put the samples.
#pragma once

#include "vector.h"

// Lets a block fuse its products and sums. Positions are never fused, because they must round as torch's do.
#ifdef __clang__
#define MAY_FUSE _Pragma("clang fp contract(on)")
#else
#define MAY_FUSE
#endif

constexpr int64_t kBlock = 128;  // samples that are placed together

using Ints = Vec<int32_t, 8>;

// Covers [0, count) once, with calls of body<N>(channel) for N channels each.
INLINE void for_channels(int64_t count, auto body) {
  int64_t channel = 0;
  for (; channel + 32 <= count; channel += 32) body.template operator()<32>(channel);
  if (channel == count) return;
  if (count & 16) body.template operator()<16>(channel), channel += 16;
  if (count & 8) body.template operator()<8>(channel), channel += 8;
  if (count & 4) body.template operator()<4>(channel), channel += 4;
  for (; channel < count; ++channel) body.template operator()<1>(channel);
}

// Positions along one axis.
template <class R> struct Between {
  Ints low;
  Vec<R, 8> fraction;  // NaN where the position is not finite, as in torch

  INLINE Between(Vec<R, 8> position, Ints size) {
    auto near = min(max(position, splat<8>(R(-2))), __builtin_convertvector(size, Vec<R, 8>));
    low = __builtin_convertvector(near, Ints);
    low += __builtin_convertvector(__builtin_convertvector(low, Vec<R, 8>) > near, Ints);  // true is -1
    fraction = near - __builtin_convertvector(low, Vec<R, 8>) + (position - position);
  }
};

// A sample, and its derivatives by its position.
template <class R> struct Slopes {
  R value, by_x, by_y;
};

// A block of samples. The corners go left to right, and then top to bottom.
template <class R> struct Samples {
  R across[kBlock], down[kBlock], weights[4][kBlock];
  int32_t cells[4][kBlock];  // -1 outside the map

  // Places eight from the i-th, on maps that start at the cell `first`. Their weights are multiplied by `scale`.
  INLINE void place(int64_t i, Vec<R, 8> x, Vec<R, 8> y, Vec<R, 8> scale, Ints height, Ints width, Ints first) {
    using Unsigned = Vec<uint32_t, 8>;
    Between<R> column(x, width), row(y, height);
    store_raw(across + i, column.fraction), store_raw(down + i, row.fraction);
    auto top_left = (Unsigned)first + (Unsigned)row.low * (Unsigned)width + (Unsigned)column.low;
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) {
      int right = corner & 1, below = corner >> 1;
      auto inside =
          ((Unsigned)(column.low + right) < (Unsigned)width) & ((Unsigned)(row.low + below) < (Unsigned)height);
      store_raw(cells[corner] + i, (top_left + right + (below ? (Unsigned)width : Unsigned{})) | ~(Unsigned)inside);
      store_raw(weights[corner] + i,
                (below ? row.fraction : 1 - row.fraction) * scale * (right ? column.fraction : 1 - column.fraction));
    }
  }
};

// Where the corners of a block's samples lie in one map.
template <class R> class Corners {
 public:
  explicit Corners(const Samples<R>& samples) : samples_(samples) {}

  // A corner outside the map gets the cell `outside`, so that no loop has a branch, and no NaN gets a weight of 0.
  INLINE void find(int64_t count, const R* map, int64_t cell_stride, const R* outside) {
    using Addresses = Vec<uint64_t, 4>;
    for (int corner = 0; corner < 4; ++corner)
      for (int64_t i = 0; i < count; i += 4) {
        auto cells = __builtin_convertvector(load_raw<4>(samples_.cells[corner] + i), Vec<int64_t, 4>);
        Addresses inside = uint64_t(map) + ((Addresses)cells & 0xffffffff) * uint64_t(cell_stride * sizeof(R));
        store_raw(at_[corner] + i, cells < 0 ? splat<4>(uint64_t(outside)) : inside);
      }
  }

  // Starts to fetch some channels of the i-th sample, for a map that does not stay in the cache.
  INLINE void prefetch(int64_t i, int64_t channel, int64_t count) const {
    for (int corner = 0; corner < 4; ++corner) ::prefetch(at_[corner][i] + channel, count);
  }

  // `sum` plus N channels of the i-th sample.
  template <int N> INLINE Vec<R, N> blend(int64_t i, int64_t channel, Vec<R, N> sum) const {
    MAY_FUSE
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) sum += load<N>(at_[corner][i] + channel) * samples_.weights[corner][i];
    return sum;
  }

  // The adjoint: adds the i-th sample's gradient to its corners.
  template <int N> INLINE void spread(int64_t i, int64_t channel, Vec<R, N> grad) const {
    MAY_FUSE
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) {
      R* to = at_[corner][i] + channel;
      store<N>(to, load<N>(to) + grad * samples_.weights[corner][i]);
    }
  }

  // Of the i-th sample without its scale, multiplied by `grad` and summed over `count` channels.
  INLINE Slopes<R> slopes(int64_t i, int64_t channel, const R* grad, int64_t count) const {
    MAY_FUSE
    Vec<R, 8> sums[4] = {};
    int64_t done = 0;
    auto add_eight = [&]() INLINE_LAMBDA {
#pragma GCC unroll 4
      for (int corner = 0; corner < 4; ++corner)
        sums[corner] += load<8>(at_[corner][i] + channel + done) * load<8>(grad + done);
      done += 8;
    };
    while (done + 32 <= count) add_eight(), add_eight(), add_eight(), add_eight();
    while (done + 8 <= count) add_eight();
    auto halves = add_pairs(add_pairs(sums[0], sums[1]), add_pairs(sums[2], sums[3]));
    auto dots =
        __builtin_shufflevector(halves, halves, 0, 1, 2, 3) + __builtin_shufflevector(halves, halves, 4, 5, 6, 7);
#pragma GCC unroll 1
    for (; done < count; ++done) {
      auto at = [&](int corner) INLINE_LAMBDA { return at_[corner][i][channel + done]; };
      dots += Vec<R, 4>{at(0), at(1), at(2), at(3)} * grad[done];
    }
    R across = samples_.across[i], down = samples_.down[i];
    R top = dots[0] * (1 - across) + dots[1] * across, bottom = dots[2] * (1 - across) + dots[3] * across;
    return {top * (1 - down) + bottom * down, (dots[1] - dots[0]) * (1 - down) + (dots[3] - dots[2]) * down,
            bottom - top};
  }

 private:
  const Samples<R>& samples_;
  R* at_[4][kBlock];
};
