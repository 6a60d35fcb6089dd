// Shader model 5.0 has only 32-bit loads and stores. Buffers are bound as root descriptors, which the GPU does not
// bounds-check. Names in capitals that no file defines are a variant's (see scripts/compile_shaders.py).
RWStructuredBuffer<uint> input : register(u0), output : register(u1);

// A word holds 1 << dtype elements.
#define FLOAT32 0
#define FLOAT16 1
#define UINT8 2

#define LANES 64
#define THREADS [numthreads(LANES, 1, 1)]
#define EACH(i, count) [unroll] for (uint i = 0; i < count; ++i)

static const uint NONE = 0xffffffff;

uint thread_number(uint3 id) { return id.y * (32768 * LANES) + id.x; }

// Takes the fastest index off `rest`. An axis of one element costs no division.
uint take(inout uint rest, uint size) {
  uint all = rest;
  [branch] if (size > 1) rest /= size;
  return all - rest * size;
}

float pick(float4 values, uint i) { return i < 2 ? (i == 0 ? values.x : values.y) : (i == 2 ? values.z : values.w); }

// Element i, from the word that holds it.
float decode(uint word, uint i, uint dtype) {
  return dtype == FLOAT32   ? asfloat(word)
         : dtype == FLOAT16 ? f16tof32((word >> (i & 1) * 16) & 0xffff)
                            : float((word >> (i & 3) * 8) & 0xff);
}

// A macro, because a buffer cannot be an argument.
#define READ(buffer, i, dtype) decode(buffer[(i) >> (dtype)], i, dtype)
float read_input(uint i, uint dtype) { return READ(input, i, dtype); }

// value >> bits, with ties to even.
uint shift_rounded(uint value, uint bits) { return (value + (1u << (bits - 1)) - 1 + ((value >> bits) & 1)) >> bits; }

// f32tof16 may truncate.
uint nearest_half(float value) {
  uint sign = (asuint(value) >> 16) & 0x8000, size = asuint(value) & 0x7fffffff, exponent = size >> 23;
  bool is_normal = exponent > 112;
  uint digits = is_normal ? size - (112u << 23) : (size & 0x7fffff) | 0x800000;
  uint half_size = shift_rounded(digits, is_normal ? 13 : min(126 - exponent, 25u));
  return size > 0x7f800000 ? 0x7e00 : sign | min(half_size, 0x7c00u);
}

// An element's bits.
uint encode(float value, uint dtype) {
  return dtype == FLOAT32 ? asuint(value) : dtype == FLOAT16 ? nearest_half(value) : uint(clamp(value, 0, 255) + 0.5);
}

// Other threads may be writing the rest of the word, but not this part.
void write_word(uint at, uint bits, uint mask) {
  [branch] if (mask == NONE) output[at] = bits;
  else InterlockedXor(output[at], (output[at] & mask) ^ bits);
}

// Of one float.
#define WRITE(buffer, i, value, dtype) { \
  uint place = i, bits = encode(value, dtype), shift = (place & 1) * 16; \
  [branch] if (dtype == FLOAT32) buffer[place] = bits; \
  else InterlockedXor(buffer[place / 2], (((buffer[place / 2] >> shift) ^ bits) & 0xffff) << shift); \
}

// There is no atomic float add.
void add_to_output(uint at, float value) {
  uint seen = output[at], expected;
  [loop] do {
    expected = seen;
    InterlockedCompareExchange(output[at], expected, asuint(asfloat(expected) + value), seen);
  } while (seen != expected);
}
