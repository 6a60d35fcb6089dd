// A thread makes a column of elements that share their geometry, and neighbouring threads make neighbouring
// columns. Elements narrower than a word meet in the group's memory, so that nearly all words are stored whole.

#ifndef COLUMN
#define COLUMN COPIES
#endif
#if OUTPUT != FLOAT32
groupshared uint staged[COLUMN * LANES + 3];
#endif

// Stores the first `count` values, from `first` on and a row apart. The thread has column `place` of `row`.
// All threads of a group must come here together.
void store_column(float values[COLUMN], uint count, uint first, uint place, uint row, uint lane) {
#if OUTPUT == FLOAT32
  EACH(k, COLUMN) if (k < count) output[first + k * row] = asuint(values[k]);
#else
  const uint per_word = 1u << OUTPUT, width = 32u >> OUTPUT;
  EACH(j, COLUMN) staged[j * LANES + lane] = encode(values[j], OUTPUT);
  GroupMemoryBarrierWithGroupSync();
  uint starts = 0;  // a bit for each element that starts a word, or the part of one that this row and group have
  EACH(n, COLUMN) starts |= n < count && (((first + n * row) & (per_word - 1)) == 0 || !place || !lane) ? 1u << n : 0;
  [loop] for (; starts; starts &= starts - 1) {
    uint k = firstbitlow(starts), at = first + k * row, skipped = at & (per_word - 1), bits = 0;
    uint taken = min(per_word - skipped, min(row - place, LANES - lane)), mask = NONE >> (32 - taken * width);
    EACH(i, per_word) bits |= staged[k * LANES + lane + i] << i * width;
    write_word(at >> OUTPUT, (bits & mask) << skipped * width, mask << skipped * width);
  }
#endif
}
