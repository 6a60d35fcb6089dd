// Works out each box's geometry as torchvision does. With DESCRIBED, ROI_POOLING gets the box already rounded. Where its
// integer bin edges would differ, it gets a harmless one, and the box goes on the list of those to redo.
// Variants: DESCRIBED=0,1
#include "roi_pool.hlsli"

RWStructuredBuffer<float> rounded : register(u2);
RWStructuredBuffer<uint> redone : register(u3);  // their count, and then their numbers

// Halves go away from zero. There is no sum here that a GPU could fuse with the product before it.
int round_corner(float value) {
  int size = int((uint(abs(value) * 2) + 1) >> 1);
  return value < 0 ? -size : size;
}

// Writes the plan of one axis. Returns its first and last cell, and whether the descriptor would agree.
int3 plan_axis(float low, float high, uint pooled, uint at) {
  int start = round_corner(low), end = max(round_corner(high), start);
  uint side = uint(end - start) + 1;
  float bin_size = divide(float(side), float(pooled));
  output[at] = asuint(start);
  output[at + 1] = asuint(bin_size);
  bool agrees = DESCRIBED && start >= -2048 && end <= 2048;  // so that its products cannot overflow
  [loop] for (uint i = 0; agrees && i < pooled; ++i)
    agrees = all(bin_edges(i, bin_size) == uint2(i * side, (i + 1) * side + pooled - 1) / pooled);
  return int3(start, end, agrees);
}

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint box = thread_number(id), at = box * PLAN_WORDS, image;
  if (box >= boxes) return;
  float4 corners = corners_of(box, image);
  int3 x = plan_axis(corners.x, corners.z, pooled_width, at + 1);
  int3 y = plan_axis(corners.y, corners.w, pooled_height, at + 3);
  output[at] = image;
#if DESCRIBED
  bool is_described = box < described_boxes && image <= 2048 && x.z && y.z;
  float fields[5] = {float(image), float(x.x), float(y.x), float(x.y), float(y.y)};
  EACH(i, 5) rounded[5 * box + i] = is_described ? fields[i] : 0;
  if (is_described) return;
  uint place;
  InterlockedAdd(redone[0], 1, place);
  redone[1 + place] = box;
#endif
}
