// Moves elements, bit for bit, from or to the places that the second operand gives.
// Those count along an axis of c_high elements that are c_low apart, and from its end if negative.
#include "operands.hlsli"

static const uint CHECK = 0, GATHER = 1, UNCLAIM = 2, CLAIM = 3, SCATTER_CLAIMED = 4, SCATTER = 5;  // as in indexed.py

// Several threads may store one value in one place, which write_word's exclusive or would undo.
void store_again(uint i, uint2 bits, uint type) {
  [branch] if (item_size(type) >= 4) {
    store(i, bits, type);
  } else {
    InterlockedAnd(output[WORD(i, type)], ~(mask_of(type) << BIT(i, type)));
    InterlockedOr(output[WORD(i, type)], (bits.x & mask_of(type)) << BIT(i, type));
  }
}

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint i = thread_number(id);
  if (i >= count) return;
  uint4 at = places(i);
  uint2 index = decoded(BITS(second, at.z, b_type), b_type);
  uint step = (is_negative(index) ? index.x + c_high : index.x) * c_low, target = at.x + step;
  [branch] if (task == CHECK) {
    if (is_less(index, uint2(a_low, a_high)) || !is_less(index, uint2(c_high, 0))) output[0] = asuint(1.0);
  } else if (task == GATHER) {
    store(at.x, BITS(input, at.y + step, a_type), out_type);
  } else if (task == UNCLAIM) {
    third[target] = 0;
  } else if (task == CLAIM) {  // of the elements with one target, the last wins, as on the CPU
    InterlockedMax(third[target], i);
  } else {
    [branch] if (task == SCATTER_CLAIMED) if (third[target] != i) return;
    store_again(target, BITS(input, at.y, a_type), out_type);
  }
}
