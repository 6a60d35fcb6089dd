// Softmax and layer norm: a team goes over its line in float32, and then writes it.
// For a backward `input` is the gradient, and `second` the softmax's result or the norm's input.
// Variants: TYPE=FLOAT32,FLOAT16 TASK=SOFTMAX,LOG_SOFTMAX,SOFTMAX_BACKWARD,LOG_SOFTMAX_BACKWARD,NORM,NORM_BACKWARD
#include "strided.hlsli"
#include "functions.hlsli"
#include "lines.hlsli"

#define SOFTMAX 0
#define LOG_SOFTMAX 1
#define SOFTMAX_BACKWARD 2
#define LOG_SOFTMAX_BACKWARD 3
#define NORM 4
#define NORM_BACKWARD 5

RWStructuredBuffer<uint> second : register(u2), weights : register(u3), biases : register(u4);
RWStructuredBuffer<uint> means : register(u5), factors : register(u6), pairs : register(u7);
cbuffer Call : register(b0) {
  float eps;
  LINES;
  uint parameter_type, has_weights, has_biases;
  uint row_threads, bands, band_rows;  // the threads after those sum bands of rows, for the parameters' gradients
};

#define A read_input(at, TYPE)
#define B READ(second, at, TYPE)
#define WEIGHT (has_weights ? READ(weights, step * has_weights, parameter_type) : 1)
#define SUM(total, term, round) \
  float2 total = 0; \
  ALONG(total += is_inside ? term : 0) \
  total = TEAM_SUM(total, round)
#define RESULT(value) ALONG(float result = value; [branch] if (is_inside) WRITE(output, at, result, TYPE))

void sum_band(uint column) {
  uint band = column / length;
  float2 sums = 0;
  column -= band * length;
  if (band >= bands) return;
  [loop] for (uint row = band * band_rows; row < min((band + 1) * band_rows, slots); ++row) {
    uint at = row * length + column;
    sums += A * float2(1, (B - READ(means, row, parameter_type)) * READ(factors, row, parameter_type));
  }
  pairs[2 * (column * bands + band)] = asuint(sums.x), pairs[2 * (column * bands + band) + 1] = asuint(sums.y);
}

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  FIND_LINE(id, lane)
#if TASK <= LOG_SOFTMAX
  float most = asfloat(SIGN | INFINITE);
  ALONG(most = max(most, A))
  most = combined(most, 0, team, true).x;
  SUM(total, exp(A - most), 1);
  float factor = divide(1, total.x), logarithm = log_of_one_plus(total.x - 1);
  RESULT(TASK == SOFTMAX ? exp(A - most) * factor : A - most - logarithm)
#elif TASK == SOFTMAX_BACKWARD
  SUM(total, A * B, 0);
  RESULT(B * (A - total.x))
#elif TASK == LOG_SOFTMAX_BACKWARD
  SUM(total, A, 0);
  RESULT(A - exp(B) * total.x)
#elif TASK == NORM
  SUM(total, A, 0);
  float mean = divide(total.x, float(length));
  SUM(squares, (A - mean) * (A - mean), 1);
  float factor = 1 / sqrt(squares.x / length + eps);
  RESULT((A - mean) * factor * WEIGHT + (has_biases ? READ(biases, step * has_biases, parameter_type) : 0))
  [branch] if (count && !member) {
    WRITE(means, slot, mean, parameter_type)
    WRITE(factors, slot, factor, parameter_type)
  }
#else
  float mean = READ(means, slot, parameter_type), factor = READ(factors, slot, parameter_type);
  SUM(total, A * WEIGHT * float2(1, (B - mean) * factor), 0) / length;
  RESULT((A * WEIGHT - total.x - (B - mean) * factor * total.y) * factor)
  [branch] if (thread_number(id) >= row_threads) sum_band(thread_number(id) - row_threads);
#endif
}
