// A thread gathers the float32 gradient of one cell in COPIES channels, from DENSE plans in the order of their boxes.
// So no threads meet on a cell, and the sums repeat bit for bit. A group has a tile, and finds the boxes that touch it.
// Variants: INPUT=FLOAT32,FLOAT16 COPIES=1,4,16
#include "roi_align.hlsli"

RWStructuredBuffer<uint> plan : register(u2);

#define TILE 8
groupshared uint touching[LANES];  // a bit for each box of a round

// The bins that may have a sample within a cell of these cells, as a range. The margin covers the samples' roundings.
uint2 bins_near(uint first, uint last, uint at, uint bins) {
  float start = asfloat(plan[at]), density = asfloat(plan[at + 1]), inset = asfloat(plan[at + 2]);
  float margin = 1 + (abs(start) + float(last) + 2) / 524288;
  // A sample before the map gives the second cell a weight of 0, which carries a NaN.
  float2 ends = (float2(float(first > 1 ? first : 0) - margin, float(last) + margin) - start) * density;
  return uint2(clamp(float2(ceil(min(ends.x, ends.y) - 1 + inset), floor(max(ends.x, ends.y) - inset) + 1), 0, float(bins)));
}

bool touches(uint box, uint image, uint2 corner) {
  uint at = box * plan_words;
  [branch] if (plan[at] != image) return false;
  uint2 y = bins_near(corner.y, corner.y + TILE - 1, at + 1, pooled_height);
  uint2 x = bins_near(corner.x, corner.x + TILE - 1, at + 1 + AXIS_WORDS, pooled_width);
  return y.x < y.y && x.x < x.y;
}

uint weight_of(uint cell, uint bin) {
  uint i = cell - plan[bin + 2], start = plan[bin], weight = SKIPPED;
  [branch] if (i < (plan[bin + 1] & ~DROPS)) weight = plan[start + i];
  return weight;
}

void gather(uint box, uint channel, uint2 cell, inout float sums[COPIES]) {
  uint at = box * plan_words, bins = pooled_height * pooled_width, planes = ((first_box + box) * channels + channel) * bins;
  uint2 y = bins_near(cell.y, cell.y, at + 1, pooled_height), x = bins_near(cell.x, cell.x, at + 1 + AXIS_WORDS, pooled_width);
  [loop] for (uint i = x.x < x.y ? y.x : y.y; i < y.y; ++i) {
    uint y_weight = weight_of(cell.y, at + FIRST_BIN + i * BIN_WORDS);
    [loop] for (uint j = y_weight == SKIPPED ? x.y : x.x; j < x.y; ++j) {
      uint x_weight = weight_of(cell.x, at + FIRST_BIN + (pooled_height + j) * BIN_WORDS), bin = planes + i * pooled_width + j;
      float weight = asfloat(y_weight) * asfloat(x_weight);
      [branch] if (x_weight != SKIPPED)
        EACH(k, COPIES) sums[k] += weight * read_input(bin + min(k, channels - 1 - channel) * bins, INPUT);
    }
  }
}

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  uint image = min(thread_number(id), threads - 1) / LANES;
  uint2 corner;
  corner.x = take(image, (width + TILE - 1) / TILE) * TILE;
  corner.y = take(image, (height + TILE - 1) / TILE) * TILE;
  uint2 cell = corner + uint2(lane % TILE, lane / TILE);
  uint channel = take(image, (channels + COPIES - 1) / COPIES) * COPIES;
  uint count = thread_number(id) < threads && cell.x < width && cell.y < height ? channels - channel : 0;
  uint first = ((image * channels + channel) * height + cell.y) * width + cell.x;
  float sums[COPIES];
  EACH(c, COPIES) {
    sums[c] = 0;
    [branch] if (first_box && c < count) sums[c] = asfloat(output[first + c * height * width]);
  }

  [loop] for (uint done = 0; done < boxes; done += 32 * LANES) {
    uint round = min(boxes - done, 32 * LANES);
    touching[lane] = 0;
    GroupMemoryBarrierWithGroupSync();
    [loop] for (uint i = lane; i < round; i += LANES)
      if (touches(done + i, image, corner)) InterlockedOr(touching[i / 32], 1u << i % 32);
    GroupMemoryBarrierWithGroupSync();
    [loop] for (uint word = 0; count && word * 32 < round; ++word)
      [loop] for (uint left = touching[word]; left; left &= left - 1)
        gather(done + word * 32 + firstbitlow(left), channel, cell, sums);
    GroupMemoryBarrierWithGroupSync();
  }
  EACH(k, COPIES) if (k < count) output[first + k * height * width] = asuint(sums[k]);
}
