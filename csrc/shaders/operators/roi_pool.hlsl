// Pools the boxes that ROI_POOLING did not, and gives the indices that it cannot.
#include "roi_pool.hlsli"

RWStructuredBuffer<uint> plan : register(u2), indices : register(u3);

// Bin i's cells on the axis whose plan is at `at`.
uint2 cells_of(uint i, uint at, uint size) {
  int start = asint(plan[at]);
  uint before = uint(max(-start, 0));  // unsigned throughout: an edge can pass 2^31
  return min(max(bin_edges(i, asfloat(plan[at + 1])), before) + asuint(start), size);
}

float pool(uint i, uint at, out uint index) {
  index = NONE;
  if (plan[at] == BAD) return asfloat(0x7fc00000u);
  uint row = i / pooled_width;
  uint2 x = cells_of(i % pooled_width, at + 2, width), y = cells_of(row % pooled_height, at + 4, height);
  if (x.x >= x.y || y.x >= y.y) return 0;
  uint plane = (plan[at + 1] * channels + row / pooled_height % channels) * height * width;
  float best = asfloat(0xff7fffffu);  // -FLT_MAX
  [loop] for (uint h = y.x; h < y.y; ++h)
    [loop] for (uint cell = h * width + x.x; cell < h * width + x.y; ++cell) {
      float value = read_input(plane + cell, dtype);
      if (value > best) {
        best = value;
        index = cell;
      }
    }
  return best;
}

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint word = thread_number(id), first = word << dtype, per_box = channels * pooled_height * pooled_width;
  [loop] for (uint i = first; i < min(first + (1u << dtype), boxes * per_box); ++i) {
    uint at = i / per_box * PLAN_WORDS, shift = (i & dtype) * 16, mask = dtype == FLOAT16 ? 0xffffu << shift : NONE;
    if (plan[at] == FOR_DESCRIPTOR) {
      // A float16 bin with nothing to pick is -inf, where the descriptor gives the lowest finite half.
      if (dtype == FLOAT32) continue;
      if ((output[word] & mask) != 0xfbffu << shift) continue;
    }
    uint index;
    float best = pool(i, at, index);
    output[word] = (output[word] & ~mask) | encode(best, i, dtype);
    if (with_indices) indices[i] = index;
  }
}
