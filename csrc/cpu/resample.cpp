// resample and its adjoint, on a dense tensor whose axes come in memory order.
//
// A row is the last resampled axis with everything inside it. An output row is a weighted sum of
// input rows, resampled across. Whichever of the two steps meets fewer rows goes first.
#include "resample_axis.h"
#include "vector.h"

namespace {

constexpr int kAxes = 5;
constexpr int64_t kTileElements = 4096;  // of a row, so that a few of them fit the L1 cache

struct Call {
  Threads threads;
  Dtype dtype;
  const void* input;
  void* output;
  int64_t adjoint;
  Rule rule;
  AxisSpec axes[kAxes];
};

template <class R> struct Term {
  int64_t offset;
  R weight;
};

// to[i] = the sum of weight * from[offset + i] over the terms.
template <class In, class Out>
INLINE void mix(const In* from, const Term<Real<In>>* terms, int64_t count, Out* to, int64_t size) {
  if (count == 0) {
    memset(to, 0, size * sizeof(Out));
    return;
  }
  const In* a = from + terms[0].offset;
  auto u = terms[0].weight;
  if (count == 1)
    return for_vectors(to, size, [=]<int N>(int64_t i) INLINE_LAMBDA { store<N>(to + i, u * load<N>(a + i)); });
  const In* b = from + terms[1].offset;
  auto v = terms[1].weight;
  for_vectors(to, size, [=]<int N>(int64_t i) INLINE_LAMBDA {
    auto sum = u * load<N>(a + i) + v * load<N>(b + i);
    for (int64_t t = 2; t < count; ++t) sum += terms[t].weight * load<N>(from + terms[t].offset + i);
    store<N>(to + i, sum);
  });
}

// The input rows that come next. Fetching them during the arithmetic on this one hides their latency.
struct Upcoming {
  uintptr_t first, last, step;
};

// Resamples along a row whose pixels have `depth` elements each.
template <class R> class Across {
 public:
  Axis<R> axis;
  int64_t depth = 1;

  // How far past its taps run() may read. The first `depth` of these elements must be zero.
  int64_t overrun() const { return depth < 8 ? axis.most_taps * depth + 24 : 0; }

  [[nodiscard]] bool plan(bool adjoint) {
    if (axis.is_copy() || depth >= 8) return true;
    int64_t size = axis.out * depth, count = ceil_div(size, 8), vectors = 0, reach = 0;
    if (!groups_.allocate(count)) return false;
    auto each_lane = [&](auto body) {
      for (int64_t pixel = 0, i = 0; pixel < axis.out; ++pixel)
        for (int64_t element = 0; element < depth; ++element, ++i)
          body(groups_[i / 8], i % 8, pixel, axis.taps(pixel), element);
    };
    each_lane([&](Group& group, int64_t lane, int64_t, Range taps, int64_t element) {
      if (!lane) group = {.base = int32_t(taps.begin * depth), .taps = adjoint ? 0 : int32_t(axis.most_taps)};
      group.index[lane] = taps.begin * depth + element - group.base;
      group.taps = max<int32_t>(group.taps, taps.size());
      reach = max<int64_t>(reach, group.index[lane] + 1);
    });
    for (int64_t g = 0; g < count; ++g) groups_[g].weights = vectors, vectors += groups_[g].taps;
    if (!weights_.allocate(vectors)) return false;
    memset(weights_, 0, vectors * sizeof(Vec<R, 8>));
    each_lane([&](Group& group, int64_t lane, int64_t pixel, Range taps, int64_t) {
      for (int64_t t = 0; t < taps.size(); ++t) weights_[group.weights + t][lane] = axis.weight(pixel, taps.begin + t);
    });
    kernel_ = adjoint ? by_reach<0>(reach) : axis.most_taps == 1 ? by_reach<1>(reach) : by_reach<2>(reach);
    return true;
  }

  // `from` starts at input pixel `origin`. pixels.begin is a multiple of 8.
  void run(const R* from, int64_t origin, Range pixels, R* to, Term<R>* terms, Upcoming upcoming) const {
    if (kernel_)
      return (this->*kernel_)(from, origin * depth, pixels.begin * depth / 8, pixels.size() * depth, to, upcoming);
    for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel, to += depth) {
      Range taps = axis.taps(pixel);
      for (int64_t j = taps.begin; j < taps.end; ++j)
        terms[j - taps.begin] = {(j - origin) * depth, axis.weight(pixel, j)};
      mix(from, terms, taps.size(), to, depth);
    }
  }

 private:
  // Eight neighbouring outputs. Lane l's tap t is at base + index[l] + t * depth.
  struct Group {
    int32_t index[8], base, taps, weights;
  };
  using Kernel = void (Across::*)(const R*, int64_t, int64_t, int64_t, R*, Upcoming) const;

