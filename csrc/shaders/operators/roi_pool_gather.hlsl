// The cells that the indices name: the adjoint of the backward. Nothing here is trusted.
// Variants: OUTPUT=FLOAT32,FLOAT16
#define COPIES 4

#include "roi_pool.hlsli"
#include "columns.hlsli"

RWStructuredBuffer<uint> rois : register(u2), indices : register(u3);

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  uint box = min(thread_number(id), threads - 1), bins = pooled_height * pooled_width, bin = take(box, bins);
  uint channel = take(box, (channels + COPIES - 1) / COPIES) * COPIES, image = image_of(rois[5 * box]);
  uint count = thread_number(id) < threads ? channels - channel : 0, first = (box * channels + channel) * bins + bin;
  float values[COPIES];
  EACH(k, COPIES) {
    uint cell = indices[first + (k < count ? k * bins : 0)];
    values[k] = 0;
    [branch] if (k < count && image != NONE && cell < height * width)
      values[k] = read_input((image * channels + channel + k) * height * width + cell, OUTPUT);
  }
  store_column(values, count, first, bin, bins, lane);
}
