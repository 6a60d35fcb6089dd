// roi_align_plan.hlsl places each box's samples once, and leaves a plan of each bin's weights along each axis.
#include "../common.hlsli"

cbuffer Call : register(b0) {
  uint images, channels, height, width;
  uint boxes, pooled_height, pooled_width, threads;
  float spatial_scale;
  uint ratio, aligned, zero;
  uint skips_bad;              // whether a bad box keeps the output that it has, and does not get NaN
  uint first_box, plan_words;  // the plans are those of `boxes` from this one on, and each has so many words
};

// A plan starts with the box's image or NONE. Then, for y and for x, come its start, its bins in a cell, and how far a
// bin's samples keep from its ends. Each bin of y and then of x has three words: where its taps are, how many there are,
// and its first cell. DENSE taps are the weights of that cell and the following ones. Others are a cell and its weight.
static const uint AXIS_WORDS = 3, BIN_WORDS = 3, FIRST_BIN = 1 + 2 * AXIS_WORDS;
static const uint DROPS = 0x80000000;    // in a count: a sample is off the map
static const uint SKIPPED = 0x80000000;  // -0, as the weight of a cell that lies between the samples
