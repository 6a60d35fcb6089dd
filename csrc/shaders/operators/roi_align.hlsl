// A thread averages one bin in COPIES channels.
// Variants: OUTPUT=FLOAT32,FLOAT16 DENSE=0,1 COPIES=1,4,16
#include "roi_align.hlsli"
#include "columns.hlsli"

RWStructuredBuffer<uint> plan : register(u2);

#define TAP_WORDS (DENSE ? 1 : 2)

uint3 bin_at(uint at) { return uint3(plan[at], plan[at + 1], DENSE ? plan[at + 2] : 0); }

uint cell_of(uint3 bin, uint i) {
#if DENSE
  return bin.z + i;
#else
  return plan[bin.x + i];
#endif
}

float weight_of(uint3 bin, uint i) { return asfloat(plan[bin.x + i + TAP_WORDS - 1]); }

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  uint box = min(thread_number(id), threads - 1), bins = pooled_height * pooled_width, bin = take(box, bins);
  uint channel = take(box, (channels + COPIES - 1) / COPIES) * COPIES, row = bin, column = take(row, pooled_width);
  uint at = box * plan_words, image = plan[at], planes[COPIES];
  uint3 y = bin_at(at + FIRST_BIN + row * BIN_WORDS), x = bin_at(at + FIRST_BIN + (pooled_height + column) * BIN_WORDS);
  float sums[COPIES];
  EACH(c, COPIES) {
    planes[c] = (image * channels + min(channel + c, channels - 1)) * height * width;
    sums[c] = asfloat(image == NONE ? 0x7fc00000u : 0);
  }

  // For a dropped sample torchvision reads the first cell with a weight of 0, which carries a NaN.
  [branch] if ((y.y | x.y) & DROPS && y.y && x.y) EACH(n, COPIES) sums[n] = asfloat(zero) * read_input(planes[n], OUTPUT);

  [loop] for (uint i = 0; i < (y.y & ~DROPS); i += TAP_WORDS) {
    uint start = cell_of(y, i) * width;
    float y_weight = weight_of(y, i);
    [loop] for (uint j = 0; j < (x.y & ~DROPS); j += TAP_WORDS) {
      uint cell = start + cell_of(x, j);
      float weight = y_weight * weight_of(x, j);
      EACH(k, COPIES) sums[k] += weight * read_input(planes[k] + cell, OUTPUT);
    }
  }
  uint first = ((first_box + box) * channels + channel) * bins + bin;
  store_column(sums, thread_number(id) < threads && !(skips_bad && image == NONE) ? channels - channel : 0, first, bin, bins, lane);
}
