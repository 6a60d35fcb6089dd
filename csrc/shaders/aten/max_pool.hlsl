// max_pool2d with the CPU's indices and NaN, and its backward, in which each cell collects from the windows over it.
#include "strided.hlsli"

RWStructuredBuffer<uint> indices : register(u2);
cbuffer Call : register(b0) {
  uint count, type, backward, height, width, out_height, out_width;
  uint kernel_y, kernel_x, stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x;
};

void pool(uint i) {
  uint plane = i / out_width / out_height * height * width, best_cell = 0xffffffff;
  uint2 best = uint2(0, 0);
  [loop] for (uint tap = 0; tap < kernel_y * kernel_x; ++tap) {
    // A cell in the padding wraps round, and so fails the test too.
    uint y = i / out_width % out_height * stride_y + tap / kernel_x * dilation_y - padding_y;
    uint x = i % out_width * stride_x + tap % kernel_x * dilation_x - padding_x;
    [branch] if (y < height && x < width) {
      uint2 value = decoded(BITS(input, plane + y * width + x, type), type);
      if (best_cell == 0xffffffff || (type <= HALF && is_nan(value.x)) || is_less(rank_of(best, type), rank_of(value, type)))
        best = value, best_cell = y * width + x;
    }
  }
  store(i, encoded(best, type), type);
  indices[2 * i] = best_cell, indices[2 * i + 1] = 0;
}

void collect(uint i) {
  uint cell = i % (height * width), plane = i / (height * width) * out_height * out_width;
  uint y = cell / width + padding_y, x = cell % width + padding_x;
  uint reach_y = (kernel_y - 1) * dilation_y, reach_x = (kernel_x - 1) * dilation_x;
  uint top = y > reach_y ? (y - reach_y - 1) / stride_y + 1 : 0, left = x > reach_x ? (x - reach_x - 1) / stride_x + 1 : 0;
  float total = 0;
  [loop] for (uint row = top; row < min(y / stride_y + 1, out_height); ++row) {
    [loop] for (uint column = left; column < min(x / stride_x + 1, out_width); ++column) {
      uint window = plane + row * out_width + column;
      if (indices[2 * window] == cell) total += asfloat(decoded(BITS(input, window, type), type).x);
    }
  }
  store(i, encoded(uint2(asuint(total), 0), type), type);
}

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint i = thread_number(id);
  if (i >= count) return;
  [branch] if (backward) collect(i);
  else pool(i);
}
