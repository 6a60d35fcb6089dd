// nms. In order of score, each box is held against those kept so far, 32 at a time.
//
// Boxes that overlap enough have their edges close together. A byte for each edge rules out most kept
// boxes, and only the blocks that hold one of the rest get torchvision's IoU.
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
  double threshold;
  int64_t* kept;  // room for `count`
};

constexpr int kBlock = 32;
using Bytes = Vec<uint8_t, kBlock>;
using SignedBytes = Vec<int8_t, kBlock>;

// Least for NaN, and then for the highest score.
uint64_t rank_of(double score) {
  uint64_t bits = __builtin_bit_cast(uint64_t, score + 0.0);  // -0 is 0
  return score != score ? 0 : bits >> 63 ? bits : ~bits << 1 >> 1;
}

INLINE bool any(auto mask) {
  auto words = (Vec<uint64_t, sizeof mask / 8>)mask;
  uint64_t all = 0;
#pragma GCC unroll 8
  for (size_t i = 0; i < sizeof mask / 8; ++i) all |= words[i];
  return all;
}

template <class R> class Kept {
 public:
  using Box = Vec<R, 4>;
  int64_t count = 0;

  Kept(double threshold, R usual_side)
      : threshold_(threshold), share_(clamp(threshold - 0.01, 0.0, 1.0)), steps_(kStepsPerSide / usual_side) {
    // torchvision compares in double. For a float IoU, that is the comparison with the threshold rounded down.
    if constexpr (kSame<R, float>)
      if (threshold_ > threshold)
        threshold_ = __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, threshold_) + (threshold_ > 0 ? -1 : 1));
  }

  [[nodiscard]] bool allocate(int64_t most) {
    int64_t blocks = ceil_div(most, kBlock);
    return codes_.allocate(blocks) && blocks_.allocate(blocks);
  }

  void add(Box box) {
    int64_t block = count / kBlock, lane = count++ % kBlock;
    // All ones is NaN, which suppresses nothing.
    if (!lane) memset(blocks_ + block, 0xff, sizeof(Block)), codes_[block] = {};
    auto code = steps_to(box);
    for (int i = 0; i < 4; ++i) blocks_[block].edges[i][lane] = box[i], codes_[block].edges[i][lane] = code[i];
    blocks_[block].areas[lane] = area_of(box);
  }

  bool suppresses(Box box) const {
    // An IoU over `share_` leaves each edge of the other box this far to go. Tiny areas round too coarsely for that.
    Box sides{box[2] - box[0], box[3] - box[1], box[2] - box[0], box[3] - box[1]};
    Box inner = share_ * sides, reach = sides * (1 - share_) / share_;
    auto low = steps_to(Box{box[0] - reach[0], box[1] - reach[1], box[0] + inner[0], box[1] + inner[1]});
    auto high = steps_to(Box{box[2] - inner[0], box[3] - inner[1], box[2] + reach[0], box[3] + reach[1]});
    auto spans = threshold_ >= 0 && area_of(box) > R(1e-20) ? min(high - low, splat<4>(255)) : splat<4>(255);
    // Codes wrap around. The offset of 128 lets a signed comparison stand for an unsigned one.
    Bytes origins[4], limits[4];
    for (int i = 0; i < 4; ++i)
      origins[i] = Bytes{} + uint8_t(low[i] + 128), limits[i] = Bytes{} + uint8_t(spans[i] + 128);

    for (int64_t first = 0, blocks = ceil_div(count, kBlock); first < blocks; first += 64) {
      uint64_t near = 0;
      for (int64_t block = min<int64_t>(first + 64, blocks); block-- > first;) {
        SignedBytes far{};
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) far |= (SignedBytes)(codes_[block].edges[i] - origins[i]) > (SignedBytes)limits[i];
        near = 2 * near + any(~far);
      }
      for (; near; near &= near - 1)
        if (overlaps(blocks_[first + __builtin_ctzll(near)], box)) return true;
    }
    return false;
  }

 private:
  static constexpr R kStepsPerSide = 24;

  struct Codes {
    Bytes edges[4];
  };
  struct Block {
    R edges[4][kBlock], areas[kBlock];
  };

  static R area_of(Box box) { return (box[2] - box[0]) * (box[3] - box[1]); }

  // Never less for a greater coordinate.
  Vec<int32_t, 4> steps_to(Box edges) const {
    return __builtin_convertvector(clamp(edges * steps_, splat<4>(R(-1 << 29)), splat<4>(R(1 << 29))), Vec<int32_t, 4>);
  }

  INLINE bool overlaps(const Block& block, Box box) const {
    using V = Vec<R, 8>;
    decltype(V{} > V{}) over{};
    for (int i = 0; i < kBlock; i += 8) {
      auto common = [&](int axis) INLINE_LAMBDA {
        V begin = max(load_raw<8>(block.edges[axis] + i), splat<8>(box[axis]));
        return max(min(load_raw<8>(block.edges[axis + 2] + i), splat<8>(box[axis + 2])) - begin, V{});
      };
      V both = common(0) * common(1);
      over |= both / (load_raw<8>(block.areas + i) + area_of(box) - both) > threshold_;
    }
    return any(over);
  }

  R threshold_, share_, steps_;
  Array<Codes> codes_;
  Array<Block> blocks_;
};

template <class R> int64_t suppress(const Call& call, const Order& order, const Vec<R, 4>* boxes) {
  double sides = 0;
  for (int64_t i = 0; i < call.count; ++i) sides += clamp<double>(boxes[i][2] - boxes[i][0], 1e-9, 1e9);
  Kept<R> kept(call.threshold, sides / call.count);
  if (!kept.allocate(call.count)) return kOutOfMemory;
  for (int64_t i = 0; i < call.count; ++i)
    if (!kept.suppresses(boxes[i])) call.kept[kept.count] = order[i].index, kept.add(boxes[i]);
  return kept.count;
}

}  // namespace

// Returns the number of boxes kept. It runs on one thread, because each box waits for those before it.
EXPORT int64_t dml_nms(const Call* call) {
  Order order;
  bool sorted = with_float_type(call->score_dtype, [&]<class T> {
    const T* scores = (const T*)call->scores;
    return order.make(call->count, [&](int64_t i) { return rank_of(load<1>(scores + i * call->score_stride)[0]); });
  });
  return with_float_type(call->dtype, [&]<class T>() -> int64_t {
    Array<Vec<Real<T>, 4>> boxes;
    if (!sorted || !boxes.allocate(call->count)) return kOutOfMemory;
    for (int64_t i = 0; i < call->count; ++i)
      for (int edge = 0; edge < 4; ++edge)
        boxes[i][edge] =
            load<1>((const T*)call->boxes + order[i].index * call->box_stride + edge * call->edge_stride)[0];
    return suppress<Real<T>>(*call, order, boxes);
  });
}
