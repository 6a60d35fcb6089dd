// Places a bin's samples with torchvision's roundings, because the rule that drops one is a step.
#include "../common.hlsli"

RWStructuredBuffer<uint> rois : register(u2);
cbuffer Call : register(b0) {
  uint images, channels, height, width;
  uint boxes, pooled_height, pooled_width, dtype;
  float spatial_scale;
  uint ratio, aligned, zero;
  uint threads;
  uint first_bin, bin_count;  // of the backward
};

#include "boxes.hlsli"

// A product that the compiler cannot fuse with a sum, since it does not know that `zero` is 0.
float rounded(float value) { return asfloat(asuint(value) | zero); }

// One bin along one axis. Samples outside [first, last) are surely off the map.
struct Side {
  float start, size, samples;
  uint first, last;
};

Side side_of(float low, float high, uint bin, uint bins, uint cells) {
  Side side;
  float offset = aligned ? 0.5 : 0, start = rounded(rounded(low) - offset), length = rounded(rounded(high) - offset) - start;
  side.size = divide(aligned ? length : max(length, 1), float(bins));
  side.start = rounded(start + rounded(float(bin) * side.size));
  side.samples = ratio ? float(ratio) : max(ceil(side.size), 0);
  side.first = 0;
  side.last = uint(side.samples);
  if (!ratio && side.samples > 1) {  // so that a huge box costs only the cells that it covers
    float density = side.samples / side.size, margin = 2 + abs(side.start) / 1048576;
    side.first = uint(clamp((-side.start - margin) * density, 0, side.samples));
    side.last = uint(clamp((float(cells) - side.start + margin) * density, 0, side.samples));
  }
  return side;
}

// A sample's two cells, and the weight of the second.
struct Taps {
  bool kept;
  uint low, high;
  float fraction;
};

Taps taps_of(Side side, uint i, uint cells) {
  Taps taps;
  float position = side.start + divide(rounded(float(i) + 0.5) * side.size, side.samples);
  taps.kept = position >= -1 && position <= float(cells);
  position = clamp(position, 0, float(cells - 1));
  taps.low = min(uint(position), cells - 1);
  taps.high = min(taps.low + 1, cells - 1);
  taps.fraction = position - float(taps.low);
  return taps;
}

struct Bin {
  uint plane;  // where its features start, or NONE for a bad box
  Side y, x;
};

Bin bin_of(uint box, uint channel, uint index) {
  Bin bin;
  uint at = 5 * box, image = image_of(rois[at]);
  float4 corners = asfloat(uint4(rois[at + 1], rois[at + 2], rois[at + 3], rois[at + 4])) * spatial_scale;
  bin.plane = image != NONE && are_good(corners) ? (image * channels + channel) * height * width : NONE;
  bin.y = side_of(corners.y, corners.w, index / pooled_width, pooled_height, height);
  bin.x = side_of(corners.x, corners.z, index % pooled_width, pooled_width, width);
  return bin;
}
