// nms. In order of score, each box is held against those kept so far, 32 at a time.
//
// Boxes that overlap enough have their edges close together. A byte for each edge rules out most kept
// boxes, and only the eights that hold one of the rest get torchvision's IoU.
#include "order.h"
#include "vector.h"

namespace {

struct Call {
  Threads threads;
  Dtype dtype;
  const void* boxes;
  int64_t count, box_stride, edge_stride;
  Dtype score_dtype;
  const void* scores;
  int64_t score_stride;
  const int64_t* classes;  // if given, a box is held only against those of its class
  double threshold;
  int64_t* kept;  // room for `count`
};

constexpr int kBlock = 32, kStepsPerBox = 24;
using Bytes = Vec<uint8_t, kBlock>;
using SignedBytes = Vec<int8_t, kBlock>;

// Least for NaN, and then for the highest score.
uint64_t rank_of(double score) {
  uint64_t bits = __builtin_bit_cast(uint64_t, score + 0.0);  // -0 is 0
  return score != score ? 0 : bits >> 63 ? bits : ~bits << 1 >> 1;
}

// A bit for each eight bytes that are all ones.
INLINE uint64_t full_words(SignedBytes mask) {
  auto full = (Vec<int64_t, 4>)mask == -1;
#ifdef __AVX2__
  return _mm256_movemask_pd((__m256d)full);
#else
  return (full[0] & 1) | (full[1] & 2) | (full[2] & 4) | (full[3] & 8);
#endif
}

template <class R> using Box = Vec<R, 4>;

template <class R> R area_of(Box<R> box) { return (box[2] - box[0]) * (box[3] - box[1]); }

// A box's edges, counted in steps modulo 256, and the ranges in which those of a box that suppresses it lie.
// The ranges are offset by 128, which lets a signed comparison stand for an unsigned one.
struct Outline {
  Vec<uint8_t, 4> edges, starts, lengths;
};

template <class R> INLINE Outline outline_of(Box<R> box, R threshold, R steps_per_unit) {
  auto steps_to = [=](Box<R> edges) INLINE_LAMBDA {
    edges = clamp(edges * steps_per_unit, splat<4>(R(-1 << 29)), splat<4>(R(1 << 29)));
    return __builtin_convertvector(edges, Vec<int32_t, 4>);
  };
  // The intersection takes more than this share of each box's sides, with a margin for rounding.
  R share = clamp<R>(threshold - R(0.01), 0, 1);
  Box<R> begin{box[0], box[1], box[0], box[1]}, end{box[2], box[3], box[2], box[3]}, sides = end - begin;
  R beyond = (1 - share) / share;
  auto low = steps_to(begin + sides * Box<R>{-beyond, -beyond, share, share});
  auto high = steps_to(end - sides * Box<R>{share, share, -beyond, -beyond});
  bool holds = threshold >= 0 && area_of<R>(box) > R(1e-20);  // tiny areas round too coarsely
  auto lengths = holds ? min(high - low, splat<4>(255)) : splat<4>(255);
  auto bytes = [](Vec<int32_t, 4> steps) INLINE_LAMBDA { return __builtin_convertvector(steps, Vec<uint8_t, 4>); };
  return {bytes(steps_to(box)), bytes(low + 128), bytes(lengths + 128)};
}

template <class R> class Kept {
 public:
  int64_t count = 0;

  [[nodiscard]] bool allocate(int64_t most) {
    int64_t blocks = ceil_div(most, kBlock);
    return blocks_.allocate(blocks) && eights_.allocate(4 * blocks);
  }

  void add(Box<R> box, const Outline& outline) {
    Block& block = blocks_[count / kBlock];
    Eight& eight = eights_[count / 8];
    // All ones is NaN, which suppresses nothing.
    if (count % kBlock == 0) block = {}, memset(&eight, 0xff, 4 * sizeof eight);
    for (int i = 0; i < 4; ++i) block.edges[i][count % kBlock] = outline.edges[i], eight.edges[i][count % 8] = box[i];
    eight.areas[count++ % 8] = area_of<R>(box);
  }

  INLINE bool suppresses(Box<R> box, const Outline& outline, R threshold) const {
    for (int64_t first = 0, blocks = ceil_div(count, kBlock); first < blocks; first += 16) {
      uint64_t near = 0;
      for (int64_t block = min<int64_t>(first + 16, blocks); block-- > first;) {
        SignedBytes far{};
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i)
          far |= (SignedBytes)(blocks_[block].edges[i] - outline.starts[i]) > int8_t(outline.lengths[i]);
        near = near << 4 | (full_words(far) ^ 15);
      }
      for (; near; near &= near - 1)
        if (overlaps(eights_[4 * first + __builtin_ctzll(near)], box, threshold)) return true;
    }
    return false;
  }

