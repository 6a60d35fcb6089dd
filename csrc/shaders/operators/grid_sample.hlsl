// torch's grid_sample on images, with the roundings of its CPU kernel.
#define TAPS 4
#include "sampling.hlsli"

RWStructuredBuffer<uint> grid : register(u3);
cbuffer Call : register(b0) {
  uint task, threads, zero;
  uint runs, first, count;  // a plane has `runs` threads, each of which takes `count` pixels
  uint channels, height, width, pixels;
  uint mode, padding, align_corners;
};

static const uint BILINEAR = 0, NEAREST = 1, BICUBIC = 2;
static const uint ZEROS = 0, BORDER = 1, REFLECTION = 2;

// The position that the padding reads for this one, and its derivative. What is not a number reads the first cell.
float2 padded(float position, uint size) {
  if (padding == ZEROS) return float2(position, 1);
  float last = float(size - 1), direction = 1;
  if (padding == REFLECTION) {
    float low = align_corners ? 0 : -0.5, period = 2 * (align_corners ? last : float(size));
    if (period == 0 || !is_finite(position)) return float2(0, 0);
    float reach = abs(rounded(position - low, zero)), rest = reach - trunc(reach / period) * period;
    direction = (rest > period - rest) != (position < low) ? -1 : 1;
    position = rounded(min(rest, period - rest), zero) + low;
  }
  if (is_nan(position)) return float2(0, 0);
  return float2(clamp(position, 0, last), position > 0 && position < last ? direction : 0);
}

// Each of the four cells is padded on its own.
Taps cubic_taps(float position, uint size) {
  Taps taps;
  taps.lost = !is_finite(position);
  position = taps.lost ? -4 : position;
  float low = floor(position), t = rounded(position - low, zero), a = -0.75;
  float2 outer = float2(t + 1, 2 - t), inner = float2(t, 1 - t);
  taps.weights.xw = ((a * outer - 5 * a) * outer + 8 * a) * outer - 4 * a;
  taps.weights.yz = ((a + 2) * inner - (a + 3)) * inner * inner + 1;
  taps.slopes.xw = ((3 * a * outer - 10 * a) * outer + 8 * a) * float2(1, -1);
  taps.slopes.yz = (3 * (a + 2) * inner - 2 * (a + 3)) * inner * float2(1, -1);
  taps.cells = uint4(cell_at(padded(low - 1, size).x, size), cell_at(padded(low, size).x, size),
                     cell_at(padded(low + 1, size).x, size), cell_at(padded(low + 2, size).x, size));
  return taps;
}

// Its slopes are by the grid's coordinate.
Taps taps_of(uint coordinate, uint size) {
  float scale = 0.5 * float(align_corners ? size - 1 : size);
  float position = rounded(rounded(asfloat(coordinate) + 1, zero) * scale, zero) - (align_corners ? 0 : 0.5);
  Taps taps;
  [branch] if (mode == BICUBIC) {
    taps = cubic_taps(position, size);
  } else {
    float2 moved = padded(position, size);
    taps = linear_taps(mode == NEAREST ? round(moved.x) : moved.x, size);
    taps.slopes *= moved.y;
  }
  if (mode == NEAREST) {
    taps.cells.y = OUTSIDE;
    taps.lost = false;
  }
  taps.slopes *= scale;
  return taps;
}

THREADS void main(uint3 id : SV_DispatchThreadID) {
  uint thread = thread_number(id);
  if (thread >= threads) return;
  // For the slopes a thread takes every channel of one pixel, and `output` is the gradient of the grid.
  uint planes = task == SLOPES ? channels : 1, first_plane = thread / runs * planes;
  [loop] for (uint i = 0; i < count; ++i) {
    uint pixel = first + thread % runs + i, at = 2 * (first_plane / channels * pixels + pixel);
    Taps x = taps_of(grid[at], width), y = taps_of(grid[at + 1], height);
    if (mode == BICUBIC && (x.lost || y.lost)) {
      x.lost = true;
      y.lost = true;
    }
    float2 sums = 0;
    [loop] for (uint number = first_plane; number < first_plane + planes; ++number) {
      Plane plane = plane_at(number * height * width, width, 1);
      uint element = number * pixels + pixel;
      [branch] if (task == SPREAD) {
        spread(plane, x, y, asfloat(grad[element]));
      } else {
        float3 found = sample_of(plane, x, y);
        [branch] if (task == SAMPLE) output[element] = asuint(found.x);
        else sums += found.yz * asfloat(grad[element]);
      }
    }
    if (task == SLOPES) {
      output[at] = asuint(sums.x);
      output[at + 1] = asuint(sums.y);
    }
  }
}
