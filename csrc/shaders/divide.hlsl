// Divides int64 by int64, exactly. A value is two words, the low one first.
#include "common.hlsli"

RWStructuredBuffer<uint> divisors : register(u2);
cbuffer Call : register(b0) { uint count, round_down; };

bool is_negative(uint2 a) { return a.y >> 31 != 0; }
bool is_less(uint2 a, uint2 b) { return a.y == b.y ? a.x < b.x : a.y < b.y; }
uint2 difference(uint2 a, uint2 b) { return uint2(a.x - b.x, a.y - b.y - (a.x < b.x ? 1 : 0)); }
uint2 negated_if(bool wanted, uint2 a) { return wanted ? difference(uint2(0, 0), a) : a; }
uint2 doubled(uint2 a, uint last_bit) { return uint2(a.x << 1 | last_bit, a.y << 1 | a.x >> 31); }

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint i = thread_number(id);
  if (i >= count) return;
  uint2 dividend = uint2(input[2 * i], input[2 * i + 1]), divisor = uint2(divisors[2 * i], divisors[2 * i + 1]);
  bool negative = is_negative(dividend) != is_negative(divisor);
  divisor = negated_if(is_negative(divisor), divisor);

  // Long division: the dividend's bits leave `bits` at the top as the quotient's come in at the bottom.
  uint2 bits = negated_if(is_negative(dividend), dividend), rest = uint2(0, 0);
  [loop] for (uint step = 0; step < 64; ++step) {
    rest = doubled(rest, bits.y >> 31);
    bool fits = !is_less(rest, divisor);
    if (fits) rest = difference(rest, divisor);
    bits = doubled(bits, fits ? 1 : 0);
  }
  bool one_less = negative && round_down != 0 && (rest.x | rest.y) != 0;
  uint2 quotient = difference(negated_if(negative, bits), uint2(one_less ? 1 : 0, 0));
  output[2 * i] = quotient.x;
  output[2 * i + 1] = quotient.y;
}
