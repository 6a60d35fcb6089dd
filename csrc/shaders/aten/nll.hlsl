// The negative log-likelihood of [images, classes, cells]. PICK gives each sample's loss, or each thread's sums of losses
// and weights, which FINISH adds up. BACKWARD writes each sample's slope into a cleared tensor.
// Variants: TASK=PICK,FINISH,BACKWARD
#include "../common.hlsli"
#include "../divide.hlsli"
#include "lines.hlsli"

#define PICK 0
#define FINISH 1
#define BACKWARD 2

RWStructuredBuffer<uint> targets : register(u2), weights : register(u3), total : register(u4), bad : register(u5);
cbuffer Call : register(b0) {
  LINES;
  uint threads, samples, classes, cells, type, total_type, has_weights, ignored_low, ignored_high, is_reduced, is_mean;
};

// Where the sample's class lies, or NONE if it is ignored or bad.
uint place_of(uint i, out float weight, out bool is_bad) {
  uint target = targets[2 * i], high = targets[2 * i + 1], image = i, cell = take(image, cells);
  bool is_ignored = target == ignored_low && high == ignored_high, counts = !is_ignored && !high && target < classes;
  is_bad = !is_ignored && !counts;
  weight = has_weights ? READ(weights, counts && has_weights ? target : 0, type) : 1;
  return counts ? (image * classes + target) * cells + cell : NONE;
}

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  float2 sums = 0;
#if TASK == FINISH
  FIND_LINE(id, lane)
  ALONG(sums += is_inside ? asfloat(uint2(input[2 * at], input[2 * at + 1])) : 0)
  sums = TEAM_SUM(sums, 0);
  if (!count || member) return;
  WRITE(output, 0, is_mean ? divide(sums.x, sums.y) : sums.x, type)
  WRITE(total, 0, sums.y, total_type)
#else
  uint own = thread_number(id);
  if (own >= threads) return;
  [loop] for (uint i = own; i < samples; i += threads) {
    float weight;
    bool is_bad;
    uint at = place_of(i, weight, is_bad);
#if TASK == PICK
    [branch] if (is_bad) bad[0] = asuint(1.0);
    [branch] if (at != NONE) sums += weight * float2(-read_input(at, type), 1);
#else
    float grad = read_input(is_reduced ? 0 : i, type), share = is_mean ? READ(total, 0, total_type) : 1;
    [branch] if (at != NONE) WRITE(output, at, -weight * divide(grad, share), type)
#endif
  }
#if TASK == PICK
  [branch] if (is_reduced) output[2 * own] = asuint(sums.x), output[2 * own + 1] = asuint(sums.y);
  else WRITE(output, own, sums.x, type)
#endif
#endif
}
