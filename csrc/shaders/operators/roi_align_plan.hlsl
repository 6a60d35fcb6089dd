// A group plans a box. It places samples with torchvision's roundings, because the rule that drops one is a step.
// Variants: DENSE=0,1
#include "roi_align.hlsli"
#include "boxes.hlsli"

groupshared uint used;  // words of the plan

// A product that the compiler cannot fuse with a sum, since it does not know that `zero` is 0.
float rounded(float value) { return asfloat(asuint(value) | zero); }

// A box along one axis: its start, the size of a bin, and the samples in one.
float3 side_of(float low, float high, uint bins) {
  float offset = aligned ? 0.5 : 0, start = rounded(rounded(low) - offset), length = rounded(rounded(high) - offset) - start;
  float size = divide(aligned ? length : max(length, 1), float(bins));
  return float3(start, size, ratio ? float(ratio) : max(ceil(size), 0));
}

float position_of(uint i, float3 bin) { return bin.x + divide(rounded(float(i) + 0.5) * bin.y, bin.z); }

uint cell_before(float position, uint cells) { return min(uint(clamp(position, 0, float(cells))), cells - 1); }

struct Taps {
  uint at, end, next_cell;
};

void add_tap(inout Taps taps, uint cell, float weight) {
#if DENSE
  [loop] for (; taps.next_cell < cell && taps.at < taps.end; ++taps.next_cell) output[taps.at++] = SKIPPED;
  taps.next_cell = cell + 1;
#else
  if (taps.at < taps.end) output[taps.at++] = cell;
#endif
  if (taps.at < taps.end) output[taps.at++] = asuint(abs(weight));
}

void plan_bin(float3 side, uint index, uint cells, uint plan, uint at) {
  float3 bin = float3(rounded(side.x + rounded(float(index) * side.y)), side.yz);
  uint2 range = uint2(0, cells ? uint(bin.z) : 0);
  if (!ratio && range.y > 1) {  // so that a huge box costs only the cells that it covers
    float margin = 2 + abs(bin.x) / 1048576;
    range = uint2(clamp((float2(-margin, float(cells) + margin) - bin.x) * (bin.z / bin.y), 0, bin.z));
  }

  // The first and last samples bound the room that the taps need.
  float2 ends = float2(position_of(range.x, bin), position_of(range.y - 1, bin));
  float lowest = min(ends.x, ends.y), highest = max(ends.x, ends.y);
  if (highest < -1 || lowest > float(cells)) range.y = range.x;
  uint span = range.x < range.y ? min(cell_before(highest, cells) + 2, cells) - cell_before(lowest, cells) : 0;
  uint words = DENSE ? span : 2 * min(span, 2 * ratio), start;
  InterlockedAdd(used, words, start);
  Taps taps = {plan + min(start, plan_words), plan + min(start + words, plan_words), NONE};
  start = taps.at;

  // In the order of the cells. `weights` are those of `low` and the cell after it, which more samples may add to.
  uint low = NONE, first = 0, kept = 0;
  float2 weights = 0;
  [loop] for (uint i = range.x; i < range.y; ++i) {
    float position = position_of(bin.y < 0 ? range.y - 1 - i : i, bin);
    if (position < -1 || position > float(cells)) continue;
    uint cell = cell_before(position, cells);
    if (!kept++) first = low = taps.next_cell = cell;
    if (cell > low) add_tap(taps, low, weights.x);
    if (cell > low + 1) add_tap(taps, low + 1, weights.y);
    if (cell > low) weights = float2(cell == low + 1 ? weights.y : 0, 0), low = cell;
    float fraction = cell + 1 < cells ? max(position, 0) - float(cell) : 0;
    weights += float2(1 - fraction, fraction) / bin.z;
  }
  if (kept) add_tap(taps, low, weights.x);
  if (kept && low + 1 < cells) add_tap(taps, low + 1, weights.y);
  output[at] = start;
  output[at + 1] = (taps.at - start) | (cells && float(kept) < bin.z ? DROPS : 0);
  output[at + 2] = first;
}

void plan_axis(float3 side, uint at) {
  float size = max(abs(side.y), 1e-12);
  output[at] = asuint(side.x);
  output[at + 1] = asuint(1 / (side.y < 0 ? -size : size));
  output[at + 2] = asuint(0.499 / max(side.z, 1));
}

THREADS void main(uint3 id : SV_DispatchThreadID, uint lane : SV_GroupIndex) {
  uint box = thread_number(id) / LANES, plan = box * plan_words, bins = pooled_height + pooled_width, image;
  if (lane == 0) used = FIRST_BIN + bins * BIN_WORDS;
  GroupMemoryBarrierWithGroupSync();
  if (box >= boxes || lane >= bins) return;
  float4 corners = corners_of(first_box + box, image);
  float3 y = side_of(corners.y, corners.w, pooled_height), x = side_of(corners.x, corners.z, pooled_width);
  if (image == NONE) y.z = x.z = 0;
  if (lane == 0) output[plan] = image;
  if (lane < 2) plan_axis(lane ? x : y, plan + 1 + lane * AXIS_WORDS);
  [loop] for (uint i = lane; i < bins; i += LANES) {
    bool is_y = i < pooled_height;
    plan_bin(is_y ? y : x, is_y ? i : i - pooled_height, is_y ? height : width, plan, plan + FIRST_BIN + i * BIN_WORDS);
  }
}