  // With Taps == 0 each group has its own count, and its shorter lanes are padded with zero weights.
  template <int Taps, int Reach>
  void run_groups(const R* from, int64_t origin, int64_t first, int64_t size, R* to, Upcoming upcoming) const {
    const Group* group = groups_ + first;
    const Vec<R, 8>* weights = weights_ + group->weights;
    auto next = [&, step = depth]() INLINE_LAMBDA {
      const Group& g = *group++;
      const R* at = from + (g.base - origin);
      if constexpr (Taps == 1) return lookup<Reach>(at, g.index);
      if constexpr (Taps == 2 && !Reach && kSame<R, float>)
        if (step == 1) return weights += 2, blend_pairs(at, g.index, weights[-2], weights[-1]);
      if constexpr (Taps == 2)
        return weights += 2, weights[-2] * lookup<Reach>(at, g.index) + weights[-1] * lookup<Reach>(at + step, g.index);
      Vec<R, 8> sum{};
      for (int t = 0; t < g.taps; ++t, ++weights, at += step)
        sum += *weights != 0 ? *weights * lookup<Reach>(at, g.index) : Vec<R, 8>{};
      return sum;
    };
    for (uintptr_t at = 0; size >= 8; size -= 8, to += 8, at += upcoming.step) {
      __builtin_prefetch((const void*)(upcoming.first + at)), __builtin_prefetch((const void*)(upcoming.last + at));
      store_raw(to, next());
    }
    if (!size) return;
    auto rest = next();
    memcpy(to, &rest, size * sizeof(R));
  }

  template <int Taps> static Kernel by_reach(int64_t reach) {
    if (reach > 16) return &Across::run_groups<Taps, 0>;
    return reach > 8 ? &Across::run_groups<Taps, 16> : &Across::run_groups<Taps, 8>;
  }

  Kernel kernel_ = nullptr;
  Array<Group> groups_;
  Array<Vec<R, 8>> weights_;
};

