// Stretches each padded mask over its box, with zeros round it. A thread makes COPIES rows of one column.
// Variants: OUTPUT=FLOAT32,FLOAT16
#define COPIES 8
#include "../common.hlsli"
#include "../divide.hlsli"
#include "columns.hlsli"

RWStructuredBuffer<float> boxes : register(u2);
cbuffer Call : register(b0) {
  uint threads, rows, columns, padding, height, width, zero;
  float growth;  // of a box, by its mask's padding
};

// A product that the compiler cannot fuse with a sum, since it does not know that `zero` is 0.
float rounded(float value) { return asfloat(asuint(value) | zero); }

// The first and last pixels along one axis, with torchvision's roundings.
int2 pixels_under(float low, float high) {
  float centre = (high + low) * 0.5, half_side = rounded((high - low) * 0.5 * growth);
  return int2(centre - half_side, centre + half_side);
}

// The cell before a pixel, counted from the mask's own first one, and how far past it the pixel lies.
float2 sample_of(int pixel, int2 ends, uint cells) {
  float padded = cells + 2 * padding, step = divide(padded, float(uint(ends.y - ends.x) + 1));
  float position = clamp(step * (float(uint(pixel - ends.x)) + 0.5) - 0.5, 0, padded - 1);
  return float2(floor(position) - float(padding), frac(position));
}

float cell(uint mask, int y, int x) {
  bool is_inside = uint(y) < rows && uint(x) < columns;
  return is_inside ? read_input(is_inside ? (mask * rows + y) * columns + x : 0, OUTPUT) : 0;
}

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  uint mask = min(thread_number(id), threads - 1), x = take(mask, width), top = take(mask, (height + COPIES - 1) / COPIES) * COPIES;
  float4 box = float4(boxes[4 * mask], boxes[4 * mask + 1], boxes[4 * mask + 2], boxes[4 * mask + 3]);
  bool is_good = all((asuint(box) & 0x7fffffff) <= asuint(16777216.0));
  int2 across = pixels_under(box.x, box.z), down = pixels_under(box.y, box.w);
  float values[COPIES];
  EACH(c, COPIES) values[c] = asfloat(is_good ? 0 : 0x7fc00000u);
  [branch] if (is_good && int(x) >= across.x && int(x) <= across.y && int(top + COPIES) > down.x && int(top) <= down.y) {
    float2 u = sample_of(x, across, columns);
    EACH(k, COPIES) {
      float2 v = sample_of(top + k, down, rows);
      float upper = lerp(cell(mask, v.x, u.x), cell(mask, v.x, u.x + 1), u.y);
      float lower = lerp(cell(mask, v.x + 1, u.x), cell(mask, v.x + 1, u.x + 1), u.y);
      values[k] = int(top + k) >= down.x && int(top + k) <= down.y ? lerp(upper, lower, v.y) : 0;
    }
  }
  store_column(values, thread_number(id) < threads ? height - top : 0, (mask * height + top) * width + x, x, width, lane);
}
