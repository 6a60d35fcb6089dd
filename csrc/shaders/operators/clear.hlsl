// Zeroes the output. torch-directml's own fill compiles, and keeps for ever, a kernel for each new shape.
#include "../common.hlsli"

cbuffer Call : register(b0) { uint count; };

THREADS void main(uint3 id : SV_DispatchThreadID) {
  if (thread_number(id) < count) output[thread_number(id)] = 0;
}
