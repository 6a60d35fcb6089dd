// For each box: torchvision's geometry, and whether ROI_POOLING's integer bin edges are the same.
// The descriptor gets the box already rounded, or else a harmless one.
#include "roi_pool.hlsli"

RWStructuredBuffer<uint> rounded : register(u2);  // six elements a box, so that no two boxes share a word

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
  bool agrees = start >= -2048 && end <= 2048;  // whole numbers that float16 holds
  [loop] for (uint i = 0; agrees && i < pooled; ++i)
    agrees = all(bin_edges(i, bin_size) == uint2(i * side, (i + 1) * side + pooled - 1) / pooled);
  return int3(start, end, agrees);
}

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint box = thread_number(id), at = box * PLAN_WORDS;
  if (box >= boxes) return;
  uint image = image_of(input[5 * box]), state = BAD;
  float4 corners = asfloat(uint4(input[5 * box + 1], input[5 * box + 2], input[5 * box + 3], input[5 * box + 4])) * spatial_scale;
  float fields[6] = {0, 0, 0, 0, 0, 0};
  if (image != NONE && are_good(corners)) {
    int3 x = plan_axis(corners.x, corners.z, pooled_width, at + 2);
    int3 y = plan_axis(corners.y, corners.w, pooled_height, at + 4);
    state = box < described_boxes && image <= 2048 && x.z && y.z ? FOR_DESCRIPTOR : FOR_SHADER;
    if (state == FOR_DESCRIPTOR) {
      fields[0] = image;
      fields[1] = x.x;
      fields[2] = y.x;
      fields[3] = x.y;
      fields[4] = y.y;
    }
  }
  output[at] = state;
  output[at + 1] = image;
  [unroll] for (uint i = 0; i < 6; i += 2) {
    if (dtype == FLOAT16) {
      rounded[3 * box + i / 2] = encode(fields[i], 0, FLOAT16) | encode(fields[i + 1], 1, FLOAT16);
    } else {
      rounded[6 * box + i] = asuint(fields[i]);
      rounded[6 * box + i + 1] = asuint(fields[i + 1]);
    }
  }
}
