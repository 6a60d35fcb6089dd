// Multi-scale deformable attention. `input` is the value, [images, cells, heads, depth].
#define TAPS 2
#include "sampling.hlsli"

RWStructuredBuffer<uint> locations : register(u3), weights : register(u4), grad_weights : register(u5);
RWStructuredBuffer<uint> levels : register(u6);  // for each point: its level's height, width and first cell
cbuffer Call : register(b0) {
  uint task, threads, zero;
  uint runs, first, count;  // a channel has `runs` threads, each of which takes `count` queries
  uint cells, heads, depth, queries, points;
};

// By way of grid_sample's coordinates, so that it rounds as the definition does.
Taps taps_of(uint location, uint size) {
  float shifted = rounded(rounded(rounded(2 * asfloat(location), zero) - 1, zero) + 1, zero);
  return linear_taps(rounded(shifted * (0.5 * float(size)), zero) - 0.5, size);
}

// `channel` counts through all heads.
Plane plane_of(uint image, uint channel, uint number) {
  uint stride = heads * depth;
  return plane_at((image * cells + levels[3 * number + 2]) * stride + channel, levels[3 * number + 1] * stride, stride);
}

void sample_or_spread(uint image, uint query, uint channel) {
  uint row = (image * queries + query) * heads + channel / depth, element = row * depth + channel % depth;
  float sum = 0;
  [loop] for (uint number = 0; number < points; ++number) {
    uint at = row * points + number;
    Taps x = taps_of(locations[2 * at], levels[3 * number + 1]), y = taps_of(locations[2 * at + 1], levels[3 * number]);
    Plane plane = plane_of(image, channel, number);
    [branch] if (task == SAMPLE) sum += sample_of(plane, x, y).x * asfloat(weights[at]);
    else spread(plane, x, y, asfloat(grad[element]) * asfloat(weights[at]));
  }
  if (task == SAMPLE) output[element] = asuint(sum);
}

// `output` is the gradient of the locations.
void slopes(uint at) {
  uint row = at / points, number = at % points, height = levels[3 * number], width = levels[3 * number + 1];
  Taps x = taps_of(locations[2 * at], width), y = taps_of(locations[2 * at + 1], height);
  Plane plane = plane_of(row / heads / queries, row % heads * depth, number);
  float3 sums = 0;
  [loop] for (uint c = 0; c < depth; ++c) {
    sums += sample_of(plane, x, y) * asfloat(grad[row * depth + c]);
    ++plane.start;
  }
  grad_weights[at] = asuint(sums.x);
  output[2 * at] = asuint(sums.y * asfloat(weights[at]) * float(width));
  output[2 * at + 1] = asuint(sums.z * asfloat(weights[at]) * float(height));
}

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint thread = thread_number(id), channels = heads * depth;
  if (thread >= threads) return;
  [branch] if (task == SLOPES) {
    slopes(thread);
  } else {
    [loop] for (uint i = 0; i < count; ++i)
      sample_or_spread(thread / channels / runs, first + thread / channels % runs + i, thread % channels);
  }
}
