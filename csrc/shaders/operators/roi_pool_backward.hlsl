// Adds gradients into float32 sums. A thread takes a run of bins, in one channel of every `slots`-th box.
// It merges additions that follow each other to one cell, and only so many threads can meet on a cell. So the retries of
// add_to_output do not grow with the number of boxes. ORDERED has a thread for each channel, which adds as the CPU does.
// Variants: INPUT=FLOAT32,FLOAT16 ORDERED=0,1
#include "roi_pool.hlsli"

#define AT_ONCE 7

RWStructuredBuffer<uint> rois : register(u2), indices : register(u3);

THREADS void main(uint3 id : SV_DispatchThreadID) {
  if (thread_number(id) >= threads) return;
  uint rest = thread_number(id), bins = pooled_height * pooled_width, first = take(rest, (bins + run - 1) / run) * run;
  uint channel = take(rest, channels), length = min(run, bins - first), target = NONE;
  float sum = 0;
  [loop] for (uint box = first_box + rest; box < boxes; box += slots) {
    uint image = image_of(rois[5 * box]), plane = (image * channels + channel) * height * width;
    uint start = (box * channels + channel) * bins + first, end = image == NONE ? start : start + length;
    [loop] for (uint i = start; i < end; i += AT_ONCE) {
      uint cells[AT_ONCE];
      float grads[AT_ONCE];
      EACH(j, AT_ONCE) cells[j] = indices[min(i + j, end - 1)], grads[j] = read_input(min(i + j, end - 1), INPUT);
      EACH(k, AT_ONCE) {
        [branch] if (i + k < end && cells[k] < height * width) {
          uint at = plane + cells[k];
#if ORDERED
          output[at] = asuint(asfloat(output[at]) + grads[k]);
#else
          [branch] if (at != target && target != NONE) add_to_output(target, sum);
          sum = at == target ? sum + grads[k] : grads[k], target = at;
#endif
        }
      }
    }
  }
  if (target != NONE) add_to_output(target, sum);
}
