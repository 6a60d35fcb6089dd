// Each thread spreads `bin_count` bins of one channel into float32 sums. With one thread for each channel, the order
// of the additions is fixed, and no other thread touches its sums.
#include "roi_align.hlsli"

void spread(Bin bin, float grad) {
  if (bin.plane == NONE) return;
  grad /= max(bin.y.samples * bin.x.samples, 1);
  [loop] for (uint i = bin.y.first; i < bin.y.last; ++i) {
    Taps y = taps_of(bin.y, i, height);
    [loop] for (uint j = bin.x.first; y.kept && j < bin.x.last; ++j) {
      Taps x = taps_of(bin.x, j, width);
      [loop] for (uint tap = 0; x.kept && tap < 4; ++tap) {
        float weight = (tap & 2 ? y.fraction : 1 - y.fraction) * (tap & 1 ? x.fraction : 1 - x.fraction);
        uint at = bin.plane + (tap & 2 ? y.high : y.low) * width + (tap & 1 ? x.high : x.low);
        [branch] if (threads == channels) output[at] = asuint(asfloat(output[at]) + weight * grad);
        else add_to_output(at, weight * grad);
      }
    }
  }
}

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint thread = thread_number(id), channel = thread % channels, bins = pooled_height * pooled_width;
  if (thread >= threads) return;
  uint first = first_bin + thread / channels;
  [loop] for (uint i = first; i < first + bin_count; ++i)
    spread(bin_of(i / bins, channel, i % bins), read_input((i / bins * channels + channel) * bins + i % bins, dtype));
}
