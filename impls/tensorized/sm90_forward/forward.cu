// Exact attention, forward, for Hopper.
//
// Blocks are persistent. In each, one warp schedules tiles, one thread loads them, and WARPGROUPS consumers own 64
// query rows each. A consumer's turn on the tensor cores holds one block's scores and the previous block's values,
// also across the end of a tile; its softmax then runs during the other consumers' turns.
#include "common/mask.cuh"
#include "common/softmax.cuh"
#include "sm90_forward/epilogue.cuh"
#include "sm90_forward/loader.cuh"
#include "sm90_forward/scheduler.cuh"

struct Consumer {
  const Params& p;
  Storage& shared;
  const int warp;  // among the consumers
  Ring<Q_STAGES> q_ring{shared.q_ring[warp / 4]};
  Ring<K_STAGES> k_ring{shared.k_ring};
  Ring<V_STAGES> v_ring{shared.v_ring};
  PingPong pingpong{warp / 4};

  ScoreProduct qk;
  ShiftProduct shift;
  ValueProduct pv;
  Softmax<SCORES> softmax{SCALED_EARLY ? 1 : p.scale};
  float scores[SCORES];
  u32 weights[SCORES / 2];

  DEVICE void run() {
    if (!uniform(shared.tiles.wait_for(0).blocks)) return;
    take_queries();
    k_ring.wait_until_full();
    pingpong.wait();
    wgmma_fence();
    qk.start(scores, shared, k_ring.stage());
    pingpong.pass();
    wgmma_wait<0>(scores);

    for (u32 number = 0;; ++number) {
      const Tile& tile = shared.tiles[number];
      const int last_key = uniform(tile.last_key), blocks = uniform(tile.blocks);
      const int first_key = last_key - (blocks - 1) * BLOCK_KEYS;
      const int unmasked_from = uniform(mask_of(tile).first_unmasked_start());
      const int unmasked_to = uniform(mask_of(tile).last_unmasked_start(BLOCK_KEYS));
      const auto take_scores = [&](int key, int entry) {
        k_ring.release();
        if (!Q_ALL_IN_REGISTERS && key == first_key) q_ring.release();
        if constexpr (SCALED_EARLY) scale_and_cap(scores, p.scale, p.cap);
#if FLEX
        key = entry >> 2;
        const auto first = [&] { return Position{tile.q.batch, tile.q.head, tile.q.row + 16 * warp + thread_row(0), key + thread_column()}; };
        modify_scores(p.flex, scores, first, entry % 4u);
#endif
        if constexpr (ALIBI) add_alibi(scores, tile.slope, mask_of(tile).diagonal - key);
        if (__builtin_expect(key > unmasked_to || (LEFT_WINDOW && key < unmasked_from), 0)) mask_of(tile).apply(scores, key);
      };

      // The first block sets the row maxima.
      if constexpr (Q_ALL_IN_REGISTERS) q_ring.release();
      take_scores(last_key, list_entry());
      softmax.reset();
      softmax.update_row_max(scores);
      exp_at_row_max();
      softmax.accept_block();
      drop_weights(tile, last_key);

      NO_UNROLL for (int key = last_key - BLOCK_KEYS; key >= first_key; key -= BLOCK_KEYS) {
        start_scores_and_values(key != last_key - BLOCK_KEYS);
        const int entry = list_entry();
        wgmma_wait<1>(scores);
        take_scores(key, entry);
        softmax_next_block();
        drop_weights(tile, key);
      }

      // The last values go with the next tile's first scores, and the epilogue runs under those.
      if (!uniform(shared.tiles.wait_for(number + 1).blocks)) {
        start_last_values(blocks > 1);
        pingpong.pass();
        wgmma_wait<0>(pv.values);
        return finish(tile), bulk_wait_read();
      }
      if constexpr (Q_LOADS_AHEAD) take_queries(), k_ring.wait_until_full();
      start_last_values(blocks > 1);
      if constexpr (!Q_LOADS_AHEAD) take_queries(), k_ring.wait_until_full();
      wgmma_fence();
      qk.start(scores, shared, k_ring.stage());
      pingpong.pass();
      wgmma_wait<1>(pv.values);
      finish(tile);
      if constexpr (!STAGED_OUTPUT) k_ring.stop_reordering();
      wgmma_wait<0>(scores);
    }
  }

