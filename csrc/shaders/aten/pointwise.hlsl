// The elementwise calls that detectors make most, in small programs. A thread finds its place once, and then makes
// rounds of four elements: along the innermost axis if that is long, and otherwise along the next one.
// Variants: INPUT=FLOAT32,FLOAT16 OPERATION=ADD,SUBTRACT,MULTIPLY,DIVIDE,ADD_PRODUCT,ADD_QUOTIENT,LERP,ABS,RSQRT
// Variants: INPUT=FLOAT32,FLOAT16 OPERATION=MAXIMUM,MINIMUM,CLAMP,THRESHOLD,LEAKY_RELU,HARDSIGMOID,HARDSWISH,SILU
// Variants: INPUT=FLOAT32,FLOAT16 OPERATION=GELU,GELU_TANH,GELU_BACKWARD,GELU_TANH_BACKWARD,SILU_BACKWARD,TANH_BACKWARD
// Variants: INPUT=FLOAT32,FLOAT16 OPERATION=THRESHOLD_BACKWARD,LEAKY_RELU_BACKWARD,HARDTANH_BACKWARD
// Variants: INPUT=FLOAT32,FLOAT16 OPERATION=SIGMOID,SIGMOID_BACKWARD,TANH
// Variants: INPUT=FLOAT32,FLOAT16 OPERATION=HARDSIGMOID_BACKWARD,HARDSWISH_BACKWARD,SMOOTH_L1,SMOOTH_L1_BACKWARD,LOGIT_LOSS
// Variants: INPUT=FLOAT32,FLOAT16 OPERATION=EQUAL,UNEQUAL,LESS,AT_MOST OUTPUT=BOOL
// Variants: INPUT=FLOAT32,FLOAT16 OPERATION=WHERE,DROPOUT THIRD=BOOL
// Variants: INPUT=FLOAT32 OPERATION=CAST,STANDARDISE,STANDARDISE_BACKWARD
// Variants: INPUT=FLOAT16 OPERATION=STANDARDISE,STANDARDISE_BACKWARD THIRD=FLOAT32
// Variants: INPUT=FLOAT16 OPERATION=CAST
// Variants: INPUT=FLOAT32,BOOL OPERATION=CAST OUTPUT=FLOAT16
// Variants: INPUT=FLOAT16,BOOL,UINT8 OPERATION=CAST OUTPUT=FLOAT32
// Variants: INPUT=BOOL OPERATION=AND,OR,XOR
// Variants: INPUT=BIT OPERATION=MOVE OUTPUT=BOOL RAW=1
// Variants: INPUT=FLOAT32,FLOAT16,UINT8 OPERATION=MOVE RAW=1
#include "strided.hlsli"
#include "functions.hlsli"

RWStructuredBuffer<uint> second : register(u2), third : register(u3);
cbuffer Call : register(b0) {
  float a_number, b_number, c_number, first_option, second_option;
  uint threads, per_thread, limit;  // a thread has one element of a word if the output's words are not aligned
  uint4 start, step, copy, stride2, stride3, stride4;  // each for the output, a, b and c
  uint size0, size1, size2, size3;
  uint rounds, is_long, are_tensors, rounds_numbers;
};

#ifndef OUTPUT
#define OUTPUT INPUT
#endif
#ifndef THIRD
#define THIRD INPUT
#endif

#include "pointwise.hlsli"

#ifdef RAW  // the bits pass through a float untouched
static const uint BIT = 5;
#define OPERAND(buffer, i, dtype) asfloat(buffer[(i) >> dtype] >> ((i) << (5 - dtype) & 31) & NONE >> (32 - (32u >> dtype)))
#define BITS_OF(value) asuint(value)
#else
#define OPERAND READ
#define BITS_OF(value) encode(value, OUTPUT)
#endif

float as_given(float number) { return INPUT == FLOAT16 && rounds_numbers ? f16tof32(nearest_half(number)) : number; }

THREADS void main(uint3 id : SV_DispatchThreadID) {
  const uint per_word = 1u << OUTPUT, words = 4u >> OUTPUT, width = 32u >> OUTPUT;
  uint rest = thread_number(id), column = take(rest, size0) * per_thread, block = take(rest, size1) * words * rounds;
  uint4 first = start + column * step + block * copy;
  first += take(rest, size2) * stride2;
  first += take(rest, size3) * stride3;
  first += rest * stride4;
  // Counted along the axis that the threads' copies divide among them.
  uint pitch = is_long ? LANES * per_thread : 1, position = block * pitch + column * is_long;
  uint end = thread_number(id) < threads ? limit : 0;
  float a = as_given(a_number), b = as_given(b_number), c = as_given(c_number);
  p = as_given(first_option), q = as_given(second_option);

  [loop] for (uint left = rounds; left; --left, first += words * copy, position += words * pitch) {
    // All loads come before the stores, which a driver must assume to overlap them.
    uint bits[4], masks[4];
    EACH(k, words) {
      bits[k] = masks[k] = 0;
      EACH(i, per_word) {
        bool is_inside = (!i || i < per_thread) && position + k * pitch + i * is_long < end;
        uint4 at = is_inside ? first + k * copy + i * step : 0;
        float x = OPERAND(input, at.y, INPUT), y = b;
        [branch] if (are_tensors & 2) y = OPERAND(second, at.z, INPUT);
        float result = OPERATION(are_tensors & 1 ? x : a, y, are_tensors & 4 ? OPERAND(third, at.w, THIRD) : c, at.w);
        uint shift = (at.x & (per_word - 1)) * width, mask = is_inside ? NONE >> (32 - width) << shift : 0;
        bits[k] |= BITS_OF(result) << shift & mask, masks[k] |= mask;
      }
    }
    EACH(n, words) {
      uint word = (first.x + n * copy.x) >> OUTPUT;
      [branch] if (masks[n]) write_word(word, bits[n], OUTPUT == FLOAT32 ? NONE : masks[n]);
    }
  }
}