template <class T> class Resampler {
  using R = Real<T>;
  static constexpr int kDown = kAxes - 1;  // the innermost of the axes that number the rows

 public:
  explicit Resampler(const Call& call) : call_(call) {}

  int64_t run() {
    if (!plan_axes()) return kOutOfMemory;
    const Axis<R>& axis = across_.axis;
    int64_t depth = across_.depth, row_size = axis.out * depth;
    tile_ = min(ceil_div(kTileElements, 8 * depth * ceil_div(axis.in, axis.out)) * 8, axis.out);
    int64_t tiles = ceil_div(axis.out, tile_), widest = 0;
    for (int64_t tile = 0; tile < tiles; ++tile) widest = max(widest, source_of(pixels_of(tile)).size());

    across_first_ = !call_.adjoint && !axis.is_copy() && out_rows_ > in_rows_;
    stage_size_ = ceil_div(widest * depth + across_.overrun(), 16) * 16;
    slot_size_ = ceil_div(tile_ * depth, 16) * 16;
    slots_size_ = slot_size_ * (across_first_ ? 2 * outer_terms_ : 1);
    int64_t values = stage_size_ + slots_size_ + slot_size_ + Writer<T>::kBatch;
    int64_t terms = outer_terms_ * (1 + rows_[kDown].most_taps) + axis.most_taps;
    Threads threads = call_.threads.for_work(max(out_rows_ * row_size, in_rows_ * axis.in * depth / 4));
    Scratch<R> all_values;
    Scratch<Term<R>> all_terms;
    if (!all_values.allocate(threads.count, values) || !all_terms.allocate(threads.count, terms)) return kOutOfMemory;

    prefer_huge_pages(call_.output, out_rows_ * row_size * sizeof(T));
    int64_t bands = min(out_rows_, threads.count > 1 ? threads.count * 8 : 1);
    threads.each(bands * tiles, [&](int64_t job, int64_t thread) {
      int64_t band = job / tiles;
      run_band({out_rows_ * band / bands, out_rows_ * (band + 1) / bands}, pixels_of(job % tiles),
               all_values.of(thread), all_terms.of(thread));
    });
    return kOk;
  }

 private:
  bool plan_axes() {
    int count = kAxes;
    int64_t inner = 1;
    while (count && call_.axes[count - 1].is_copy(call_.rule)) inner *= call_.axes[--count].cells;
    // A pixel is a row in itself if no tile would hold it, or if it is long and only copied.
    bool plain_rows = !count || inner > (call_.rule.linear ? kTileElements : 63);
    across_.depth = plain_rows ? 1 : inner;
    if (!across_.axis.plan(plain_rows ? AxisSpec{inner, inner, 0} : call_.axes[--count], call_.rule, call_.adjoint))
      return false;
    int64_t stride = across_.axis.in * across_.depth;
    for (int a = kDown; a >= 0; --a) {
      if (count && !rows_[a].plan(call_.axes[--count], call_.rule, call_.adjoint)) return false;
      strides_[a] = stride, stride *= rows_[a].in;
      in_rows_ *= rows_[a].in, out_rows_ *= rows_[a].out;
      if (a != kDown) outer_terms_ *= rows_[a].most_taps;
    }
    return across_.plan(call_.adjoint);
  }

  Range pixels_of(int64_t tile) const { return {tile * tile_, min((tile + 1) * tile_, across_.axis.out)}; }
  Range source_of(Range pixels) const {
    return {across_.axis.taps(pixels.begin).begin, across_.axis.taps(pixels.end - 1).end};
  }

  // Appends the input planes that make up an output plane, given its index over axes 0 to a.
  Term<R>* list_planes(int a, int64_t index, Term<R> so_far, Term<R>* terms) const {
    if (a < 0) return *terms = so_far, terms + 1;
    int64_t i = index % rows_[a].out;
    Range taps = rows_[a].taps(i);
    for (int64_t j = taps.begin; j < taps.end; ++j)
      terms = list_planes(a - 1, index / rows_[a].out,
                          {so_far.offset + j * strides_[a], so_far.weight * rows_[a].weight(i, j)}, terms);
    return terms;
  }

  void run_band(Range band, Range pixels, R* stage, Term<R>* planes) const {
    const Axis<R>& down = rows_[kDown];
    Range source = source_of(pixels);
    int64_t depth = across_.depth, in_size = source.size() * depth, out_size = pixels.size() * depth;
    const T* input = (const T*)call_.input + source.begin * depth;
    R* slots = stage + stage_size_;
    Writer<T> writer(out_rows_ * across_.axis.out * depth, (T*)(slots + slots_size_));
    Term<R>*terms = planes + outer_terms_, *spare = terms + outer_terms_ * down.most_taps;
    memset(stage + in_size, 0, across_.overrun() * sizeof(R));
    int64_t held[2 << kDown];  // which input row each slot holds, resampled
    memset(held, -1, sizeof held);

    auto upcoming = [&, step = in_size * sizeof(T) * 8 / out_size](int64_t plane, Range rows) {
      auto address = [&](int64_t j) {
        return uintptr_t(input) + (planes[plane].offset + j * strides_[kDown]) * sizeof(T);
      };
      return Upcoming{address(rows.begin), address(rows.end - 1), step};
    };

    int64_t plane_count = 0;
    for (int64_t row = band.begin, y = row % down.out; row < band.end; ++row, y = y + 1 < down.out ? y + 1 : 0) {
      if (!y || row == band.begin) plane_count = list_planes(kDown - 1, row / down.out, {0, 1}, planes) - planes;
      T* to = writer.place((T*)call_.output + (row * across_.axis.out + pixels.begin) * depth, out_size);
      Range taps = down.taps(y);
      int64_t count = 0;
      for (int64_t p = 0; p < plane_count; ++p)
        for (int64_t j = taps.begin; j < taps.end; ++j) {
          int64_t offset = planes[p].offset + j * strides_[kDown], slot = 2 * p + j % 2;
          terms[count++] = {across_first_ ? slot * slot_size_ : offset, planes[p].weight * down.weight(y, j)};
          if (!across_first_ || held[slot] == offset) continue;
          held[slot] = offset;
          convert(input + offset, stage, in_size);
          across_.run(stage, source.begin, pixels, slots + slot * slot_size_, spare, upcoming(p, {j + 1, j + 2}));
        }

      if (across_first_) {
        mix(slots, terms, count, to, out_size);
      } else if (across_.axis.is_copy() || !count) {
        mix(input, terms, count, to, out_size);
      } else {
        mix(input, terms, count, stage, in_size);
        across_.run(stage, source.begin, pixels, kSame<T, R> ? (R*)to : slots, spare,
                    upcoming(0, down.taps(min(y + 1, down.out - 1))));
        if (!kSame<T, R>) convert(slots, to, out_size);
      }
    }
  }

  const Call& call_;
  Axis<R> rows_[kAxes];
  Across<R> across_;
  int64_t strides_[kAxes], in_rows_ = 1, out_rows_ = 1, outer_terms_ = 1;
  int64_t tile_, stage_size_, slot_size_, slots_size_;
  bool across_first_;
};

struct Placement {
  Threads threads;
  Dtype dtype;
  Rule rule;
  AxisSpec axis;
  int32_t* cells;
  double* fractions;
};

}  // namespace

EXPORT int64_t dml_resample(const Call* call) {
  return with_type(call->dtype, [&]<class T> { return Resampler<T>(*call).run(); });
}

// One axis's table, for the other devices.
EXPORT int64_t dml_place_samples(const Placement* call) {
  auto place =
      call->dtype == kFloat64 && call->rule.linear ? place_samples<double, double> : place_samples<float, double>;
  place(call->axis, call->rule, call->cells, call->fractions);
  return kOk;
}
