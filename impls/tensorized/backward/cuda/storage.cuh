// One pass's tiles and shared memory. Pass.shared_bytes in variant.py counts the same.
#pragma once
#include "pipeline.cuh"
#include "problem.cuh"

constexpr bool HOLDS_KEYS = DK || DV;
constexpr bool NEEDS_DS = DQ || DK;  // dV needs only the weights
constexpr bool FUSED = DQ && DK;     // dQ is summed over tiles, in the workspace

constexpr int CONSUMER_WARPS = 4 * WARPGROUPS;
constexpr int HELD_PANEL_BYTES = SLOT_ROWS * ROW_BYTES;
constexpr int PASSING_PANEL_BYTES = BLOCK_ROWS * ROW_BYTES;
constexpr int BLOCK_STATISTICS = BLOCK_ROWS / STRIP_ROWS * STRIP_STATISTICS;
constexpr int DS_PANELS = BLOCK_ROWS / PANEL_COLUMNS;
static_assert(SLOT_ROWS == 64 * WARPGROUPS);
static_assert(!HOLDS_KEYS || SLOT_ROWS % BLOCK_ROWS == 0, "a block's statistics must lie in one slot");
static_assert(!FUSED || DS_PANELS * PANELS == WARPGROUPS, "each warpgroup takes 64 x 64 of a block's dQ");

// One slot of the held side, and the blocks of the other side that it meets. Keys meet them for each head of their group.
struct alignas(16) Tile {
  int blocks;      // 0: no more tiles
  int begin, end;  // where one head's blocks start and end
  int diagonal;    // the passing row on the first held row's diagonal
  Origin held;
  int rows;        // from the first held row to its sequence's end
  Origin passing;  // of row 0, in the first head
  int passing_rows;
  i64 grad_row;  // in rows of head_dim elements
  i64 slope_at;
  u32 strip;  // of the first held query, or of passing query 0
};

struct Storage {
  char held_s[HELD_S_STAGES][PANELS][HELD_PANEL_BYTES];
#if DQ || DK
  char held_p[HELD_P_STAGES][PANELS][HELD_PANEL_BYTES];
#endif
  char passing_s[PASSING_S_STAGES][PANELS][PASSING_PANEL_BYTES];
  char passing_p[PASSING_P_STAGES][PANELS][PASSING_PANEL_BYTES];
#if DQ && DK
  char ds[2][DS_PANELS][HELD_PANEL_BYTES];  // transposed: a row for each key
#endif
#if STAGED_SUMS || STAGED_OUTPUT
  float staging[CONSUMER_WARPS][PANEL_SUMS];
#endif
  float statistics[PASSING_S_STAGES][HOLDS_KEYS ? BLOCK_STATISTICS : 4];
  Tile tiles[2];
  RingBarriers<2> tile_ring;
  RingBarriers<HELD_S_STAGES> held_s_ring;
  RingBarriers<HELD_P_STAGES> held_p_ring;
  RingBarriers<PASSING_S_STAGES> passing_s_ring;
  RingBarriers<PASSING_P_STAGES> passing_p_ring;

  DEVICE void init() {
    if (threadIdx.x == 0) {
      tile_ring.init(CONSUMER_WARPS);
      held_s_ring.init(CONSUMER_WARPS), held_p_ring.init(CONSUMER_WARPS);
      passing_s_ring.init(CONSUMER_WARPS), passing_p_ring.init(CONSUMER_WARPS);
    }
    fence_async();
    __syncthreads();
  }
};
static_assert(sizeof(Storage) <= SHARED_BYTES);

// The loader's or a consumer's place in every ring.
struct Rings {
  Ring<2> tile;
  Ring<HELD_S_STAGES> held_s;
  Ring<HELD_P_STAGES> held_p;
  Ring<PASSING_S_STAGES> passing_s;
  Ring<PASSING_P_STAGES> passing_p;

  DEVICE explicit Rings(Storage& s)
      : tile(s.tile_ring), held_s(s.held_s_ring), held_p(s.held_p_ring), passing_s(s.passing_s_ring),
        passing_p(s.passing_p_ring) {}
};

// Steps through a tile's blocks.
struct Place {
  int row;
  int head = 0;  // within the group

  DEVICE void advance(const Tile& tile) {
    row += BLOCK_ROWS;
    if (HOLDS_KEYS && row >= tile.end) row = tile.begin, ++head;
  }
  DEVICE u32 strip(const Params& p, const Tile& tile) const {
    return tile.strip + first_strip(p, head, 0) + u32(row) / STRIP_ROWS;
  }
};
