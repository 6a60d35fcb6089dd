#include "../common.hlsli"

cbuffer Call : register(b0) {
  uint images, channels, height, width;
  uint boxes, pooled_height, pooled_width, threads;
  float spatial_scale;
  uint described_boxes;  // ROI_POOLING pools the first so many
  uint slots;            // how many boxes are worked on at once
  uint skips_bad;        // whether a bad box keeps the output that it has, and does not get NaN
  uint first_box, run;   // of the backward
};

#include "boxes.hlsli"

// A box's plan: its image or NONE, and for x and y its first cell and the size of a bin.
static const uint PLAN_WORDS = 5;

// Bin i's first cell and the cell after its last, counted from the box's start.
uint2 bin_edges(uint i, float bin_size) { return uint2(floor(float(i) * bin_size), ceil(float(i + 1) * bin_size)); }
