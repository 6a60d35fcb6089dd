// Where one axis is sampled. Every device takes its cells and weights from here.
#pragma once

#include "support.h"

enum Coordinates : int64_t { kHalfPixel, kAsymmetric, kAlignCorners };

struct Rule {
  int64_t linear;
  Coordinates coordinates;
  int64_t fused;  // whether this build of torch fuses the half-pixel multiply and subtract
};

struct AxisSpec {
  int64_t cells, samples;  // the forward's input and output size
  double scale;            // 0 where the sizes decide

  bool is_copy(Rule rule) const {
    return cells == samples && (rule.linear || rule.coordinates == kAlignCorners || scale == 0 || scale == 1);
  }
};

// Sample i is (1 - fraction[i]) * input[cell[i]] + fraction[i] * input[cell[i] + 1].
// Positions are rounded as torch's 1-D kernels round them when they compute in R.
template <class R, class Fraction> void place_samples(AxisSpec axis, Rule rule, int32_t* cell, Fraction* fraction) {
  R step = axis.scale ? R(1 / axis.scale) : R(axis.cells) / R(axis.samples), last = axis.cells - 1;
  if (rule.coordinates == kAlignCorners) step = axis.samples > 1 ? last / R(axis.samples - 1) : 0;
  R rounding = !rule.linear && rule.coordinates != kAsymmetric ? 0.5 : 0;
  for (int32_t i = 0; i < axis.samples; ++i) {
    R centre = R(i) + R(0.5), position = step * R(i);
    // The product of two floats is exact in a double, so this rounds once, as an FMA does.
    if (rule.coordinates == kHalfPixel) position = rule.fused ? R(double(step) * centre - 0.5) : step * centre - R(0.5);
    position = min(max(position, R(0)) + rounding, last);
    cell[i] = position;
    fraction[i] = rule.linear ? position - R(cell[i]) : 0;
  }
}

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// One axis as a banded matrix: output i is the sum of weight(i, j) * input[j] over taps(i).
// The adjoint reads the same tables the other way.
template <class R> class Axis {
 public:
  int64_t in = 1, out = 1, most_taps = 1;

  [[nodiscard]] bool plan(AxisSpec spec, Rule rule, bool adjoint) {
    in = adjoint ? spec.samples : spec.cells, out = adjoint ? spec.cells : spec.samples;
    copy_ = spec.is_copy(rule), adjoint_ = adjoint, linear_ = rule.linear;
    if (copy_) return true;
    if (!cell_.allocate(spec.samples) || !fraction_.allocate(spec.samples)) return false;
    if (rule.linear) place_samples<R, R>(spec, rule, cell_, fraction_);
    else place_samples<float, R>(spec, rule, cell_, fraction_);
    most_taps = 1 + linear_;
    if (!adjoint) return true;

    if (!first_sample_.allocate(spec.cells + 1)) return false;
    for (int64_t cell = 0, sample = 0; cell <= spec.cells; first_sample_[cell++] = sample)
      while (sample < spec.samples && cell_[sample] < cell) ++sample;
    for (int64_t i = 0; i < out; ++i) most_taps = max(most_taps, taps(i).size());
    return true;
  }

  bool is_copy() const { return copy_; }

  INLINE Range taps(int64_t i) const {
    if (copy_) return {i, i + 1};
    if (adjoint_) return {first_sample_[max<int64_t>(i - linear_, 0)], first_sample_[i + 1]};
    return {cell_[i], min(cell_[i] + 1 + linear_, in)};
  }

  INLINE R weight(int64_t i, int64_t j) const {
    if (copy_) return 1;
    int64_t sample = adjoint_ ? j : i, cell = adjoint_ ? i : j;
    return cell_[sample] == cell ? 1 - fraction_[sample] : fraction_[sample];
  }

 private:
  bool copy_ = true, adjoint_ = false;
  int64_t linear_ = 0;
  Array<int32_t> cell_, first_sample_;
  Array<R> fraction_;
};
