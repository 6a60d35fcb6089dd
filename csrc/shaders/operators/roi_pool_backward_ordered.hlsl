// The deterministic backward: one thread for each channel, adding in the CPU's order.
#include "roi_pool_indexed.hlsli"

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint channel = thread_number(id), bins = pooled_height * pooled_width;
  if (channel >= channels) return;
  [loop] for (uint add = first_add; add < last_add; ++add) {
    uint i = (add / bins * channels + channel) * bins + add % bins, at = source_of(i);
    if (at != NONE) output[at] = asuint(asfloat(output[at]) + read_input(i, dtype));
  }
}
