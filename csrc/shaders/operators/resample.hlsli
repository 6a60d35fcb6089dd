// Applies a table of resample_passes.py ACROSS the rows of an image, DOWN its columns, or BOTH.
// Each output gathers its own sum, so the result repeats bit for bit.
#define ACROSS 1
#define DOWN 2
#define BOTH 3

RWStructuredBuffer<uint> x_table : register(u2), y_table : register(u3);

// A table holds blocks of COPIES outputs. Each has two words that bound its weights, and each output's first input.
// The weights of a tap lie side by side, with NONE for an output that has fewer taps.
#define COPIES 8
static const uint BLOCK_WORDS = 2 + COPIES;

// The samples of column x in a block of rows, from the plane that starts at `plane`.
void filter(uint plane, uint x, uint x_stride, uint block, uint y_stride, uint rows, out float sums[COPIES]) {
  uint starts[COPIES];
#if AXES & ACROSS
  uint header = x / COPIES * BLOCK_WORDS, first_weight = x_table[header] + x % COPIES, x_end = x_table[header + 1];
  plane += x_table[header + 2 + x % COPIES] * x_stride;
#else
  plane += x * x_stride;
#endif
  EACH(k, COPIES) {
    sums[k] = 0;
#if AXES & DOWN
    starts[k] = plane + y_table[block * BLOCK_WORDS + 2 + k] * y_stride;
#else
    starts[k] = plane + min(block * COPIES + k, rows - 1) * y_stride;
#endif
  }

#if AXES & DOWN
  uint y_end = y_table[block * BLOCK_WORDS + 1];
  [loop] for (uint i = y_table[block * BLOCK_WORDS], down = 0; i < y_end; i += COPIES, down += y_stride)
#endif
  {
    uint weights[COPIES], at[COPIES];
    float row[COPIES];
    EACH(k, COPIES) {
#if AXES & DOWN
      weights[k] = y_table[i + k];
      at[k] = starts[k] + (weights[k] == NONE ? 0 : down);
#else
      at[k] = starts[k];
#endif
      row[k] = 0;
    }
#if AXES & ACROSS
    [loop] for (uint j = first_weight, across = 0; j < x_end; j += COPIES, across += x_stride) {
      uint weight = x_table[j];
      if (weight == NONE) break;
      EACH(k, COPIES) row[k] += asfloat(weight) * read_input(at[k] + across, INPUT);
    }
#else
    EACH(m, COPIES) row[m] = read_input(at[m], INPUT);
#endif
#if AXES & DOWN
    EACH(n, COPIES) sums[n] = weights[n] == NONE ? sums[n] : sums[n] + asfloat(weights[n]) * row[n];
#else
    sums = row;
#endif
  }
}
