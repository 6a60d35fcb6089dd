// Copies, casts, comparisons and arithmetic for any dtypes and strides, with the CPU's results: in 64 bits for integers,
// and with NaN kept. pointwise.hlsl is quicker, and takes the common calls.
// Variants: OPERATION=MOVE,CAST,WHERE,RANK,CLAMP,MAXIMUM,MINIMUM,THRESHOLD,ABS,SIGNUM,ADD,SUBTRACT,MULTIPLY,DIVIDE,POWER
// Variants: OPERATION=LOG1P,EXPM1,SINH,TANH,ASINH,ATANH,ERF,ERFC,ACOSH,SIN,COS,TAN,ATAN2,ASIN,ACOS
// Variants: OPERATION=TRUNC_DIVIDE,FLOOR_DIVIDE,FMOD,REMAINDER,AND,OR,XOR,EQUAL,UNEQUAL,LESS,AT_MOST
#include "operands.hlsli"
#include "functions.hlsli"

// Those from EQUAL on give a bool.
static const uint MOVE = 0, CAST = 1, WHERE = 2, RANK = 3, CLAMP = 4, MAXIMUM = 5, MINIMUM = 6, THRESHOLD = 7, ABS = 8;
static const uint SIGNUM = 9, ADD = 10, SUBTRACT = 11, MULTIPLY = 12, DIVIDE = 13, POWER = 14, LOG1P = 15, EXPM1 = 16;
static const uint SINH = 17, TANH = 18, ASINH = 19, ATANH = 20, ERF = 21, ERFC = 22, ACOSH = 23;
static const uint SIN = 24, COS = 25, TAN = 26, ATAN2 = 27, ASIN = 28, ACOS = 29;
static const uint TRUNC_DIVIDE = 30, FLOOR_DIVIDE = 31, FMOD = 32, REMAINDER = 33, AND = 34, OR = 35, XOR = 36;
static const uint EQUAL = 37, UNEQUAL = 38, LESS = 39, AT_MOST = 40;

uint2 doubled(uint2 a, uint last_bit) { return uint2(a.x << 1 | last_bit, a.y << 1 | a.x >> 31); }

float to_float(uint2 a) {
  uint2 size = negated_if(is_negative(a), a);
  float scale = is_negative(a) ? -1 : 1;
  // The lowest bit remembers any that were dropped, so that it rounds once.
  [loop] for (; size.y; scale *= 2) size = uint2(size.x >> 1 | size.y << 31 | (size.x & 1), size.y >> 1);
  return float(size.x) * scale;
}

// What does not fit becomes the least integer, as on x86.
uint2 to_integer(uint bits, uint type) {
  uint exponent = (bits >> 23) & 0xff, digits = (bits & 0x7fffff) | 0x800000;
  if (type != LONG && type != BYTE && exponent > 157) return uint2(SIGN, 0);
  if (exponent > 189) return uint2(0, SIGN);
  uint2 size = uint2(digits >> min(150 - min(exponent, 150u), 31u), 0);
  [loop] for (; exponent > 150; --exponent) size = doubled(size, 0);
  return negated_if(bits >= SIGN, size);
}

uint2 converted(uint2 value, uint from, uint to) {
  [branch] if (from == to) return value;
  if (to == BOOL) return uint2(is_zero(value, from) ? 0 : 1, 0);
  [branch] if (from > HALF && to <= HALF) value = uint2(asuint(to_float(value)), 0);
  else if (from <= HALF && to > HALF) value = to_integer(value.x, to);
  return decoded(encoded(value, to), to);
}

// The remainder of a quotient rounded towards zero, which is always exact.
float exact_fmod(float a, float b) {
  uint size = asuint(a) & ~SIGN, divisor = asuint(b) & ~SIGN;
  if (size >= INFINITE || divisor > INFINITE || divisor == 0) return asfloat(NOT_A_NUMBER);
  if (size < divisor) return a;
  uint exponent = max(divisor >> 23, 1u), digits = divisor - ((exponent - 1) << 23), steps = max(size >> 23, 1u);
  uint rest = (size - ((steps - 1) << 23)) % digits;
  [loop] for (steps -= exponent; steps; steps -= min(steps, 8u)) rest = (rest << min(steps, 8u)) % digits;
  [loop] for (; rest < 0x800000 && exponent > 1; --exponent) rest <<= 1;
  return asfloat((asuint(a) & SIGN) | (rest ? rest + ((exponent - 1) << 23) : 0));
}

