// The cells that the indices name: the adjoint of the backward.
#include "roi_pool_indexed.hlsli"

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint word = thread_number(id), first = word << dtype, bits = 0;
  if (first >= pooled_count()) return;
  [loop] for (uint i = first; i < min(first + (1u << dtype), pooled_count()); ++i) {
    uint at = source_of(i);
    if (at != NONE) bits |= encode(read_input(at, dtype), i, dtype);
  }
  output[word] = bits;
}
