// One thread for each gradient, adding into float32 sums in whatever order the threads arrive.
#include "roi_pool_indexed.hlsli"

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint i = thread_number(id);
  if (i >= pooled_count()) return;
  uint at = source_of(i);
  if (at != NONE) add_to_output(at, read_input(i, dtype));
}
