// What VALUE_SCALE_2D refuses: any channel count, a scale per channel, tensor values, uint8, the inverse.
#include "../common.hlsli"

RWStructuredBuffer<float> scales : register(u2), biases : register(u3);
cbuffer Call : register(b0) { uint count, input_dtype, output_dtype, plane_size, scale_count, bias_count, inverse; };

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint at = thread_number(id), first = at << output_dtype, word = 0;
  if (first >= count) return;
  [loop] for (uint i = first; i < min(first + (1u << output_dtype), count); ++i) {
    uint plane = i / plane_size;
    float value = read_input(i, input_dtype), scale = scales[plane % scale_count], bias = biases[plane % bias_count];
    [branch] if (inverse) value = (value - bias) / scale;
    else value = value * scale + bias;
    word |= encode(value, i, output_dtype);
  }
  output[at] = word;
}
