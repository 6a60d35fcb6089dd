// Copies a tensor's words to their place among those of others.
#include "../common.hlsli"

cbuffer Call : register(b0) { uint threads, start; };

THREADS void main(uint3 id : SV_DispatchThreadID) {
  if (thread_number(id) < threads) output[start + thread_number(id)] = input[thread_number(id)];
}
