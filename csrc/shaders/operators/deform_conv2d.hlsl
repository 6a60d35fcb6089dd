// Deformable convolution's columns for a tile, and their gradients. A tile is a range of all images' pixels, and its
// columns are [channels, kernel, tile_pixels].
#define TAPS 2
#include "sampling.hlsli"

RWStructuredBuffer<uint> offset : register(u3), mask : register(u4), grad_mask : register(u5);
cbuffer Call : register(b0) {
  uint task, threads;
  uint runs, first, count;  // a channel has `runs` threads, each of which takes `count` of the tile's pixels
  uint first_pixel, tile_pixels, channels, offset_groups, has_mask;
  uint y_input, y_output, y_kernel, y_stride, y_padding, y_dilation;
  uint x_input, x_output, x_kernel, x_stride, x_padding, x_dilation;
};

bool is_beyond(float position, uint size) { return !is_nan(position) && (position <= -1 || position >= float(size)); }

// One place of the kernel, for one of the tile's pixels and some channels of one offset group.
// For the slopes, `output` is the gradient of the offsets.
void visit(uint in_tile, uint place, uint first_channel, uint channel_count) {
  uint pixels = y_output * x_output, kernel = y_kernel * x_kernel;
  uint image = (first_pixel + in_tile) / pixels, pixel = (first_pixel + in_tile) % pixels;
  uint row = (image * offset_groups + first_channel / (channels / offset_groups)) * kernel + place;
  uint mask_at = row * pixels + pixel, y_at = 2 * row * pixels + pixel, x_at = y_at + pixels;
  int top = int(pixel / x_output * y_stride + place / x_kernel * y_dilation) - int(y_padding);
  int left = int(pixel % x_output * x_stride + place % x_kernel * x_dilation) - int(x_padding);
  float2 position = float2(left, top) + asfloat(uint2(offset[x_at], offset[y_at]));
  float scale = 1;
  [branch] if (has_mask) scale = asfloat(mask[mask_at]);

  // torchvision drops a sample that lies a whole cell outside, but still differentiates it by its offset.
  bool dropped = is_beyond(position.x, x_input) || is_beyond(position.y, y_input);
  if (dropped && task != SLOPES) position = float2(-2, -2);
  Taps x = linear_taps(position.x, x_input), y = linear_taps(position.y, y_input);
  float3 sums = 0;
  [loop] for (uint channel = first_channel; channel < first_channel + channel_count; ++channel) {
    Plane plane = plane_at((image * channels + channel) * y_input * x_input, x_input, 1);
    uint element = (channel * kernel + place) * tile_pixels + in_tile;
    [branch] if (task == SPREAD) {
      spread(plane, x, y, asfloat(grad[element]) * scale);
    } else {
      float3 found = sample_of(plane, x, y);
      [branch] if (task == SAMPLE) output[element] = asuint(found.x * scale);
      else sums += found * asfloat(grad[element]);
    }
  }
  if (task == SLOPES) {
    output[x_at] = asuint(sums.y * scale);
    output[y_at] = asuint(sums.z * scale);
    [branch] if (has_mask) grad_mask[mask_at] = dropped ? 0 : asuint(sums.x);
  }
}

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint thread = thread_number(id), width = task == SLOPES ? channels / offset_groups : 1;
  if (thread >= threads) return;
  [loop] for (uint i = 0; i < count; ++i) {
    [loop] for (uint place = 0; place < y_kernel * x_kernel; ++place)
      visit(first + thread % runs + i, place, thread / runs * width, width);
  }
}
