// A thread pools one bin in COPIES channels: of ALL boxes, of all with their INDICES, or of those on the LIST to redo.
// Variants: OUTPUT=FLOAT32,FLOAT16 TASK=ALL,INDICES
// Variants: OUTPUT=FLOAT32 TASK=LIST
#define ALL 0
#define INDICES 1
#define LIST 2
#define COPIES 8

#include "roi_pool.hlsli"
#include "columns.hlsli"

RWStructuredBuffer<uint> plan : register(u2), indices : register(u3), redone : register(u4);

// Bin i's cells on the axis whose plan is at `at`.
uint2 cells_of(uint i, uint at, uint size) {
  int start = asint(plan[at]);
  uint before = uint(max(-start, 0));  // unsigned throughout: an edge can pass 2^31
  return min(max(bin_edges(i, asfloat(plan[at + 1])), before) + asuint(start), size);
}

void pool(uint box, uint channel, uint bin, uint count, uint lane) {
  uint at = box * PLAN_WORDS, image = plan[at], row = bin, column = take(row, pooled_width);
  uint2 x = cells_of(column, at + 1, width), y = cells_of(row, at + 3, height);
  uint across = x.y - min(x.x, x.y), cells = image == NONE ? 0 : across * (y.y - min(y.x, y.y));
  count = skips_bad && image == NONE ? 0 : count;
  uint planes[COPIES], picked[COPIES];
  float best[COPIES];
  EACH(c, COPIES) {
    planes[c] = (image * channels + min(channel + c, channels - 1)) * height * width;
    best[c] = asfloat(image == NONE ? 0x7fc00000u : cells ? 0xff7fffffu : 0);  // NaN, -FLT_MAX or 0
    picked[c] = NONE;
  }

  // One loop, so that bins of different shapes keep in step.
  [loop] for (uint cell = y.x * width + x.x, end = cell + across; cells; --cells) {
    float values[COPIES];
    EACH(i, COPIES) values[i] = read_input(planes[i] + cell, OUTPUT);
    EACH(k, COPIES) {
      picked[k] = values[k] > best[k] ? cell : picked[k];
      best[k] = values[k] > best[k] ? values[k] : best[k];
    }
    bool ends_row = ++cell == end;
    cell += ends_row ? width - across : 0, end += ends_row ? width : 0;
  }

  uint bins = pooled_height * pooled_width, first = (box * channels + channel) * bins + bin;
#if TASK == INDICES
  EACH(n, COPIES) if (n < count) indices[first + n * bins] = picked[n];
#endif
  store_column(best, count, first, bin, bins, lane);
}

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  uint rest = min(thread_number(id), threads - 1), bin = take(rest, pooled_height * pooled_width);
  uint channel = take(rest, (channels + COPIES - 1) / COPIES) * COPIES;
  uint count = thread_number(id) < threads ? channels - channel : 0;
#if TASK == LIST
  [loop] for (uint listed = redone[0]; rest < listed; rest += slots) pool(redone[1 + rest], channel, bin, count, lane);
#else
  pool(rest, channel, bin, count, lane);
#endif
}