float divided_floats(float a, float b) {
  float rest = exact_fmod(a, b);
  bool is_short = (asuint(rest) & ~SIGN) != 0 && !is_nan(asuint(rest)) && (asuint(rest) ^ asuint(b)) >= SIGN;
  if (OPERATION == FMOD) return rest;
  if (OPERATION == REMAINDER) return is_short ? rest + b : rest;
  if (OPERATION == TRUNC_DIVIDE) return trunc(divide(a, b));
  if ((asuint(b) & ~SIGN) == 0) return a / b;
  return round(divide(a - rest, b)) - (is_short ? 1 : 0);
}

uint2 divided_integers(uint2 a, uint2 b) {
  uint2 bits = negated_if(is_negative(a), a), divisor = negated_if(is_negative(b), b), rest = uint2(0, 0);
  [branch] if ((bits.y | divisor.y) == 0) {
    rest.x = bits.x % divisor.x, bits.x /= divisor.x;
  } else {
    // Long division: the dividend's bits leave `bits` at the top as the quotient's come in at the bottom.
    [loop] for (uint step = 0; step < 64; ++step) {
      rest = doubled(rest, bits.y >> 31);
      bool fits = !is_below(rest, divisor);
      if (fits) rest = sum(rest, negated_if(true, divisor));
      bits = doubled(bits, fits ? 1 : 0);
    }
  }
  bool negative = is_negative(a) != is_negative(b), is_short = negative && (rest.x | rest.y) != 0;
  uint2 quotient = negated_if(negative, bits);
  rest = negated_if(is_negative(a), rest);
  if (OPERATION == FMOD) return rest;
  if (OPERATION == REMAINDER) return is_short ? sum(rest, b) : rest;
  return is_short && OPERATION == FLOOR_DIVIDE ? sum(quotient, ~uint2(0, 0)) : quotient;
}

float of_angle(float a) { return OPERATION == TAN ? sine(a, 0) / sine(a, 1) : sine(a, OPERATION == COS ? 1 : 0); }

float to_angle(float a, float b) {
  float other = OPERATION == ATAN2 ? b : sqrt((1 - a) * (1 + a));
  return angle_of(OPERATION == ACOS ? other : a, OPERATION == ACOS ? a : other);
}

// Each has its argument's sign.
float of_odd_function(float a) {
  float size = abs(a), result;
  [branch] if (OPERATION == SINH) result = hyperbolic_sine(size);
  else if (OPERATION == TANH) result = hyperbolic_tangent(size);
  else if (OPERATION == ASINH) result = area(size, size + size * (size / (1 + sqrt(1 + size * size))));
  else if (OPERATION == ATANH) result = log_of_one_plus(2 * size / (1 - size)) / 2;
  else result = error_function(size);
  return asfloat((asuint(result) & ~SIGN) | (asuint(a) & SIGN));
}

uint2 of_floats(float a, float b, float c) {
  float result;
  [branch] if (OPERATION >= TRUNC_DIVIDE) result = divided_floats(a, b);
  else if (OPERATION == ADD) result = a + c * b;
  else if (OPERATION == SUBTRACT) result = a - c * b;
  else if (OPERATION == MULTIPLY) result = a * b;
  else if (OPERATION == DIVIDE) result = divide(a, b);
  else if (OPERATION == POWER) result = power(a, b);
  else if (is_nan(asuint(a))) result = a;
  else if (OPERATION >= ATAN2) result = to_angle(a, b);
  else if (OPERATION >= SIN) result = of_angle(reduced_angle(a));
  else if (OPERATION == ACOSH) result = area(a, a - 1 + sqrt(a - 1) * sqrt(a + 1));
  else if (OPERATION == ERFC) result = error_complement(a);
  else if (OPERATION >= SINH) result = of_odd_function(a);
  else result = OPERATION == LOG1P ? log_of_one_plus(a) : exp_less_one(a);
  return uint2(asuint(result), 0);
}

