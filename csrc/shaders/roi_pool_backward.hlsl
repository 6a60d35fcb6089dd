// One thread for each gradient, adding into float32 sums in whatever order the threads arrive.
#include "roi_pool_indexed.hlsli"

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint i = thread_number(id);
  if (i >= pooled_count()) return;
  uint at = source_of(i);
  if (at == NONE) return;
  float grad = read_input(i, dtype);
  uint seen = output[at], expected;
  [loop] do {  // there is no atomic float add
    expected = seen;
    InterlockedCompareExchange(output[at], expected, asuint(asfloat(expected) + grad), seen);
  } while (seen != expected);
}
