// Exact attention over a KV cache, for Hopper.
//
// Blocks are persistent. In each, one warp schedules tiles, three or five load them, and WARPGROUPS consumers own 64 rows
// each. Consumers take turns on the tensor cores, as in sm90_forward/forward.cu. A tile of up to 64 rows mostly
// has the first consumer to itself, and a short one, such as a decode, may go to short_tile.cuh. An FP8 cache
// adds a warpgroup that widens the keys and values.
#include "sm90_serving/consumer.cuh"
#include "sm90_serving/dequantize.cuh"
#include "sm90_serving/loader.cuh"
#include "sm90_serving/scheduler.cuh"

DEVICE void load_all_queries(const Params& p, Storage& shared) {
  u32 laps = 0;  // a bit for each consumer's ring
  for_each_tile(shared.schedule, [&](const Tile& tile) {
    await_handover(p, tile);
    // Each consumer gets its own copy of a short tile's rows.
    const bool shares = is_short(tile);
    NO_UNROLL for (int consumer = 0; consumer < (shares || tile.paired ? WARPGROUPS : 1); ++consumer) {
      Ring<1> ring(shared.q_ring[consumer]);
      ring.count = laps >> consumer & 1, laps ^= 1 << consumer;
      load_queries<0, STACK_PANELS>(p, tile, shares ? 0 : 64 * consumer, shared.q[consumer], ring, shares ? SHORT_ROWS : 64);
    }
    list_split_rows(p, tile);
  });
  wait_for_gathers();
}

DEVICE void produce(const Params& p, Storage& shared, int warp) {
  const CacheTensor keys = keys_of(p), values = values_of(p);
  if (warp == 0) Scheduler{p, shared.schedule}.run();
  else if (warp == 1) load_all_queries(p, shared);
#if FP8_CACHE
  else if (warp == 2) load_cache(p, shared.schedule, keys, shared.raw_k, shared.raw_k_ring, true);
  else load_cache(p, shared.schedule, values, shared.raw_v, shared.raw_v_ring, false);
#else
  else if (warp >= 2 + 2 * GATHER_WARPS) return;
  else if (warp % 2 == 0) load_cache(p, shared.schedule, keys, shared.k, shared.k_ring, true, GATHER_WARPS > 1 ? warp / 2 - 1 : 0);
  else load_cache<ONES_PANEL>(p, shared.schedule, values, shared.v, shared.v_ring, false, GATHER_WARPS > 1 ? warp / 2 - 1 : 0);
#endif
}

#if FP8_CACHE
DEVICE void dequantize(Storage& shared) {
  Ring<RAW_STAGES> raw_k(shared.raw_k_ring), raw_v(shared.raw_v_ring);
  Ring<K_STAGES> k(shared.k_ring);
  Ring<V_STAGES> v(shared.v_ring);
  for_each_tile(shared.schedule, [&](const Tile& tile) {
    NO_UNROLL for (int left = uniform(tile.blocks); left; --left) {
      dequantize_block(shared.raw_k, raw_k, shared.k, k);
      dequantize_block(shared.raw_v, raw_v, shared.v, v);
    }
  });
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1) tensorized_serving(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Storage& shared = *reinterpret_cast<Storage*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  start_block(p, shared, shared.q, 1 + 2 * GATHER_WARPS + CONSUMER_WARPS + 4 * FP8_CACHE);

  // In this order the consumers' code comes first, within the 64 KB that a launch brings to L2.
  if (warp >= CONSUMER_WARPS && (!FP8_CACHE || warp < CONSUMER_WARPS + 4)) {
    shrink_registers<PRODUCER_REGISTERS>();
    produce(p, shared, warp - CONSUMER_WARPS);
#if FP8_CACHE
  } else if (warp >= CONSUMER_WARPS) {
    shrink_registers<DEQUANTIZER_REGISTERS>();
    dequantize(shared);
#endif
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer{p, shared, warp}.run();
  }
}
