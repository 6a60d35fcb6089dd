// Shader model 5.0 has only 32-bit loads and stores, so a thread produces one whole word of the
// output. Buffers are bound as root descriptors, which the GPU does not bounds-check.
RWStructuredBuffer<uint> input : register(u0), output : register(u1);

static const uint FLOAT32 = 0, FLOAT16 = 1, UINT8 = 2;  // a word holds 1 << dtype elements

#define THREADS [numthreads(64, 1, 1)]

uint thread_number(uint3 id) { return id.y * (32768 * 64) + id.x; }

float read_input(uint i, uint dtype) {
  uint word = input[i >> dtype];
  if (dtype == FLOAT32) return asfloat(word);
  if (dtype == FLOAT16) return f16tof32((word >> (i & 1) * 16) & 0xffff);
  return float((word >> (i & 3) * 8) & 0xff);
}

// value >> bits, with ties to even.
uint shift_rounded(uint value, uint bits) { return (value + (1u << (bits - 1)) - 1 + ((value >> bits) & 1)) >> bits; }

// f32tof16 may truncate.
uint nearest_half(float value) {
  uint sign = (asuint(value) >> 16) & 0x8000, size = asuint(value) & 0x7fffffff, exponent = size >> 23;
  if (size > 0x7f800000) return 0x7e00;
  if (exponent > 112) return sign | min(shift_rounded(size - (112u << 23), 13), 0x7c00u);
  return sign | shift_rounded((size & 0x7fffff) | 0x800000, min(126 - exponent, 25u));
}

// The bits of element i, at their place in its word.
uint encode(float value, uint i, uint dtype) {
  if (dtype == FLOAT32) return asuint(value);
  if (dtype == FLOAT16) return nearest_half(value) << (i & 1) * 16;
  return uint(value + 0.5) << (i & 3) * 8;
}

// There is no atomic float add.
void add_to_output(uint at, float value) {
  uint seen = output[at], expected;
  [loop] do {
    expected = seen;
    InterlockedCompareExchange(output[at], expected, asuint(asfloat(expected) + value), seen);
  } while (seen != expected);
}
