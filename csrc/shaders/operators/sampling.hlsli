// What the shaders that sample a plane at free positions share. All of their tensors are float32.
// The including file defines TAPS, the most cells that a sample reads along an axis.
#include "../common.hlsli"

// Each does three tasks: it samples `input` into `output`; spreads `grad` into `output`, which is the adjoint; or finds
// the gradients of the positions.
static const uint SAMPLE = 0, SPREAD = 1, SLOPES = 2;
static const uint OUTSIDE = 0xffffffff, NAN_BITS = 0x7fc00000;

RWStructuredBuffer<uint> grad : register(u2);

// On the bits, because a compiler may assume that there is no NaN.
bool is_finite(float value) { return (asuint(value) & 0x7fffffff) < 0x7f800000; }
bool is_nan(float value) { return (asuint(value) & 0x7fffffff) > 0x7f800000; }

// A result that the compiler cannot merge with the next operation, since it does not know that `zero` is 0.
float rounded(float value, uint zero) { return asfloat(asuint(value) | zero); }

// A sample along one axis.
struct Taps {
  uint4 cells;
  float4 weights, slopes;
  bool lost;  // its position is not finite
};

// The cell at a whole position.
uint cell_at(float position, uint size) { return position >= 0 && position < float(size) ? uint(position) : OUTSIDE; }

Taps linear_taps(float position, uint size) {
  Taps taps;
  taps.lost = !is_finite(position);
  position = taps.lost ? -2 : position;
  float low = floor(position), fraction = position - low;
  taps.cells = uint4(cell_at(low, size), cell_at(low + 1, size), OUTSIDE, OUTSIDE);
  taps.weights = float4(1 - fraction, fraction, 0, 0);
  taps.slopes = float4(-1, 1, 0, 0);
  return taps;
}

// Where a plane's cells lie in a buffer.
struct Plane {
  uint start, row_stride, column_stride;
};

Plane plane_at(uint start, uint row_stride, uint column_stride) {
  Plane plane;
  plane.start = start;
  plane.row_stride = row_stride;
  plane.column_stride = column_stride;
  return plane;
}

// The sample of `input`, and its derivatives by x and by y. As on the CPU, a lost axis spoils all but its own derivative.
float3 sample_of(Plane plane, Taps x, Taps y) {
  float3 sums = 0;
  [unroll] for (uint i = 0; i < TAPS; ++i) {
    [unroll] for (uint j = 0; j < TAPS; ++j) {
      [branch] if (y.cells[i] != OUTSIDE && x.cells[j] != OUTSIDE) {
        float value = asfloat(input[plane.start + y.cells[i] * plane.row_stride + x.cells[j] * plane.column_stride]);
        sums += value * float3(x.weights[j] * y.weights[i], x.slopes[j] * y.weights[i], x.weights[j] * y.slopes[i]);
      }
    }
  }
  return asfloat(uint3(x.lost || y.lost ? NAN_BITS : asuint(sums.x), y.lost ? NAN_BITS : asuint(sums.y),
                       x.lost ? NAN_BITS : asuint(sums.z)));
}

void spread(Plane plane, Taps x, Taps y, float value) {
  [unroll] for (uint i = 0; i < TAPS; ++i) {
    [unroll] for (uint j = 0; j < TAPS; ++j) {
      [branch] if (y.cells[i] != OUTSIDE && x.cells[j] != OUTSIDE) {
        uint at = plane.start + y.cells[i] * plane.row_stride + x.cells[j] * plane.column_stride;
        add_to_output(at, value * x.weights[j] * y.weights[i]);
      }
    }
  }
}
