// What all shaders on boxes share. The including file declares `images` and `spatial_scale` first.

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

// The nearest float to a / b, for b of at least 1. A GPU's own division may be a few ulps off, so its remainder
// corrects it.
float divide(float a, float b) {
  uint top = (asuint(a) & 0x7fffff) | 0x800000, bottom = (asuint(b) & 0x7fffff) | 0x800000, below = top < bottom;
  int exponent = int((asuint(a) >> 23) & 0xff) - int(asuint(b) >> 23) + 126 - int(below);
  uint quotient = uint(float(top << below) / float(bottom) * 8388608.0) - 7;
  uint rest = (top << (23 + below)) - quotient * bottom;
  [unroll] for (uint step = 8; step > 0; step >>= 1) {
    uint fits = rest >= step * bottom ? step : 0;
    quotient += fits;
    rest -= fits * bottom;
  }
  if (2 * rest + (quotient & 1) > bottom) ++quotient;
  return exponent < 0 ? 0 : asfloat((asuint(a) & 0x80000000) + (uint(exponent) << 23) + quotient);
}
