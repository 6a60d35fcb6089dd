// Moves elements, bit for bit, from or to the places that the second operand gives.
// Those count along an axis of c_high elements that are c_low apart, and from its end if negative.
#include "operands.hlsli"

static const uint CHECK = 0, GATHER = 1, UNCLAIM = 2, CLAIM = 3, SCATTER_CLAIMED = 4, SCATTER = 5;  // as in indexed.py

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint i = thread_number(id);
  if (i >= count) return;
  uint4 at = places(i);
  uint2 index = decoded(BITS(second, at.z, b_type), b_type);
  uint step = (is_negative(index) ? index.x + c_high : index.x) * c_low, target = at.x + step;
  [branch] if (operation == CHECK) {
    if (is_less(index, uint2(a_low, a_high)) || !is_less(index, uint2(c_high, 0))) output[0] = 1;
  } else if (operation == GATHER) {
    store(at.x, BITS(input, at.y + step, a_type), out_type);
  } else if (operation == UNCLAIM) {
    third[target] = 0;
  } else if (operation == CLAIM) {  // of the elements with one target, the last wins, as on the CPU
    InterlockedMax(third[target], i);
  } else {
    [branch] if (operation == SCATTER_CLAIMED) if (third[target] != i) return;
    store(target, BITS(input, at.y, a_type), out_type);
  }
}
