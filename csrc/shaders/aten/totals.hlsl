// Sums in float32 along each part of a line. The last pass finishes the line's total, and any other leaves a pair of
// floats for each part. MOMENTS are a part's mean and its squared deviations. SLOPES are the sums of a gradient, and of
// its products with the deviations of `second`. SQUARES and SLOPES count from `means`, if there are any.
// Variants: TYPE=FLOAT32,FLOAT16 TERM=PLAIN,SQUARES,MOMENTS,SLOPES
// Variants: TYPE=FLOAT32 TERM=PAIRS
#include "../common.hlsli"
#include "../divide.hlsli"
#include "lines.hlsli"

#define PLAIN 0
#define SQUARES 1
#define MOMENTS 2
#define SLOPES 3
#define PAIRS 4

RWStructuredBuffer<uint> second : register(u2), means : register(u3);
cbuffer Call : register(b0) {
  LINES;
  uint is_last, output_type, takes_root;
  float divisor;
  uint has_means, mean_type, mean_count, lines_per_mean;
};

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  FIND_LINE(id, lane)
  float2 total = 0;
  float mean = 0;
#if TERM == MOMENTS
  ALONG(total += is_inside ? read_input(at, TYPE) : 0)
  mean = divide(TEAM_SUM(total, 1).x, float(count)), total = 0;
#elif TERM == SQUARES || TERM == SLOPES
  [branch] if (has_means) mean = READ(means, line_number / lines_per_mean % mean_count, mean_type);
#endif

#if TERM == SLOPES
  ALONG(total += is_inside ? read_input(at, TYPE) * float2(1, READ(second, at, TYPE) - mean) : 0)
#else
  ALONG(float a = read_input(TERM == PAIRS ? 2 * at : at, TYPE) - mean;
        total += !is_inside ? 0 : TERM == SQUARES || TERM == MOMENTS ? a * a : a)
#endif
  total = TEAM_SUM(total, 0);
  if (!count || member) return;
  float result = divide(total.x, divisor);
  [branch] if (is_last) WRITE(output, slot, takes_root ? sqrt(result) : result, output_type)
  else output[2 * slot] = asuint(TERM == MOMENTS ? mean : total.x), output[2 * slot + 1] = asuint(total.y);
}
