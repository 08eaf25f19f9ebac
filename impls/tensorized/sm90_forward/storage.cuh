// The forward kernel's shared memory. ForwardVariant.shared_bytes in variant.py counts the same.
#pragma once
#include "common/pipeline.cuh"
#include "common/products.cuh"
#include "sm90_forward/problem.cuh"

// Whether the next tile's queries can be loaded while this tile is still worked on.
constexpr bool Q_ALL_IN_REGISTERS = Q_REGISTER_STEPS == DIM / 16;
constexpr bool Q_LOADS_AHEAD = Q_STAGES > 1 || Q_ALL_IN_REGISTERS;

struct Storage {
  char q[WARPGROUPS][Q_STAGES][PANELS][Q_PANEL_BYTES];
  char k[K_STAGES][PANELS][KV_PANEL_BYTES];
  char v[V_STAGES][VALUE_PANELS + ONES_PANEL][KV_PANEL_BYTES];
  u32 ones[16 * ROW_BYTES / 4];  // after v, since the distance between panels is unsigned
#if STAGED_OUTPUT
  char out[4 * WARPGROUPS][VALUE_PANELS][OUT_PANEL_BYTES];
#endif
  TileQueue tiles;
#if FLEX
  int entries[K_STAGES];  // which keys each stage holds: see flex/mods.cuh
#endif
  RingBarriers<Q_STAGES> q_ring[WARPGROUPS];
  RingBarriers<K_STAGES> k_ring;
  RingBarriers<V_STAGES> v_ring;

  DEVICE void init() {
    if (threadIdx.x == 0) {
      tiles.init();
      UNROLL for (auto& ring : q_ring) ring.init(4);
      k_ring.init(4 * WARPGROUPS);
      v_ring.init(4 * WARPGROUPS);
    }
    fill_ones(*this, threadIdx.x, 128 * (WARPGROUPS + 1));
    fence_proxy_async();
    __syncthreads();
  }
};
static_assert(sizeof(Storage) <= SHARED_BYTES);
