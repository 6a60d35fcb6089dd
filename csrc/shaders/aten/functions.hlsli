// Functions of floats. A GPU's own lose a small argument, a large one or a small result.
#include "../divide.hlsli"

static const float PI = 3.14159265358979, LOG_2 = 0.693147180559945;

// The logarithm of 1 + a, for an a of -0.3 to 0.42.
float log_by_series(float a) {
  float s = a / (2 + a), t = s * s;
  return 2 * s * (1 + t * (1.0 / 3 + t * (1.0 / 5 + t * (1.0 / 7 + t / 9))));
}

// Of a normal, positive number: a whole part, and a rest that keeps its digits. A GPU's own is only within 2^-21.
float2 split_log2(float a) {
  int whole = (asint(a) - asint(0.70710678)) >> 23;
  return float2(whole, log_by_series(asfloat(asint(a) - (whole << 23)) - 1) * (1 / LOG_2));
}

// As C's pow. A small whole exponent is done by products, so that 3 ** 2 is 9.
float power(float a, float b) {
  uint size = asuint(a) & ~SIGN, times = asuint(b) & ~SIGN;
  if (times == 0 || a == 1 || (a == -1 && times == INFINITE)) return 1;
  bool whole = times <= INFINITE && trunc(b) == b, odd = whole && trunc(b / 2) != b / 2;
  if (size > INFINITE || times > INFINITE || (a < 0 && size != INFINITE && !whole)) return asfloat(NOT_A_NUMBER);
  float result = 1, factor = b < 0 ? 1 / abs(a) : abs(a);
  [branch] if (whole && abs(b) <= 64) {
    [loop] for (uint rest = uint(abs(b)); rest; rest >>= 1, factor *= factor) result = rest & 1 ? result * factor : result;
  } else if (size == 0 || size == INFINITE) {
    result = factor;
  } else {
    float2 parts = size < 0x800000 ? float2(log2(abs(a)), 0) : split_log2(abs(a));
    result = exp2(b * (parts.x + parts.y));
  }
  return asfloat(asuint(result) | (odd ? asuint(a) & SIGN : 0));
}

// By series near 0, where 1 + a would lose the digits.
float log_of_one_plus(float a) { return abs(a) < 0.29 ? log_by_series(a) : log(1 + a); }
float exp_less_one(float a) {
  return abs(a) < 0.25 ? a * (1 + a / 2 * (1 + a / 3 * (1 + a / 4 * (1 + a / 5 * (1 + a / 6))))) : exp(a) - 1;
}

// The bits of 1 / (2 pi), 32 at a time. Word 0 lies before the point.
uint turns_per_radian(uint word) {
  uint2 pair = word < 1 ? uint2(0, 0) : word < 3 ? uint2(0x28be60db, 0x9391054a)
               : word < 5 ? uint2(0x7f09d5f4, 0x7d4d3770) : uint2(0x36d8a566, 0x4f10e410);
  return word & 1 ? pair.x : pair.y;
}

// The same angle within half a turn of 0. A GPU's own reduction loses a large one.
float reduced_angle(float a) {
  uint size = asuint(a) & ~SIGN, first = (size >> 23) - 118, word = first / 32, shift = first % 32;
  if (abs(a) < 4) return a;
  // Earlier bits of the constant would add only whole turns.
  uint3 bits = uint3(turns_per_radian(word + 2), turns_per_radian(word + 1), turns_per_radian(word));
  uint turn = product(uint2((size & 0x7fffff) | 0x800000, 0), bits.yz << shift | bits.xy >> 1 >> (31 - shift)).y;
  return size == INFINITE ? asfloat(NOT_A_NUMBER) : float(int(turn)) * (a < 0 ? -PI : PI) / 2147483648.0;
}

// The sine of a reduced angle plus so many quarter turns. A GPU's own may be 0.0008 off.
float sine(float angle, int quarters) {
  float nearest = round(angle * (2 / PI));
  float x = angle - nearest * 1.5703125 - nearest * 4.83751297e-4 - nearest * 7.54978995e-8, t = x * x;
  float odd = x * (1 - t * (1.0 / 6 - t * (1.0 / 120 - t * (1.0 / 5040 - t / 362880))));
  float even = 1 - t * (0.5 - t * (1.0 / 24 - t * (1.0 / 720 - t * (1.0 / 40320 - t / 3628800))));
  quarters += int(nearest);
  return (quarters & 1 ? even : odd) * (quarters & 2 ? -1 : 1);
}

float angle_of(float y, float x) {
  uint rise = asuint(y) & ~SIGN, run = asuint(x) & ~SIGN;
  if (run > INFINITE) return x;
  float slope = rise == run ? (rise ? 1 : 0) : divide(asfloat(min(rise, run)), asfloat(max(rise, run)));
  // Half the angle, twice over, leaves so small a slope that five terms of the series do.
  slope /= 1 + sqrt(1 + slope * slope), slope /= 1 + sqrt(1 + slope * slope);
  float t = slope * slope, angle = 4 * slope * (1 - t * (1.0 / 3 - t * (1.0 / 5 - t * (1.0 / 7 - t / 9))));
  if (rise > run) angle = PI / 2 - angle;
  return asfloat(asuint(asuint(x) >= SIGN ? PI - angle : angle) | (asuint(y) & SIGN));
}

// From here on the argument is not negative.

// The exponential is halved before it is squared, so that it overflows no sooner than the result.
float hyperbolic_sine(float a) {
  float less_one = exp_less_one(a), root = exp(a / 2);
  return a < 20 ? (less_one + less_one / (less_one + 1)) / 2 : root / 2 * root;
}

float hyperbolic_tangent(float a) {
  float less_one = exp_less_one(-2 * a);
  return -less_one / (less_one + 2);
}

// log(a + root), given a + root - 1. For a large a the root is a, and that sum may have overflowed.
float area(float a, float excess) { return a > 1e9 ? log(a) + LOG_2 : log_of_one_plus(excess); }

// The polynomial is a least-squares fit of log(erfc(a) / t) + a * a, and within 1e-6 of it up to where erfc underflows.
float erf_tail(float a) {
  float t = 2 / (2 + a), fit = 0.35286208 + t * (-1.0049372 + t * (0.75411332 - t * 0.18844819));
  return t * exp(-1.2654779 + t * (0.99857699 + t * (0.39417184 + t * (-0.040861648 + t * fit))) - a * a);
}

float error_complement(float a) { return a < 0 ? 2 - erf_tail(-a) : erf_tail(a); }  // of any argument

float error_function(float a) {
  float t = a * a;
  return a < 0.4 ? 1.12837917 * a * (1 - t * (1.0 / 3 - t * (1.0 / 10 - t * (1.0 / 42 - t / 216)))) : 1 - erf_tail(a);
}
