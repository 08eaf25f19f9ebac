// The shared memory of serving.cu.
#pragma once
#include "common/products.cuh"
#include "sm90_serving/results.cuh"

constexpr int KEY_PANELS = DIM / PANEL_COLUMNS, VALUE_PANELS = VALUE_DIM / PANEL_COLUMNS;
constexpr bool Q_ALL_IN_REGISTERS = Q_REGISTER_STEPS == DIM / 16;

// ServingVariant.shared_bytes counts the same.
struct Storage {
  char q[WARPGROUPS][KEY_PANELS + STACK_PANELS][Q_PANEL_BYTES];  // once Q is in registers, SegmentStack takes all panels
#if FP8_CACHE
  char raw_k[RAW_STAGES][(KEY_PANELS + 1) / 2][KV_PANEL_BYTES];
  char raw_v[RAW_STAGES][(VALUE_PANELS + 1) / 2][KV_PANEL_BYTES];
#endif
  char k[K_STAGES][KEY_PANELS][KV_PANEL_BYTES];
  char v[V_STAGES][VALUE_PANELS + ONES_PANEL][KV_PANEL_BYTES];
  u32 ones[ONES_PANEL ? 4 : 16 * ROW_BYTES / 4];  // after v, since the distance between panels is unsigned
  RowSums row_sums[SHORT_TILES || (INVARIANT && Q_ALL_IN_REGISTERS) ? 64 * WARPGROUPS : 1];  // of a ShortTile's warps, or a SegmentStack's top
  Schedule schedule;
  RingBarriers<1> q_ring[WARPGROUPS];
  RingBarriers<K_STAGES> k_ring;
  RingBarriers<V_STAGES> v_ring;
#if FP8_CACHE
  RingBarriers<RAW_STAGES> raw_k_ring, raw_v_ring;
#endif

  // All but the first warpgroup call this. That one starts on the plan at once, since everything waits for it.
  DEVICE void init() {
    if (threadIdx.x == 192) {
      UNROLL for (auto& ring : q_ring) ring.init(4);
      constexpr int WRITERS = FP8_CACHE ? 4 : GATHER_WARPS;
      k_ring.init(CONSUMER_WARPS, WRITERS), v_ring.init(CONSUMER_WARPS, WRITERS);
#if FP8_CACHE
      raw_k_ring.init(4), raw_v_ring.init(4);
#endif
    }
    fill_ones(*this, threadIdx.x - 128, THREADS - 128);
    fence_proxy_async();
  }
};
static_assert(sizeof(Storage) <= SHARED_BYTES);
