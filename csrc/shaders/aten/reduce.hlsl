// Reduces the middle axis of [outer, length, inner] to `lanes` elements: an extreme with its place, or an integer sum or
// product. NaN is both the greatest and the least, and of equal values the first wins, as on the CPU.
#include "strided.hlsli"

RWStructuredBuffer<uint> places : register(u2), earlier_places : register(u3);
cbuffer Call : register(b0) { uint count, length, lanes, inner, operation, type, has_earlier_places; };

static const uint MAX = 0, MIN = 1, SUM = 2, PRODUCT = 3;  // as in reduce.py

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint i = thread_number(id), lane = i / inner % lanes, first = i / inner / lanes * length * inner + i % inner;
  if (i >= count) return;
  uint2 best = uint2(0, 0), best_rank = uint2(0, 0);
  uint best_place = 0;
  [loop] for (uint step = lane; step < length; step += lanes) {
    uint at = first + step * inner, place = step;
    [branch] if (has_earlier_places) place = earlier_places[2 * at];
    uint2 bits = BITS(input, at, type), value = decoded(bits, type), rank = rank_of(value, type);
    if (operation == MIN && !(type <= HALF && is_nan(value.x))) rank = ~rank;
    if (step == lane) {
      best = bits, best_rank = rank, best_place = place;
    } else if (operation >= SUM) {
      best = operation == SUM ? sum(best, bits) : product(best, bits);
    } else if (is_less(best_rank, rank) || (is_equal(best_rank, rank) && place < best_place)) {
      best = bits, best_rank = rank, best_place = place;
    }
  }
  store(i, best, type);
  places[2 * i] = best_place, places[2 * i + 1] = 0;
}
