#include "common.hlsli"

cbuffer Call : register(b0) {
  uint images, channels, height, width;
  uint boxes, pooled_height, pooled_width, dtype;
  float spatial_scale;
  uint described_boxes, with_indices;  // ROI_POOLING pools the first described_boxes
  uint first_add, last_add;            // of the ordered backward
};

// A box's plan: its state, its image, and for x and y its first cell and the size of a bin.
static const uint PLAN_WORDS = 6;
static const uint BAD = 0, FOR_SHADER = 1, FOR_DESCRIPTOR = 2;
static const uint NONE = 0xffffffff;

// On the bits, because a compiler may assume that there is no NaN.
bool is_within(float value, float limit) { return (asuint(value) & 0x7fffffff) <= asuint(limit); }

// The image that a batch index names, truncated as in torchvision, or NONE.
uint image_of(uint bits) {
  float index = asfloat(bits);
  if (!is_within(index, 1073741824.0) || index <= -1) return NONE;
  uint image = uint(max(index, 0));
  return image < images ? image : NONE;
}

// Bin i's first cell and the cell after its last, counted from the box's start.
uint2 bin_edges(uint i, float bin_size) { return uint2(floor(float(i) * bin_size), ceil(float(i + 1) * bin_size)); }
