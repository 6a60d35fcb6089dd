#include "roi_align.hlsli"

float across(uint row, Taps x) {
  return (1 - x.fraction) * read_input(row + x.low, dtype) + x.fraction * read_input(row + x.high, dtype);
}

float average(Bin bin) {
  if (bin.plane == NONE) return asfloat(0x7fc00000u);
  if (!height || !width || bin.y.samples < 1 || bin.x.samples < 1) return 0;
  float sum = 0;
  uint kept = 0;
  [loop] for (uint i = bin.y.first; i < bin.y.last; ++i) {
    Taps y = taps_of(bin.y, i, height);
    float row_sum = 0;
    [loop] for (uint j = bin.x.first; y.kept && j < bin.x.last; ++j) {
      Taps x = taps_of(bin.x, j, width);
      if (!x.kept) continue;
      row_sum += (1 - y.fraction) * across(bin.plane + y.low * width, x) + y.fraction * across(bin.plane + y.high * width, x);
      ++kept;
    }
    sum += row_sum;
  }
  // For a dropped sample torchvision reads the first cell with a weight of 0, which carries a NaN.
  float count = bin.y.samples * bin.x.samples;
  if (float(kept) < count) sum += asfloat(zero) * read_input(bin.plane, dtype);
  return sum / count;
}

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint at = thread_number(id), first = at << dtype, word = 0, bins = pooled_height * pooled_width;
  uint count = boxes * channels * bins;
  if (first >= count) return;
  [loop] for (uint i = first; i < min(first + (1u << dtype), count); ++i) {
    uint plane = i / bins;
    word |= encode(average(bin_of(plane / channels, plane % channels, i % bins)), i, dtype);
  }
  output[at] = word;
}
