// What all shaders on boxes share. The including file declares `images` and `spatial_scale` first.
#include "../divide.hlsli"

// On the bits, because a compiler may assume that there is no NaN.
bool is_within_reach(float value) { return (asuint(value) & 0x7fffffff) <= asuint(1073741824.0); }

// The image that a batch index names, truncated as in torchvision, or NONE.
uint image_of(uint bits) {
  float index = asfloat(bits);
  if (!is_within_reach(index) || index <= -1) return NONE;
  uint image = uint(max(index, 0));
  return image < images ? image : NONE;
}

// The scaled corners of a box in `input`. A bad one has none, and NONE for its image.
float4 corners_of(uint box, out uint image) {
  float4 corners;
  image = image_of(input[5 * box]);
  EACH(i, 4) {
    corners[i] = asfloat(input[5 * box + 1 + i]) * spatial_scale;
    if (!is_within_reach(corners[i])) image = NONE;
  }
  return image == NONE ? 0 : corners;
}
