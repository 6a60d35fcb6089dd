// The last pass of an image's resample, which also normalizes it and pads it, straight into its place in the batch.
// Blocks of rows are counted from the image's top, and those above it from the batch's.
// Variants: INPUT=FLOAT32,UINT8 OUTPUT=FLOAT32,FLOAT16 AXES=BOTH
// Variants: INPUT=FLOAT32 OUTPUT=FLOAT32,FLOAT16 AXES=DOWN
#include "../common.hlsli"
#include "resample.hlsli"
#include "columns.hlsli"

cbuffer Call : register(b0) {
  float4 means, factors, fills;
  uint threads, first_image, channels, height, width, top, left, rows, columns, reversed;
  uint image_stride, channel_stride, y_stride, x_stride;
};

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  uint above = (top + COPIES - 1) / COPIES, rest = min(thread_number(id), threads - 1);
  uint x = take(rest, width), channel = take(rest, channels), block = take(rest, above + (height - top + COPIES - 1) / COPIES);
  uint y = block < above ? block * COPIES : top + (block - above) * COPIES, end = block < above ? top : height;
  uint plane = rest * image_stride + (reversed ? channels - 1 - channel : channel) * channel_stride;
  float sums[COPIES], values[COPIES];
  EACH(c, COPIES) sums[c] = 0;
  [branch] if (x - left < columns && y - top < rows) filter(plane, x - left, x_stride, block - above, y_stride, rows, sums);
  float mean = pick(means, channel), factor = pick(factors, channel), fill = pick(fills, channel);
  EACH(k, COPIES) values[k] = x - left < columns && y + k - top < rows ? (sums[k] - mean) * factor : fill;
  uint first = (((first_image + rest) * channels + channel) * height + y) * width + x;
  store_column(values, thread_number(id) < threads ? end - y : 0, first, x, width, lane);
}