  // Where the block of keys in the current stage lies, and its state: see flex/mods.cuh.
  DEVICE int list_entry() const {
#if FLEX
    return uniform(shared.entries[k_ring.stage()]);
#else
    return 0;
#endif
  }

  DEVICE WindowMask mask_of(const Tile& tile) const { return {tile.diagonal + 16 * warp, tile.keys, p.left, p.right}; }

  DEVICE void take_queries() {
    q_ring.wait_until_full();
    qk.use_queries(shared.q[warp / 4][q_ring.stage()], warp % 4);
  }

  DEVICE void start_scores_and_values(bool add) {
    k_ring.wait_until_full();
    pingpong.wait();
    fence_registers(weights), fence_registers(pv.values);
    wgmma_fence();
    if constexpr (SHIFT) shift.start(scores, shared);
    qk.start(scores, shared, k_ring.stage(), SHIFT);
    v_ring.wait_until_full();
    wgmma_fence();
    pv.start(weights, shared, v_ring.stage(), add);
    pingpong.pass();
  }

  DEVICE void start_last_values(bool add) {
    v_ring.wait_until_full();
    pingpong.wait();
    fence_registers(weights), fence_registers(pv.values);
    wgmma_fence();
    pv.start(weights, shared, v_ring.stage(), add);
  }

  // With lazy rescaling, the exponentials use the old row maxima, which are updated only if a weight overflows.
  DEVICE void softmax_next_block() {
    RowPair factors;
    if constexpr (!LAZY_RESCALE) factors = softmax.update_row_max(scores);

    // The product with V still reads the last weights, so the first new ones wait in other registers.
    u32 early[EARLY_EXPS ? EARLY_EXPS / 2 : 1];
    softmax.exp_block<0, EARLY_EXPS, SHIFT>(scores, early);
    if constexpr (EARLY_EXPS > 0) fence_registers(early), v_ring.stop_reordering();
    wgmma_wait<0>(pv.values);
    v_ring.release();
    UNROLL for (int i = 0; i < EARLY_EXPS / 2; ++i) weights[i] = copied(early[i]);
    softmax.exp_block<EARLY_EXPS, SCORES, SHIFT>(scores, weights);

    if constexpr (!LAZY_RESCALE) {
      pv.rescale(factors.of);
    } else if (__builtin_expect(softmax.overflowed() || (SHIFT && any_row_unshifted()), 0)) {
      if constexpr (SHIFT) {
        UNROLL for (int i = 0; i < SCORES; ++i) scores[i] += shift_of(half_of(i));
      }
      pv.rescale(softmax.update_row_max(scores).of);
      exp_at_row_max();
    }
    softmax.accept_block();
  }

  DEVICE void drop_weights(const Tile& tile, int key) {
    static_assert(!(DROPOUT && ROW_SUM), "the row sum must count the dropped weights too");
    if constexpr (DROPOUT) tile.dropout.in_uniform_registers().apply(weights, tile.row + 16 * warp, key, p.dropout_threshold);
  }

  DEVICE void exp_at_row_max() {
    softmax.exp_block(scores, weights);
    softmax.expire_extreme_offsets();
    if constexpr (SHIFT) shift.set(0, shift_of(0)), shift.set(1, shift_of(1));
  }

  DEVICE float shift_of(int half) const {
    return softmax.offset[half] == -INF ? 0 : softmax.offset[half] * reciprocal(softmax.scale);
  }
  DEVICE bool any_row_unshifted() const {
    return __any_sync(ALL_LANES, fminf(softmax.offset[0], softmax.offset[1]) == -INF);
  }

  DEVICE void finish(const Tile& tile) {
    v_ring.release();
    write_rows(p, shared, tile, warp, pv, softmax);
  }
};

extern "C" __global__ void __launch_bounds__(128 * (WARPGROUPS + 1), 1) tensorized_forward(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Storage& shared = *reinterpret_cast<Storage*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 32) prefetch_map(p.q), prefetch_map(p.k), prefetch_map(p.v);
  shared.init();

  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) schedule_tiles(p, shared.tiles);
    else if (warp == 1 && elect_one()) load_tiles(p, shared);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    Consumer{p, shared, warp - 4}.run();
  }
}
