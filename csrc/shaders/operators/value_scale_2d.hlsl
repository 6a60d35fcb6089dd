// What VALUE_SCALE_2D refuses. A thread makes WORDS words whose elements have the same channels, so it looks those up
// once. In PLANES a group stays in one plane of the output. In CYCLES a thread's words lie whole cycles of channels apart.
// Variants: INPUT=FLOAT32,UINT8 OUTPUT=FLOAT32 WALK=PLANES,CYCLES INVERSE=0,1
// Variants: INPUT=FLOAT16 OUTPUT=FLOAT16 WALK=PLANES,CYCLES INVERSE=0,1
// Variants: INPUT=FLOAT16 OUTPUT=FLOAT32 WALK=CYCLES INVERSE=0
// Variants: INPUT=FLOAT32 OUTPUT=FLOAT16 WALK=CYCLES INVERSE=0
#include "../common.hlsli"

#define PLANES 0
#define CYCLES 1
#define WORDS 16

RWStructuredBuffer<float> scales : register(u2), biases : register(u3);
cbuffer Call : register(b0) {
  float4 few_scales, few_biases;  // up to four numbers need no buffer
  uint scales_are_few, biases_are_few, scale_step, bias_step;  // a step is 0 if one value serves all channels
  uint count, channels, plane_size;
  uint channel_stride, pixel_stride, groups;  // of PLANES: the input's strides, and the groups in a plane
  uint stride;                                // of CYCLES, in words
};

void look_up(uint channel, out float scale, out float bias) {
  scale = pick(few_scales, channel * scale_step), bias = pick(few_biases, channel * bias_step);
  [branch] if (!scales_are_few) scale = scales[channel * scale_step];
  [branch] if (!biases_are_few) bias = biases[channel * bias_step];
}

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  const uint per_word = 1u << OUTPUT;
  float scale, bias, second_scale, second_bias;  // of a word's elements
  // The thread's share of the output is among the `size` elements from `start` on.
#if WALK == PLANES
  uint rest = thread_number(id) / LANES, channel = take(rest, channels), group = take(rest, groups);
  uint start = (rest * channels + channel) * plane_size, size = plane_size, step = LANES, spacing = pixel_stride;
  uint word = (start >> OUTPUT) + group * LANES * WORDS + lane, source = rest * channels * size + channel * channel_stride;
  if (start >= count) return;
  look_up(channel, scale, bias);
  second_scale = scale, second_bias = bias;
#else
  uint rest = thread_number(id), place = take(rest, stride);
  uint start = 0, size = count, step = stride, spacing = 1, word = rest * stride * WORDS + place, source = 0;
  uint2 planes = (place * per_word + uint2(0, 1)) / plane_size % channels;
  look_up(planes.x, scale, bias);
  look_up(planes.y, second_scale, second_bias);
#endif

  // All loads come before the stores, which a driver must assume to overlap them.
  uint first = (word << OUTPUT) - start, bits[WORDS];
  EACH(k, WORDS) {
    bits[k] = 0;
    EACH(i, per_word) {
      float value = read_input(source + min(first + (k * step << OUTPUT) + i, size - 1) * spacing, INPUT);
      float factor = i ? second_scale : scale, offset = i ? second_bias : bias;
      bits[k] |= encode(INVERSE ? (value - offset) / factor : value * factor + offset, OUTPUT) << i * 16;
    }
  }
  EACH(n, WORDS) {
    uint at = first + (n * step << OUTPUT);
#if OUTPUT == FLOAT32
    if (at < size) output[word + n * step] = bits[n];
#else
    uint mask = (at < size ? 0xffff : 0) | (at + 1 < size ? 0xffff0000 : 0);
    if (mask) write_word(word + n * step, bits[n] & mask, mask);
#endif
  }
}
