// Adds an input of [outer, length, inner] into an output of [outer, size, inner], at the places that an int64 index
// gives. Each of the outer * inner lines has `lanes` threads, so with one lane the sums are made in the CPU's order.
#include "../common.hlsli"

RWStructuredBuffer<uint> index : register(u2);
cbuffer Call : register(b0) { uint lines, inner, length, size, lanes, first_add, last_add, one_index, item_size, kind; };

static const uint INTEGERS = 0, FLOATS = 1, BOOLS = 2;

uint sum(uint a, uint b) {
  if (kind == INTEGERS) return a + b;
  if (kind == BOOLS) return a | b;
  return item_size == 4 ? asuint(asfloat(a) + asfloat(b)) : nearest_half(f16tof32(a) + f16tof32(b));
}

// Adds to the `mask` bits that start at a byte of the output, and returns their new value.
uint add(uint at, uint mask, uint value) {
  uint shift = (at & 3) * 8, seen = output[at / 4], expected, total;
  [loop] do {
    expected = seen;
    total = sum((expected >> shift) & mask, value) & mask;
    InterlockedCompareExchange(output[at / 4], expected, (expected & ~(mask << shift)) | (total << shift), seen);
  } while (seen != expected);
  return total;
}

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint lane = thread_number(id) / lines, outer = thread_number(id) % lines / inner, column = thread_number(id) % inner;
  if (lane >= lanes) return;
  uint mask = item_size < 4 ? (1u << item_size * 8) - 1 : 0xffffffff;
  [loop] for (uint step = first_add + lane; step < last_add; step += lanes) {
    uint i = (outer * length + step) * inner + column, entry = one_index ? step : i, place = index[2 * entry];
    if (place < size) {
      uint from = i * item_size, to = ((outer * size + place) * inner + column) * item_size;
      uint value = (input[from / 4] >> (from & 3) * 8) & mask, total = add(to, mask, value);
      if (item_size == 8) add(to + 4, mask, input[from / 4 + 1] + (total < value ? 1 : 0));
    }
  }
}
