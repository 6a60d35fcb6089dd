// A thread averages one bin in GROUP channels, which share the cost of placing its samples. The output is float32.
#include "roi_align.hlsli"

#define GROUP 8

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint thread = thread_number(id), bins = pooled_height * pooled_width, groups = (channels + GROUP - 1) / GROUP;
  if (thread >= threads) return;
  uint box = thread / bins / groups, channel = thread / bins % groups * GROUP, index = thread % bins, kept = 0, c;
  Bin bin = bin_of(box, channel, index);
  float count = bin.y.samples * bin.x.samples, sums[GROUP];
  bool reads = bin.plane != NONE && height && width && count > 0;
  [unroll] for (c = 0; c < GROUP; ++c) sums[c] = 0;

  [loop] for (uint i = bin.y.first; reads && i < bin.y.last; ++i) {
    Taps y = taps_of(bin.y, i, height);
    [loop] for (uint j = bin.x.first; y.kept && j < bin.x.last; ++j) {
      Taps x = taps_of(bin.x, j, width);
      if (!x.kept) continue;
      uint4 cells = uint4(y.low, y.low, y.high, y.high) * width + uint4(x.low, x.high, x.low, x.high);
      float4 weights = float2(1 - y.fraction, y.fraction).xxyy * float2(1 - x.fraction, x.fraction).xyxy;
      [unroll] for (c = 0; c < GROUP; ++c) {
        [branch] if (channel + c < channels) {
          uint4 at = bin.plane + c * height * width + cells;
          sums[c] += dot(weights, float4(read_input(at.x, dtype), read_input(at.y, dtype), read_input(at.z, dtype),
                                         read_input(at.w, dtype)));
        }
      }
      ++kept;
    }
  }

  [unroll] for (c = 0; c < GROUP; ++c) {
    [branch] if (channel + c < channels) {
      // For a dropped sample torchvision reads the first cell with a weight of 0, which carries a NaN.
      if (reads && float(kept) < count) sums[c] += asfloat(zero) * read_input(bin.plane + c * height * width, dtype);
      uint bits = bin.plane == NONE ? 0x7fc00000u : asuint(sums[c] / max(count, 1));
      output[(box * channels + channel + c) * bins + index] = bits;
    }
  }
}