uint2 of_integers(uint2 a, uint2 b, uint2 c) {
  [branch] if (OPERATION >= TRUNC_DIVIDE) return divided_integers(a, b);
  if (OPERATION == MULTIPLY) return product(a, b);
  if (OPERATION != POWER) return sum(a, negated_if(OPERATION == SUBTRACT, product(c, b)));
  uint2 result = uint2(1, 0);
  if (is_negative(b) && !is_equal(negated_if(is_negative(a), a), result)) return uint2(0, 0);
  [loop] for (; b.x | b.y; b = uint2(b.x >> 1 | b.y << 31, b.y >> 1), a = product(a, a))
    if (b.x & 1) result = product(result, a);
  return result;
}

// Those that only compare and choose.
uint2 chosen(uint2 a, uint2 b, uint2 c) {
  bool floats = common_type <= HALF;
  bool a_nan = floats && is_nan(a.x), b_nan = floats && is_nan(b.x), c_nan = floats && is_nan(c.x);
  uint2 a_rank = rank_of(a, common_type), b_rank = rank_of(b, common_type), c_rank = rank_of(c, common_type);
  uint2 zero = uint2(0, 0);
  bool less = !a_nan && !b_nan && is_less(a_rank, b_rank), equal = !a_nan && is_equal(a_rank, b_rank);
  if (OPERATION == EQUAL || OPERATION == UNEQUAL) return uint2(equal == (OPERATION == EQUAL) ? 1 : 0, 0);
  if (OPERATION >= LESS) return uint2(less || (equal && OPERATION == AT_MOST) ? 1 : 0, 0);
  if (OPERATION == RANK) return a_rank;
  if (OPERATION == THRESHOLD) return less || equal ? c : a;  // a, unless it is at most b
  if (OPERATION == ABS) return floats ? uint2(a.x & ~SIGN, 0) : negated_if(is_negative(a), a);
  if (OPERATION == SIGNUM) {
    if (a_nan || is_zero(a, common_type)) return zero;
    return floats ? uint2((a.x & SIGN) | asuint(1.0), 0) : negated_if(is_negative(a), uint2(1, 0));
  }
  if (a_nan || b_nan || c_nan) return uint2(NOT_A_NUMBER, 0);
  if (OPERATION != CLAMP) return less == (OPERATION == MAXIMUM) ? b : a;
  return is_less(c_rank, less ? b_rank : a_rank) ? c : less ? b : a;  // CLAMP
}

#define OPERAND(name, buffer, at, type) \
  uint2 name = uint2(name##_low, name##_high); \
  [branch] if (name##_type != NUMBER) name = converted(decoded(BITS(buffer, at, name##_type), name##_type), name##_type, type); \
  else if (type == HALF) name = converted(name, FLOAT, HALF);

// The bits of the output's element, given its places.
uint2 result_at(uint4 at) {
  [branch] if (OPERATION == MOVE) return BITS(input, at.y, a_type);
  OPERAND(a, input, at.y, common_type)
  OPERAND(b, second, at.z, common_type)
  OPERAND(c, third, at.w, (OPERATION == WHERE ? BOOL : common_type))
  uint2 value = a;
  uint type = OPERATION >= EQUAL ? BOOL : OPERATION == RANK ? INT : common_type;
  [branch] if (OPERATION == WHERE) {
    value = c.x ? a : b;
  } else if (OPERATION >= AND && OPERATION <= XOR) {
    value = OPERATION == AND ? a & b : OPERATION == OR ? a | b : a ^ b;
  } else if (OPERATION >= ADD && OPERATION < AND) {
    [branch] if (common_type <= HALF) value = of_floats(asfloat(a.x), asfloat(b.x), asfloat(c.x));
    else value = of_integers(a, b, c);
  } else if (OPERATION != CAST) {
    value = chosen(a, b, c);
  }
  return encoded(converted(decoded(encoded(value, type), type), type, out_type), out_type);
}

// Where the output is packed, a thread makes a whole word of it.
THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint lead = out_start % per_thread, end = min((thread_number(id) + 1) * per_thread - lead, count);
  uint at = 0, mask = 0;
  uint2 bits = uint2(0, 0);
  [loop] for (uint i = max(thread_number(id) * per_thread, lead) - lead; i < end; ++i) {
    uint4 where = places(i);
    uint2 result = result_at(where);
    at = WORD(where.x, out_type);
    bits = uint2(bits.x | (result.x & mask_of(out_type)) << BIT(where.x, out_type), result.y);
    mask |= mask_of(out_type) << BIT(where.x, out_type);
  }
  if (mask == 0) return;
  write_word(at, bits.x, mask);
  if (out_type == LONG) output[at + 1] = bits.y;
}
