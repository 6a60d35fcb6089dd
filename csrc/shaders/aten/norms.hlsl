// The middle of batch and group norm. `input` has the pairs that totals.hlsl made of each plane's parts. A line here is
// all the pairs of one mean: a channel's in every image, or a group's. FORWARD and BACKWARD leave four floats for each
// of those planes, which pointwise.hlsl applies. PARAMETERS sums the gradients of a channel's weight and bias.
// Variants: TASK=FORWARD,BACKWARD,PARAMETERS
#include "../common.hlsli"
#include "../divide.hlsli"
#include "lines.hlsli"

#define FORWARD 0
#define BACKWARD 1
#define PARAMETERS 2

RWStructuredBuffer<uint> weights : register(u2), biases : register(u3), means : register(u4), factors : register(u5);
RWStructuredBuffer<uint> running_means : register(u6), running_variances : register(u7);
cbuffer Call : register(b0) {
  float eps, momentum;
  LINES;
  uint parameter_type, has_weights, has_biases, has_factors, has_running_means, has_running_variances;
  uint is_frozen;  // then `means` are running ones, and `factors` are their variances
  uint channels, cells, plane_parts, plane_span, line_stride, plane_stride, mean_count, planes_per_mean;
};

uint plane_of(uint i) { return slot * line_stride + i * plane_stride; }
float weight_of(uint plane) { return has_weights ? READ(weights, plane % channels * has_weights, parameter_type) : 1; }

float factor_of(uint i) {
  float stored = READ(factors, i * has_factors, parameter_type);
  return !has_factors ? 1 : is_frozen ? 1 / sqrt(stored + eps) : stored;
}

#define SUM(total, term, round) \
  float2 total = 0; \
  [loop] for (uint step##round = member; step##round < count; step##round += team) { \
    uint rest = step##round, part = take(rest, plane_parts), plane = plane_of(rest), at = 2 * (plane * plane_parts + part); \
    float2 pair = asfloat(uint2(input[at], input[at + 1])); \
    float size = part_length(part, cells, plane_span); \
    total += term; \
  } \
  total = TEAM_SUM(total, round)

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  FIND_LINE(id, lane)
  uint planes = count / plane_parts;
  float elements = float(planes) * cells;
#if TASK == PARAMETERS
  SUM(total, pair * float2(1, factor_of(plane / planes_per_mean % mean_count)), 0);
  if (!count || member) return;
  WRITE(biases, slot, total.x, parameter_type)
  WRITE(weights, slot, total.y, parameter_type)
#else
  float mean = READ(means, slot, parameter_type), factor = factor_of(slot), shift = 0, slope = 0;
  [branch] if (!is_frozen) {
#if TASK == FORWARD
    SUM(total, pair.x * size, 0);
    mean = divide(total.x, elements);
    SUM(squares, pair.y + size * (pair.x - mean) * (pair.x - mean), 1);
    factor = 1 / sqrt(squares.x / elements + eps);
    [branch] if (count && !member) {
      WRITE(means, slot, mean, parameter_type)
      WRITE(factors, slot, factor, parameter_type)
      [branch] if (has_running_means)
        WRITE(running_means, slot, READ(running_means, slot, parameter_type) * (1 - momentum) + mean * momentum, parameter_type)
      float kept = READ(running_variances, slot * has_running_variances, parameter_type) * (1 - momentum);
      [branch] if (has_running_variances)
        WRITE(running_variances, slot, kept + squares.x / (elements - 1) * momentum, parameter_type)
    }
#else
    SUM(total, pair * weight_of(plane), 0) * (-factor / elements);
    shift = total.x, slope = total.y * factor * factor;
#endif
  }
  [loop] for (uint i = member; i < planes; i += team) {
    uint plane = plane_of(i);
    output[4 * plane] = asuint(TASK == BACKWARD && is_frozen ? 0 : mean);
    output[4 * plane + 1] = asuint(factor * weight_of(plane));
    output[4 * plane + 2] = asuint(has_biases ? READ(biases, plane % channels * has_biases, parameter_type) : shift);
    output[4 * plane + 3] = asuint(slope);
  }
#endif
}
