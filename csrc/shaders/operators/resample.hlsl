// One pass of a resample. The output is [images, channels, rows, columns / depth, depth], and the input has any strides.
// Variants: INPUT=FLOAT32 OUTPUT=FLOAT32,FLOAT16,UINT8 AXES=ACROSS,DOWN,BOTH
// Variants: INPUT=FLOAT16 OUTPUT=FLOAT32,FLOAT16 AXES=ACROSS,DOWN,BOTH
// Variants: INPUT=UINT8 OUTPUT=FLOAT32,UINT8 AXES=ACROSS,DOWN,BOTH
#include "../common.hlsli"
#include "resample.hlsli"

#define BLOCKS (OUTPUT == FLOAT32 ? 1 : 2)  // of rows, for a thread: narrow elements wait at a barrier together
#define COLUMN (BLOCKS * COPIES)
#include "columns.hlsli"

cbuffer Call : register(b0) {
  uint threads, channels, rows, columns, depth;
  uint image_stride, channel_stride, y_stride, x_stride, depth_stride;
};

// Channels come before blocks of rows, so that the channels of a pixel are read while it is in the cache.
THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  uint rest = min(thread_number(id), threads - 1), column = take(rest, columns), channel = take(rest, channels);
  uint top = take(rest, (rows + COLUMN - 1) / COLUMN) * COLUMN, image = rest, x = column, deep = take(x, depth);
  uint plane = image * image_stride + channel * channel_stride + deep * depth_stride;
  float values[COLUMN], sums[COPIES];
  EACH(part, BLOCKS) {
    filter(plane, x, x_stride, min(top + part * COPIES, rows - 1) / COPIES, y_stride, rows, sums);
    EACH(k, COPIES) values[part * COPIES + k] = sums[k];
  }
  uint first = ((image * channels + channel) * rows + top) * columns + column;
  store_column(values, thread_number(id) < threads ? rows - top : 0, first, column, columns, lane);
}
