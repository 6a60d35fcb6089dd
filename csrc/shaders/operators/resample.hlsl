// Applies a table of torch_dml_ops/_planning/tables.py to each of the last four axes.
// Each output gathers its own sum, so the result repeats bit for bit.
#include "../common.hlsli"

// The weight 1. Then for each table: every output's first input, where each one's weights start, and the weights.
RWStructuredBuffer<uint> tables : register(u2);
cbuffer Call : register(b0) {
  uint inputs0, outputs0, table0;  // where its table starts, or 0 for an axis that is only copied
  uint inputs1, outputs1, table1;
  uint inputs2, outputs2, table2;
  uint inputs3, outputs3, table3;
  uint count, input_dtype, output_dtype;
};

// Takes the next index off the end of `rest`. Returns its first input, its number of taps, and where their weights are.
uint3 next_taps(uint outputs, uint table, inout uint rest) {
  uint i = rest % outputs;
  rest /= outputs;
  if (!table) return uint3(i, 1, 0);
  uint start = tables[table + outputs + i];
  return uint3(tables[table + i], tables[table + outputs + i + 1] - start, table + 2 * outputs + 1 + start);
}

float weight(uint3 taps, uint t) { return asfloat(tables[taps.z + t]); }

float element(uint rest) {
  uint3 d = next_taps(outputs3, table3, rest);
  uint3 c = next_taps(outputs2, table2, rest);
  uint3 b = next_taps(outputs1, table1, rest);
  uint3 a = next_taps(outputs0, table0, rest);
  float sum = 0;
  [loop] for (uint i = 0; i < a.y; ++i)
    [loop] for (uint j = 0; j < b.y; ++j)
      [loop] for (uint k = 0; k < c.y; ++k) {
        uint row = (((rest * inputs0 + a.x + i) * inputs1 + b.x + j) * inputs2 + c.x + k) * inputs3 + d.x;
        float across = 0;
        [loop] for (uint l = 0; l < d.y; ++l) across += weight(d, l) * read_input(row + l, input_dtype);
        sum += weight(a, i) * weight(b, j) * weight(c, k) * across;
      }
  return output_dtype == UINT8 ? clamp(sum, 0.0, 255.0) : sum;
}

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint at = thread_number(id), first = at << output_dtype, word = 0;
  if (first >= count) return;
  [loop] for (uint i = first; i < min(first + (1u << output_dtype), count); ++i)
    word |= encode(element(i), i, output_dtype);
  output[at] = word;
}
