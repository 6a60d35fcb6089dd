// Goes along the middle axis of [outer, length, inner], which may be cut into parts. A team of threads shares each part
// of a line, and is laid out so that neighbouring threads read neighbouring words.
// The including file puts LINES among its constants.
#define LINES uint slots, length, inner, parts, span, team

static uint line_number, slot, first, count, member;  // a slot counts [line, part]; an idle thread has a count of 0
static uint first_mate, mate_step;                    // the lanes of the team

uint part_length(uint part, uint whole, uint most) { return min(whole - part * most, most); }

#define FIND_LINE(id, lane) { \
  uint across = LANES / team, rest; \
  if (inner == 1) member = lane & (team - 1), rest = thread_number(id) / team, mate_step = 1; \
  else member = lane / across, rest = thread_number(id) / LANES * across + (lane & (across - 1)), mate_step = across; \
  first_mate = lane - member * mate_step; \
  bool is_busy = rest < slots; \
  rest = min(rest, slots - 1); \
  uint column = take(rest, inner), part = take(rest, parts); \
  line_number = rest * inner + column, slot = line_number * parts + part; \
  first = (rest * length + part * span) * inner + column, count = is_busy ? part_length(part, length, span) : 0; \
}

// Runs the body for this thread's share, four elements at a time. `step` counts along the part, and the element is `at`.
// Past the end, the body gets the last element again, and `is_inside` is false.
#define ALONG(body) { \
  [loop] for (uint base = member; base < count; base += 4 * team) EACH(k, 4) { \
    bool is_inside = base + k * team < count; \
    uint step = min(base + k * team, count - 1), at = first + step * inner; \
    body; \
  } \
}

// Each round has memory of its own, so one barrier is enough. All threads of a group must come here together.
groupshared float staged[4 * LANES];

float2 combined(float2 own, uint round, uint size, bool greatest) {
  uint at = 2 * round * LANES + first_mate;
  float2 all = own;
  [branch] if (size > 1) {
    staged[at + member * mate_step] = own.x, staged[at + member * mate_step + LANES] = own.y;
    GroupMemoryBarrierWithGroupSync();
    all = greatest ? own : 0;
    [loop] for (uint i = 0; i < size; ++i, at += mate_step)
      all = greatest ? max(all, staged[at]) : all + float2(staged[at], staged[at + LANES]);
  }
  return all;
}
#define TEAM_SUM(own, round) combined(own, round, team, false)
