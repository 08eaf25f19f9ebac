// Decode over an e4m3 cache, for Hopper: tiles of up to 16 rows.
//
// wgmma reads K and V from shared memory, where widening them costs more time than HBM leaves. So these tiles have a
// kernel of their own, which gives all of its shared memory to the e4m3 blocks.
#include "sm90_serving/scheduler.cuh"
#include "sm90_serving/short_tile.cuh"

static_assert(KEY_WARPS == CONSUMER_WARPS);

// Fp8DecodeVariant.shared_bytes counts the same.
struct Storage {
  char k[RAW_STAGES][(DIM + 127) / 128][ShortTile::PANEL_BYTES];
  char v[RAW_STAGES][(VALUE_DIM + 127) / 128][ShortTile::PANEL_BYTES];
  char q[DIM / PANEL_COLUMNS][TILE_ROWS * ROW_BYTES];
  WarpOutputs outputs[TILE_ROWS];
  RowSums sums[KEY_WARPS * TILE_ROWS];
  Schedule schedule;
  RingBarriers<1> q_ring;
  RingBarriers<RAW_STAGES> k_ring, v_ring;

  DEVICE void init() {
    if (threadIdx.x == 192) q_ring.init(CONSUMER_WARPS), k_ring.init(CONSUMER_WARPS), v_ring.init(CONSUMER_WARPS);
    fence_proxy_async();
  }
};
static_assert(sizeof(Storage) <= SHARED_BYTES);

DEVICE void consume(const Params& p, Storage& shared, int warp) {
  Ring<1> q_ring(shared.q_ring);
  Ring<RAW_STAGES> k_ring(shared.k_ring), v_ring(shared.v_ring);
  for_each_tile(shared.schedule, [&](const Tile& tile) {
    ShortTile work{p, tile, warp};
    work.take_queries(shared.q, q_ring);
    work.attend(shared, k_ring, v_ring);
    release_after_loads(v_ring);
    work.write_results<TILE_ROWS>(shared.outputs, shared.sums);
  });
  finish_block(p, shared.schedule, warp);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) tensorized_fp8_decode(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Storage& shared = *reinterpret_cast<Storage*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  start_block(p, shared, shared.outputs, THREADS / 32 - 1);

  if (warp == CONSUMER_WARPS) {
    Scheduler{p, shared.schedule}.run();
  } else if (warp == CONSUMER_WARPS + 1) {
    Ring<1> ring(shared.q_ring);
    for_each_tile(shared.schedule, [&](const Tile& tile) { load_queries(p, tile, 0, shared.q, ring), list_split_rows(p, tile); });
    wait_for_gathers();
  } else if (warp == CONSUMER_WARPS + 2) {
    load_cache(p, shared.schedule, keys_of(p), shared.k, shared.k_ring, true);
  } else if (warp == CONSUMER_WARPS + 3) {
    load_cache(p, shared.schedule, values_of(p), shared.v, shared.v_ring, false);
  } else {
    consume(p, shared, warp);
  }
}
