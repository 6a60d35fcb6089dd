// Reduces each part of a line: to an extreme with its place, or to an integer sum or product. NaN is both the greatest
// and the least, and of equal values the first wins, as on the CPU.
// Variants: OPERATION=MAX,MIN TYPE=FLOAT32,ANY
// Variants: OPERATION=SUM,PRODUCT TYPE=ANY
#include "strided.hlsli"
#include "lines.hlsli"

RWStructuredBuffer<uint> places : register(u2), earlier_places : register(u3);
cbuffer Call : register(b0) {
  LINES;
  uint any_type, has_earlier_places;
};

#define ANY any_type
static const uint MAX = 0, MIN = 1, SUM = 2, PRODUCT = 3;

groupshared uint bests[3 * LANES];

// Each is a total, or a rank and its step.
uint3 merged(uint3 a, uint3 b) {
  bool b_wins = is_less(a.xy, b.xy) || (is_equal(a.xy, b.xy) && b.z < a.z);
  return OPERATION == SUM ? uint3(sum(a.xy, b.xy), 0) : OPERATION == PRODUCT ? uint3(product(a.xy, b.xy), 0) : b_wins ? b : a;
}

uint2 key_of(uint at) {
  uint2 value = decoded(BITS(input, at, TYPE), TYPE), rank = rank_of(value, TYPE);
  return OPERATION == MIN && !(TYPE <= HALF && is_nan(value.x)) ? ~rank : rank;
}

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  FIND_LINE(id, lane)
  uint3 best = OPERATION >= SUM ? uint3(OPERATION == PRODUCT ? 1 : 0, 0, 0) : uint3(0, SIGN, NONE);
  ALONG(uint3 next = merged(best, uint3(key_of(at), step)); best = is_inside ? next : best)
  [branch] if (team > 1) {
    bests[lane] = best.x, bests[lane + LANES] = best.y, bests[lane + 2 * LANES] = best.z;
    GroupMemoryBarrierWithGroupSync();
  }
  if (!count || member) return;
  [loop] for (uint i = 1, mate = lane + mate_step; i < team; ++i, mate += mate_step)
    best = merged(best, uint3(bests[mate], bests[mate + LANES], bests[mate + 2 * LANES]));
  uint winner = first + best.z * inner, place = slot % parts * span + best.z;
  [branch] if (has_earlier_places) place = earlier_places[2 * winner];
  store(slot, OPERATION >= SUM ? best.xy : BITS(input, winner, TYPE), TYPE);
  places[2 * slot] = place, places[2 * slot + 1] = 0;
}
