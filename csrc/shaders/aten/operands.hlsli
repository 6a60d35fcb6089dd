// An output and up to three operands, which are walked together along up to six axes, the fastest first.
#include "strided.hlsli"

RWStructuredBuffer<uint> second : register(u2), third : register(u3);
cbuffer Call : register(b0) {
  uint a_low, b_low, c_low, a_high, b_high, c_high;  // of those that are numbers
  uint count, axes, task, common_type, per_thread;
  uint size0, size1, size2, size3, size4;
  uint out_type, out_start, out0, out1, out2, out3, out4, out5;
  uint a_type, a_start, a0, a1, a2, a3, a4, a5;
  uint b_type, b_start, b0, b1, b2, b3, b4, b5;
  uint c_type, c_start, c0, c1, c2, c3, c4, c5;
};

#define WALK(k) \
  if (axes > k + 1) at += i % size##k * uint4(out##k, a##k, b##k, c##k), i /= size##k; \
  else return at + i * uint4(out##k, a##k, b##k, c##k);

// Where element i lies in the output and in each operand. A negative stride wraps round.
uint4 places(uint i) {
  uint4 at = uint4(out_start, a_start, b_start, c_start);
  WALK(0) WALK(1) WALK(2) WALK(3) WALK(4)
  return at + i * uint4(out5, a5, b5, c5);
}
