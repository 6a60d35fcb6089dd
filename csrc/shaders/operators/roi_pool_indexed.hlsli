#include "roi_pool.hlsli"

RWStructuredBuffer<uint> rois : register(u2), indices : register(u3);

// The element of the features that pooled element i came from, or NONE. Nothing here is trusted.
uint source_of(uint i) {
  uint plane = i / (pooled_height * pooled_width), image = image_of(rois[plane / channels * 5]), index = indices[i];
  if (image == NONE || index >= height * width) return NONE;
  return (image * channels + plane % channels) * height * width + index;
}

uint pooled_count() { return boxes * channels * pooled_height * pooled_width; }
