// Zeroes the output. torch-directml's own fill compiles, and keeps for ever, a kernel for each new shape.
#include "../common.hlsli"

#define WORDS 8

cbuffer Call : register(b0) { uint count; };

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  uint first = (thread_number(id) - lane) * WORDS + lane;
  EACH(k, WORDS) if (first + k * LANES < count) output[first + k * LANES] = 0;
}
