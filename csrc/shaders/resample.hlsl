// resample and its adjoint over the last four axes, from the tables of csrc/cpu/resample_axis.h.
// Each output gathers its own sum, so the result repeats bit for bit.
#include "common.hlsli"

// For each resampled axis: every sample's cell, then its fraction, then every cell's first sample.
RWStructuredBuffer<uint> tables : register(u2);
cbuffer Call : register(b0) {
  uint cells0, samples0, start0, copy0;
  uint cells1, samples1, start1, copy1;
  uint cells2, samples2, start2, copy2;
  uint cells3, samples3, start3, copy3;
  uint count, dtype, is_linear, adjoint;
};

uint in_size(uint4 axis) { return adjoint ? axis.y : axis.x; }

// Takes the next index off the end of `rest`. Returns it, and the range of inputs that it reads.
uint3 next_taps(uint4 axis, inout uint rest) {
  uint size = adjoint ? axis.x : axis.y, i = rest % size, first_sample = axis.z + 2 * axis.y;
  rest /= size;
  if (axis.w) return uint3(i, i, i + 1);
  if (adjoint) return uint3(i, tables[first_sample + max(i, is_linear) - is_linear], tables[first_sample + i + 1]);
  uint cell = tables[axis.z + i];
  return uint3(i, cell, min(cell + 1 + is_linear, axis.x));
}

float weight(uint4 axis, uint i, uint j) {
  if (axis.w) return 1;
  uint at = axis.z + (adjoint ? j : i);
  float fraction = asfloat(tables[at + axis.y]);
  return tables[at] == (adjoint ? i : j) ? 1 - fraction : fraction;
}

float element(uint rest) {
  uint4 axis0 = uint4(cells0, samples0, start0, copy0);
  uint4 axis1 = uint4(cells1, samples1, start1, copy1);
  uint4 axis2 = uint4(cells2, samples2, start2, copy2);
  uint4 axis3 = uint4(cells3, samples3, start3, copy3);
  uint3 d = next_taps(axis3, rest);
  uint3 c = next_taps(axis2, rest);
  uint3 b = next_taps(axis1, rest);
  uint3 a = next_taps(axis0, rest);
  float sum = 0;
  [loop] for (uint i = a.y; i < a.z; ++i)
    [loop] for (uint j = b.y; j < b.z; ++j)
      [loop] for (uint k = c.y; k < c.z; ++k) {
        uint row = (((rest * in_size(axis0) + i) * in_size(axis1) + j) * in_size(axis2) + k) * in_size(axis3);
        float across = 0;
        [loop] for (uint l = d.y; l < d.z; ++l) across += weight(axis3, d.x, l) * read_input(row + l, dtype);
        sum += weight(axis0, a.x, i) * weight(axis1, b.x, j) * weight(axis2, c.x, k) * across;
      }
  return sum;
}

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint at = thread_number(id), first = at << dtype, word = 0;
  if (first >= count) return;
  [loop] for (uint i = first; i < min(first + (1u << dtype), count); ++i) word |= encode(element(i), i, dtype);
  output[at] = word;
}
