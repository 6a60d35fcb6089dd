#include "../common.hlsli"

cbuffer Call : register(b0) {
  uint images, channels, height, width;
  uint boxes, pooled_height, pooled_width, dtype;
  float spatial_scale;
  uint described_boxes, with_indices;  // ROI_POOLING pools the first described_boxes
  uint first_add, last_add;            // of the ordered backward
};

#include "boxes.hlsli"

// A box's plan: its state, its image, and for x and y its first cell and the size of a bin.
static const uint PLAN_WORDS = 6;
static const uint BAD = 0, FOR_SHADER = 1, FOR_DESCRIPTOR = 2;

// Bin i's first cell and the cell after its last, counted from the box's start.
uint2 bin_edges(uint i, float bin_size) { return uint2(floor(float(i) * bin_size), ceil(float(i + 1) * bin_size)); }
