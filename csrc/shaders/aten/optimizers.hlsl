// A step of a fused optimizer on one parameter, whose gradient is `input`. COUNT adds the rate to up to eight counters.
// Variants: TYPE=FLOAT32,FLOAT16 TASK=SGD,ADAM
// Variants: TYPE=FLOAT32 TASK=COUNT
#include "strided.hlsli"
#include "functions.hlsli"

#define SGD 0
#define ADAM 1
#define COUNT 2
#define COPIES 4

RWStructuredBuffer<uint> averages : register(u2), squares : register(u3), peaks : register(u4), steps : register(u5);
RWStructuredBuffer<uint> scale : register(u6), overflowed : register(u7);
cbuffer Call : register(b0) {
  float rate, decay, eps, momentum;
  float share, square_share;        // of the gradient in the two averages
  float first_log, second_log;      // of Adam's betas, whose powers would lose the digits of 1 - beta
  uint4 starts;                     // of the parameter, its gradient and the two averages
  uint peaks_start, count, maximizes, is_scaled, may_skip;
  uint is_first, is_nesterov, has_momentum, is_decoupled, has_peaks;
};

void update(uint i, float divisor, float first_bias, float second_bias) {
  uint4 at = starts + i;
  float value = READ(output, at.x, TYPE), grad = read_input(at.y, TYPE) / divisor;
  [branch] if (is_scaled) WRITE(input, at.y, grad, TYPE)
  grad = maximizes ? -grad : grad;
  if (decay != 0 && !is_decoupled) grad += decay * value;
#if TASK == SGD
  [branch] if (has_momentum) {
    float average = is_first ? grad : READ(averages, at.z, TYPE) * momentum + grad * share;
    WRITE(averages, at.z, average, TYPE)
    grad = is_nesterov ? grad + momentum * average : average;
  }
  WRITE(output, at.x, value - rate * grad, TYPE)
#else
  float average = READ(averages, at.z, TYPE), square = READ(squares, at.w, TYPE);
  average += share * (grad - average), square = square * momentum + square_share * grad * grad;
  WRITE(averages, at.z, average, TYPE)
  WRITE(squares, at.w, square, TYPE)
  [branch] if (has_peaks) {
    float peak = READ(peaks, peaks_start + i, TYPE);
    square = peak > square || is_nan(asuint(peak)) ? peak : square;
    WRITE(peaks, peaks_start + i, square, TYPE)
  }
  if (is_decoupled) value *= 1 - rate * decay;
  WRITE(output, at.x, value - rate / first_bias * average / (sqrt(square / second_bias) + eps), TYPE)
#endif
}

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
#if TASK == COUNT
#define COUNTER(i, buffer) [branch] if (lane == i && i < count) buffer[0] = asuint(asfloat(buffer[0]) + rate);
  COUNTER(0, input) COUNTER(1, output) COUNTER(2, averages) COUNTER(3, squares)
  COUNTER(4, peaks) COUNTER(5, steps) COUNTER(6, scale) COUNTER(7, overflowed)
#else
  if (may_skip && asfloat(overflowed[0]) == 1) return;
  float divisor = is_scaled ? asfloat(scale[0]) : 1, step = TASK == ADAM ? asfloat(steps[0]) : 1;
  float first_bias = -exp_less_one(step * first_log), second_bias = -exp_less_one(step * second_log);
  uint first = (thread_number(id) - lane) * COPIES + lane;
  [loop] for (uint i = first; i < min(first + COPIES * LANES, count); i += LANES) update(i, divisor, first_bias, second_bias);
#endif
}
