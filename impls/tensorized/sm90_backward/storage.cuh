// One pass's shared memory. BackwardVariant.shared_bytes in backward.py counts the same.
#pragma once
#include "common/backward/rows.cuh"
#include "common/backward/tile.cuh"
#include "common/pipeline.cuh"

constexpr int CONSUMER_WARPS = 4 * WARPGROUPS;
constexpr int RESIDENT_PANEL_BYTES = RESIDENT_ROWS * ROW_BYTES;
constexpr int STREAMED_PANEL_BYTES = BLOCK_ROWS * ROW_BYTES;
constexpr int DS_PANELS = (BLOCK_ROWS + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
constexpr int LAST_COLUMNS = DIM - (PANELS - 1) * PANEL_COLUMNS;  // of the last panel
static_assert(!FUSED || DS_PANELS * PANELS == (BLOCK_ROWS == 32 ? 3 : WARPGROUPS), "the warpgroups share dQ in parts of 64 x 64");

// What the loader tells the consumers about a stage.
struct alignas(16) StreamedBlock {
  Cursor cursor;
  u32 strip;
  DropoutMask dropout;
#if FLEX
  int state;  // a TileState
#endif
};

constexpr int HELPERS = 3;
struct HelperState {
  Strip strip;
  float deltas[STRIP_ROWS];
  u32 unit;        // of the block that it last prepared
  u32 conversion;  // the next that falls to it
};

struct Storage {
  char resident_s[RESIDENT_S_STAGES][PANELS][RESIDENT_PANEL_BYTES];
#if DQ || DK
  char resident_dp[RESIDENT_DP_STAGES][VALUE_PANELS][RESIDENT_PANEL_BYTES];
#endif
  char streamed_s[STREAMED_S_STAGES][PANELS][STREAMED_PANEL_BYTES];
  char streamed_dp[STREAMED_DP_STAGES][VALUE_PANELS][STREAMED_PANEL_BYTES];
#if DQ && DK
  char ds[2][DS_PANELS][RESIDENT_PANEL_BYTES];  // transposed: a row for each key
#endif
#if STAGED_DQ || STAGED_OUTPUT
  float staging[CONSUMER_WARPS][PANEL_FLOATS];
#endif
  float statistics[STREAMED_S_STAGES][KEYS_RESIDENT ? BLOCK_STATISTICS : 4];
  StreamedBlock blocks[STREAMED_S_STAGES];
  Tile tiles[2];
  HelperState helpers[HELPERS];
  volatile u32 latest_unit;  // the highest that the loader has come to
  RingBarriers<2> tile_ring;
  RingBarriers<RESIDENT_S_STAGES> resident_s_ring;
  RingBarriers<RESIDENT_DP_STAGES> resident_dp_ring;
  RingBarriers<STREAMED_S_STAGES> streamed_s_ring;
  RingBarriers<STREAMED_DP_STAGES> streamed_dp_ring;

  DEVICE void init() {
    if (threadIdx.x == 0) {
      latest_unit = 0;
      tile_ring.init(CONSUMER_WARPS);
      resident_s_ring.init(CONSUMER_WARPS), resident_dp_ring.init(CONSUMER_WARPS);
      streamed_s_ring.init(CONSUMER_WARPS), streamed_dp_ring.init(CONSUMER_WARPS);
    }
    fence_proxy_async();
    __syncthreads();
  }
};
static_assert(sizeof(Storage) <= SHARED_BYTES);

// The loader's or a consumer's place in every ring.
struct Rings {
  Ring<2> tile;
  Ring<RESIDENT_S_STAGES> resident_s;
  Ring<RESIDENT_DP_STAGES> resident_dp;
  Ring<STREAMED_S_STAGES> streamed_s;
  Ring<STREAMED_DP_STAGES> streamed_dp;

  DEVICE explicit Rings(Storage& s)
      : tile(s.tile_ring), resident_s(s.resident_s_ring), resident_dp(s.resident_dp_ring), streamed_s(s.streamed_s_ring),
        streamed_dp(s.streamed_dp_ring) {}
};
