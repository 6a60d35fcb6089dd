// max_pool2d with the CPU's indices and NaN, and its backward, in which each cell collects from the windows over it.
// A thread has one window, or one cell, in COPIES planes.
// Variants: TYPE=FLOAT32,FLOAT16 TASK=VALUES,INDICES,BACKWARD
// Variants: TYPE=ANY TASK=INDICES
#include "strided.hlsli"

RWStructuredBuffer<uint> indices : register(u2);
cbuffer Call : register(b0) {
  uint threads, planes, any_type, height, width, out_height, out_width;
  uint kernel_y, kernel_x, stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x;
};

#define ANY any_type
#define VALUES 0
#define INDICES 1
#define BACKWARD 2
#define COPIES 4

void pool(uint plane, uint row, uint column) {
  uint2 best[COPIES];
  uint picked[COPIES];
  EACH(c, COPIES) best[c] = 0, picked[c] = NONE;
  [loop] for (uint i = 0, y = row * stride_y - padding_y; i < kernel_y; ++i, y += dilation_y) {
    [loop] for (uint j = 0, x = column * stride_x - padding_x; j < kernel_x; ++j, x += dilation_x) {
      bool is_inside = y < height && x < width;  // a cell in the padding wraps round, and so fails too
      uint cell = is_inside ? y * width + x : 0;
      EACH(k, COPIES) {
        uint at = min(plane + k, planes - 1) * height * width + cell;
        uint2 value = decoded(BITS(input, at, TYPE), TYPE);
        bool is_greater = TYPE <= HALF ? is_nan(value.x) || (asfloat(value.x) > asfloat(best[k].x) && !is_nan(best[k].x))
                                       : is_less(best[k], value);
        bool wins = is_inside && (picked[k] == NONE || is_greater);
        best[k] = wins ? value : best[k], picked[k] = wins ? cell : picked[k];
      }
    }
  }
  EACH(n, COPIES) [branch] if (plane + n < planes) {
    uint at = ((plane + n) * out_height + row) * out_width + column;
    store(at, encoded(best[n], TYPE), TYPE);
#if TASK == INDICES
    indices[2 * at] = picked[n], indices[2 * at + 1] = 0;
#endif
  }
}

void collect(uint plane, uint row, uint column) {
  uint cell = row * width + column, y = row + padding_y, x = column + padding_x;
  uint reach_y = (kernel_y - 1) * dilation_y, reach_x = (kernel_x - 1) * dilation_x;
  uint top = y > reach_y ? (y - reach_y - 1) / stride_y + 1 : 0, left = x > reach_x ? (x - reach_x - 1) / stride_x + 1 : 0;
  uint bottom = min(y / stride_y + 1, out_height), right = min(x / stride_x + 1, out_width);
  float totals[COPIES];
  EACH(c, COPIES) totals[c] = 0;
  [loop] for (uint i = top; i < bottom; ++i) {
    [loop] for (uint j = left; j < right; ++j) EACH(k, COPIES) {
      uint window = (min(plane + k, planes - 1) * out_height + i) * out_width + j;
      totals[k] += indices[2 * window] == cell ? read_input(window, TYPE) : 0;
    }
  }
  EACH(n, COPIES) [branch] if (plane + n < planes) WRITE(output, (plane + n) * height * width + cell, totals[n], TYPE)
}

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint rest = thread_number(id);
  if (rest >= threads) return;
#if TASK == BACKWARD
  uint column = take(rest, width), row = take(rest, height);
  collect(rest * COPIES, row, column);
#else
  uint column = take(rest, out_width), row = take(rest, out_height);
  pool(rest * COPIES, row, column);
#endif
}
