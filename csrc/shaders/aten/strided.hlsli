// Tensors of any dtype and strides. A value is two words: a float32's bits and 0, or a 64-bit integer, low word first.
// A float64 is only ever moved, as an int64.
#include "../common.hlsli"

// As in _directml/aten/strided.py. A NUMBER is no tensor but a constant.
static const uint FLOAT = 0, HALF = 1, BOOL = 2, BYTE = 3, CHAR = 4, SHORT = 5, INT = 6, LONG = 7, NUMBER = 8;
static const uint SIGN = 0x80000000, INFINITE = 0x7f800000, NOT_A_NUMBER = 0x7fc00000;

uint item_size(uint type) { return type == LONG ? 8 : (0x4211124u >> type * 4) & 15; }
uint mask_of(uint type) { return item_size(type) < 4 ? (1u << item_size(type) * 8) - 1 : 0xffffffff; }

// By their bits, since a driver may assume that floats are finite.
bool is_nan(uint bits) { return (bits & ~SIGN) > INFINITE; }
bool is_zero(uint2 a, uint type) { return type <= HALF ? (a.x & ~SIGN) == 0 : (a.x | a.y) == 0; }
bool is_negative(uint2 a) { return a.y >= SIGN; }
bool is_below(uint2 a, uint2 b) { return a.y == b.y ? a.x < b.x : a.y < b.y; }  // unsigned

// An integer that is ordered as the value is. NaN comes last, and -0 equals 0.
uint2 rank_of(uint2 a, uint type) {
  if (type > HALF) return a;
  int size = int(is_nan(a.x) ? NOT_A_NUMBER : a.x & ~SIGN), rank = a.x >= SIGN && !is_nan(a.x) ? -size : size;
  return uint2(rank, rank >> 31);
}
bool is_less(uint2 a, uint2 b) { return is_below(uint2(a.x, a.y ^ SIGN), uint2(b.x, b.y ^ SIGN)); }
bool is_equal(uint2 a, uint2 b) { return a.x == b.x && a.y == b.y; }

uint2 sum(uint2 a, uint2 b) { return uint2(a.x + b.x, a.y + b.y + (a.x + b.x < a.x ? 1 : 0)); }
uint2 negated_if(bool wanted, uint2 a) { return wanted ? sum(~a, uint2(1, 0)) : a; }
uint2 product(uint2 a, uint2 b) {
  uint a0 = a.x & 0xffff, a1 = a.x >> 16, b0 = b.x & 0xffff, b1 = b.x >> 16;
  uint middle = a1 * b0 + (a0 * b0 >> 16), other = a0 * b1 + (middle & 0xffff);
  return uint2(a.x * b.x, a1 * b1 + (middle >> 16) + (other >> 16) + a.x * b.y + a.y * b.x);
}

// The value whose stored bits these are. Any bits above the type's are ignored.
uint2 decoded(uint2 bits, uint type) {
  uint low = bits.x & mask_of(type), spare = 32 - item_size(type) * 8;
  if (type == LONG) return bits;
  if (type == HALF) return uint2(asuint(f16tof32(low)), 0);
  if (type <= BYTE) return uint2(type == BOOL ? min(low, 1u) : low, 0);
  int value = int(low << spare) >> spare;
  return uint2(value, value >> 31);
}

uint2 encoded(uint2 value, uint type) {
  return uint2(type == HALF ? nearest_half(asfloat(value.x)) : value.x & mask_of(type), value.y);
}

// These are macros because a buffer cannot be an argument. Element i starts in this word, at this bit.
#define WORD(i, type) (type == LONG ? 2 * (i) : (i) / (4 / item_size(type)))
#define BIT(i, type) (((i) * item_size(type) & 3) * 8)
#define BITS(buffer, i, type) \
  uint2(buffer[WORD(i, type)] >> BIT(i, type), buffer[WORD(i, type) + (type == LONG ? 1 : 0)])

void store(uint i, uint2 bits, uint type) {
  write_word(WORD(i, type), (bits.x & mask_of(type)) << BIT(i, type), mask_of(type) << BIT(i, type));
  if (type == LONG) output[2 * i + 1] = bits.y;
}