 private:
  struct Block {
    Bytes edges[4];
  };
  struct Eight {
    Vec<R, 8> edges[4], areas;
  };

  INLINE static bool overlaps(const Eight& eight, Box<R> box, R threshold) {
    auto common = [&](int axis) INLINE_LAMBDA {
      auto begin = max(eight.edges[axis], splat<8>(box[axis]));
      return max(min(eight.edges[axis + 2], splat<8>(box[axis + 2])) - begin, Vec<R, 8>{});
    };
    auto both = common(0) * common(1);
    auto over = (Vec<uint64_t, 4>)__builtin_convertvector(both / (eight.areas + area_of<R>(box) - both) > threshold,
                                                          Vec<int32_t, 8>);
    return over[0] | over[1] | over[2] | over[3];
  }

  Array<Block> blocks_;
  Array<Eight> eights_;
};

// torchvision compares in double. For a float IoU, that is the comparison with the threshold rounded down.
template <class R> R rounded_down(double threshold) {
  R nearest = threshold;
  if constexpr (kSame<R, float>)
    if (nearest > threshold)
      return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, nearest) + (nearest > 0 ? -1 : 1));
  return nearest;
}

// Calls keep(i) for each box that stays.
template <class R> [[nodiscard]] bool suppress(const Call& call, const Box<R>* boxes, int64_t count, auto keep) {
  Kept<R> kept;
  Array<Outline> outlines;
  if (!kept.allocate(count) || !outlines.allocate(count)) return false;
  R threshold = rounded_down<R>(call.threshold), widths = 0;
  for (int64_t i = 0; i < count; ++i) widths += clamp<R>(boxes[i][2] - boxes[i][0], 1e-9, 1e9);
  R steps_per_unit = kStepsPerBox * count / widths;
  for (int64_t i = 0; i < count; ++i) outlines[i] = outline_of<R>(boxes[i], threshold, steps_per_unit);
  for (int64_t i = 0; i < count; ++i)
    if (!kept.suppresses(boxes[i], outlines[i], threshold)) keep(i), kept.add(boxes[i], outlines[i]);
  return true;
}

}  // namespace

// Returns the number of boxes kept. It runs on one thread, because each box waits for those before it.
EXPORT int64_t dml_nms(const Call* call) {
  Order order;
  bool sorted = with_float_type(call->score_dtype, [&]<class T> {
    const T* scores = (const T*)call->scores;
    return order.make(call->count, [&](int64_t i) { return rank_of(load<1>(scores + i * call->score_stride)[0]); });
  });
  Order by_class;  // of the places in `order`
  auto class_of = [&](int64_t place) { return call->classes ? call->classes[order[place].index] : 0; };
  return with_float_type(call->dtype, [&]<class T>() -> int64_t {
    Array<Box<Real<T>>> boxes;
    if (!sorted || !by_class.make(call->count, class_of) || !boxes.allocate(call->count)) return kOutOfMemory;
    for (int64_t i = 0; i < call->count; ++i) {
      const T* box = (const T*)call->boxes + order[by_class[i].index].index * call->box_stride;
      auto edge = [&](int index) INLINE_LAMBDA { return load<1>(box + index * call->edge_stride)[0]; };
      boxes[i] = Box<Real<T>>{edge(0), edge(1), edge(2), edge(3)};
      call->kept[i] = false;  // for now, whether the box at this place stays
    }
    for (int64_t begin = 0, end = 0; begin < call->count; begin = end) {
      while (end < call->count && by_class[end].key == by_class[begin].key) ++end;
      auto keep = [&](int64_t i) { call->kept[by_class[begin + i].index] = true; };
      if (!suppress<Real<T>>(*call, boxes + begin, end - begin, keep)) return kOutOfMemory;
    }
    int64_t count = 0;
    for (int64_t place = 0; place < call->count; ++place)
      if (call->kept[place]) call->kept[count++] = order[place].index;
    return count;
  });
}
