// Copies the boxes for one level of a pyramid. Those whose areas belong to another level get no image.
#include "../common.hlsli"

cbuffer Call : register(b0) { uint threads, least_area, next_area; };  // the bits of floats, which are ordered as those are

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint at = 5 * thread_number(id), box[5];
  if (thread_number(id) >= threads) return;
  EACH(i, 5) box[i] = input[at + i];
  uint area = asuint((asfloat(box[3]) - asfloat(box[1])) * (asfloat(box[4]) - asfloat(box[2])));
  area = area > 0x7f800000 ? 0 : area;  // negative or NaN
  output[at] = area >= least_area && area < next_area ? box[0] : asuint(-1.0);
  EACH(k, 4) output[at + 1 + k] = box[1 + k];
}
