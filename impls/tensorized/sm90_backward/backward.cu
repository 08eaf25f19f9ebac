// One pass of attention's backward, for Hopper. DQ, DK and DV say which gradients it gives.
//
// A persistent block keeps 128 rows of one side resident, 64 for each of two consumer warpgroups, and streams the other
// side through in blocks. With keys resident, scores come out transposed, so P and dS feed dV and dK from registers.
// With queries resident, dS feeds dQ in the same way. A fused pass keeps keys resident and gives all three gradients:
// dS also goes through shared memory into a block's part of dQ, which is added to an fp32 accumulator in the workspace.
//
// The consumers take turns on the tensor cores. A turn computes one block's gradients and the next block's scores and
// dP, and the exponentials then run during the other consumer's turn. dQ needs both consumers' dS, so the first
// consumer, whose turn comes too soon, does its half a block late. No other barrier is needed between the two.
#include "common/backward/softmax.cuh"
#include "sm90_backward/epilogue.cuh"
#include "sm90_backward/loader.cuh"
#include "sm90_backward/products.cuh"

static_assert(RESIDENT_ROWS == 64 * WARPGROUPS);
constexpr bool PASSES_AFTER_SCORES = EARLY_PASS || !NEEDS_DS;
constexpr bool RETIRES = BACKGROUND && FUSED;
constexpr int RETIRING_BLOCK = 2;
constexpr bool HALF_BLOCKS = FUSED && BLOCK_ROWS == 32;  // dQ's product takes 64 queries, and so two blocks
constexpr u32 NO_STRIP = ~0u;

struct Consumer {
  const Params& p;
  Storage& shared;
  const int warp;  // among the consumers
  Rings rings{shared};
  PingPong pingpong{warp / 4};

  PairProduct<DIM, RESIDENT_S_REGISTER_STEPS> s_product;
  PairProduct<VALUE_DIM, RESIDENT_DP_REGISTER_STEPS> dp_product;
  Statistics statistics;
  float scores[SCORES], dp[SCORES];
  u32 weights[SCORES / 2], ds[SCORES / 2];
  float grad_s[DIM / 2], dv[VALUE_DIM / 2];
  float dq_part[32];
  u32 ds_stage = 0, ds_half = 0;

  DEVICE bool lags() const { return warp < 4; }

  DEVICE void run() {
    for (pingpong.wait();; rings.tile.release()) {
      rings.tile.wait_until_full();
      const Tile& tile = shared.tiles[rings.tile.stage()];
      const int blocks = uniform(tile.blocks);
      if (!blocks) break;
      if constexpr (HALF_BLOCKS) work_on_half_blocks(tile, blocks);
      else work_on(tile, blocks);
    }
    pingpong.pass();
    bulk_wait_read();
  }

  // The consumer has the turn when this starts and when it returns.
  DEVICE void work_on(const Tile& tile, int blocks) {
    start_first_block(tile);
    u32 strip = compute_ds(tile);

    u32 earlier_strip = 0;
    NO_UNROLL for (int block = 1; block < blocks; ++block) {
      // By now the last tile's additions to dQ have long arrived, so this hardly waits.
      if (RETIRES && __builtin_expect(block == RETIRING_BLOCK, 0)) retire(p, tile.earlier_unit);
      start_gradients(block > 1);
      const u32 dq_part_strip = lags() ? earlier_strip : strip;
      earlier_strip = strip;
      if constexpr (FUSED) wgmma_wait<1>(dq_part);
      if (FUSED && (block > 1 || !lags())) add_dq_part(dq_part_strip);
      start_next_block();
      strip = compute_ds(tile);
    }

    if constexpr (NEEDS_DS) rings.resident_dp.release();
    if constexpr (!FUSED) rings.resident_s.release();
    if (RETIRES && blocks <= RETIRING_BLOCK) retire(p, tile.earlier_unit);
    start_gradients(blocks > 1);
    if constexpr (FUSED) wgmma_wait<1>(dq_part);
    pingpong.pass();
    if (FUSED && !lags()) rings.resident_s.release();
    if (FUSED && (blocks > 1 || !lags())) add_dq_part(lags() ? earlier_strip : strip);
    finish_gradients<0>();
    if constexpr (NEEDS_DS) write_gradient<false>(p, shared, tile, warp, grad_s);
    if constexpr (DV) write_gradient<true>(p, shared, tile, warp, dv);
    pingpong.wait();
    if (FUSED && lags()) {
      start_dq_part(ds_stage ^ 1, dq_part_panel());
      wgmma_wait<0>(dq_part);
      rings.resident_s.release();
      add_dq_part(strip);
    }
  }

  // Two blocks share a buffer of dS, and their dQ has three panels. The second consumer multiplies the first panel as
  // soon as both blocks are there, and each consumer takes one more in its next turn.
  DEVICE void work_on_half_blocks(const Tile& tile, int blocks) {
    u32 strip = NO_STRIP, earlier_strip = NO_STRIP;  // this warp's rows of dQ, for this buffer and the last
    const auto take = [&](int block) {
      ds_half = block % 2;
      if (!ds_half) ds_stage ^= 1, earlier_strip = strip, strip = NO_STRIP;
      const u32 first = compute_ds(tile);
      if (ds_half == warp / 2 % 2) strip = first + warp % 2;
    };
    const auto add_panel = [&](u32 to, int panel) {
      add_to_dq_accum(p.dq_accum + u64(to) * STRIP_FLOATS + panel * PANEL_FLOATS, shared, warp, dq_part, PANEL_COLUMNS);
    };
    const auto start_turn = [&](int block) {
      const bool odd = block % 2;
      const int panel = odd ? 0 : 1 + warp / 4;
      wait_for_turn();
      if (odd ? lags() : block == 0) return start_resident_gradients(block > 0);
      start_dq_part(ds_stage ^ !odd, panel);
      start_resident_gradients(true);
      wgmma_wait<1>(dq_part);
      add_panel(odd ? strip : earlier_strip, panel);
    };
    const auto add_last_panel = [&](int panel) {
      start_dq_part(ds_stage, panel);
      wgmma_wait<0>(dq_part);
      if (panel > 0) rings.resident_s.release();
      if (strip != NO_STRIP) add_panel(strip, panel);
    };

    start_first_block(tile);
    take(0);
    NO_UNROLL for (int block = 1; block < blocks; ++block) {
      if (RETIRES && __builtin_expect(block == RETIRING_BLOCK, 0)) retire(p, tile.earlier_unit);
      start_turn(block - 1);
      start_next_block();
      take(block);
    }

    rings.resident_dp.release();
    if (RETIRES && blocks <= RETIRING_BLOCK) retire(p, tile.earlier_unit);
    start_turn(blocks - 1);
    pingpong.pass();
    finish_gradients<0>();
    if (!lags()) {
      NO_UNROLL for (int panel = blocks % 2 ? 0 : 2; panel < 3; panel += 2) add_last_panel(panel);
    }
    write_gradient<false>(p, shared, tile, warp, grad_s);
    write_gradient<true>(p, shared, tile, warp, dv);
    pingpong.wait();
    if (lags()) add_last_panel(1);
  }

  DEVICE void start_first_block(const Tile& tile) {
    if constexpr (!KEYS_RESIDENT) statistics.load(p, tile.strip + warp);
    rings.resident_s.wait_until_full();
    s_product.load(shared.resident_s[rings.resident_s.stage()], warp);
    start_scores(rings.streamed_s);
    if constexpr (PASSES_AFTER_SCORES) pingpong.pass();
#if DQ || DK
    rings.resident_dp.wait_until_full();
    dp_product.load(shared.resident_dp[rings.resident_dp.stage()], warp);
    start_dp();
#endif
    if constexpr (!PASSES_AFTER_SCORES) pingpong.pass();
  }

  // The rest of a turn, after the gradients have been started.
  DEVICE void start_next_block() {
    Ring<STREAMED_S_STAGES> next = rings.streamed_s;
    if constexpr (NEEDS_DS) next.advance();
    start_scores(next);
    if constexpr (PASSES_AFTER_SCORES) pingpong.pass();
    finish_gradients<1>();
    if constexpr (NEEDS_DS) start_dp();
    if constexpr (!PASSES_AFTER_SCORES) pingpong.pass();
  }

  DEVICE void start_scores(const Ring<STREAMED_S_STAGES>& ring) {
    ring.wait_until_full();
    s_product.start(scores, stage_of(shared.streamed_s, ring.stage()));
  }

  DEVICE void start_dp() {
    rings.streamed_dp.wait_until_full();
    dp_product.start(dp, stage_of(shared.streamed_dp, rings.streamed_dp.stage()));
  }

  DEVICE void finish_dp() {
    wgmma_wait<0>(dp);
    if constexpr (!DV) rings.streamed_dp.release();
  }

  // Waits for the scores and dP, and turns them into the rounded weights and dS. Returns the block's first strip.
  DEVICE u32 compute_ds(const Tile& tile) {
    const StreamedBlock& block = shared.blocks[rings.streamed_s.stage()];
    const Cursor cursor = block.cursor;
    const u32 strip = FUSED ? uniform(block.strip) : 0;
    const TileMask mask = TileMask::of(p, tile, warp, cursor);
    const bool unmasked = !LATE_TANH && uniform(mask.is_unmasked(p));
    if constexpr (KEYS_RESIDENT) statistics.point_at(shared.statistics[rings.streamed_s.stage()]);
    KeptBits<SCORES> kept;
    if constexpr (DROPOUT)
      kept.draw<KEYS_RESIDENT>(block.dropout, tile.row + STRIP_ROWS * warp, cursor.row, p.dropout_threshold);
    wgmma_wait<NEEDS_DS>(scores);
    if constexpr (SOFTCAP && !LATE_TANH) scaled_tanh(scores, p.scale);
    if constexpr (HAS_SLOPE && NEEDS_DS) finish_dp();
#if FLEX
    TracedBlock{p, tile, warp, cursor, uniform(block.state)}.recompute_weights(unmasked, mask, statistics, scores, dp);
#else
    if (__builtin_expect(unmasked, 1)) recompute_weights<false>(p, mask, statistics, kept, scores, dp);
    else recompute_weights<true>(p, mask, statistics, kept, scores, dp);
#endif

    if constexpr (NEEDS_DS && !HAS_SLOPE) finish_dp();
    round_factors(statistics, scores, dp, weights, ds);
    if constexpr (!NEEDS_DS) __syncwarp(), rings.streamed_s.release();
    share_ds();
    return strip;
  }

  DEVICE void share_ds() {
#if DQ && DK
    // The turns keep the other warpgroup's products off this buffer, but not those of this one's slower warps.
    // With half blocks, a whole turn lies between.
    if constexpr (!HALF_BLOCKS) asm volatile("bar.sync %0, 128;" ::"r"(1 + WARPGROUPS + warp / 4) : "memory");
    const u32 rows = shared_address(shared.ds[ds_stage]) + warp * STEP_BYTES;
    UNROLL for (int step = 0; step < BLOCK_ROWS / 16; ++step)
      stmatrix(matrix_address(rows, RESIDENT_PANEL_BYTES, step) ^ ROW_BYTES / 2 * ds_half, ds + 4 * step);
    fence_proxy_async();
#endif
  }

  // Before its first block is due, the lagging consumer multiplies whatever is in the buffer, and drops the result.
  DEVICE void start_gradients(bool add) {
    wait_for_turn();
    if constexpr (FUSED) start_dq_part(ds_stage ^ lags(), dq_part_panel()), ds_stage ^= 1;
    start_resident_gradients(add);
  }

  DEVICE void wait_for_turn() {
    if constexpr (!NEEDS_DS) rings.streamed_dp.wait_until_full();
    if constexpr (NEEDS_DS) fence_registers(ds), fence_registers(grad_s);
    if constexpr (DV) fence_registers(weights), fence_registers(dv);
    pingpong.wait();
  }

  DEVICE void start_resident_gradients(bool add) {
    wgmma_fence();
    if constexpr (NEEDS_DS) add_to_gradient(grad_s, ds, stage_of(shared.streamed_s, rings.streamed_s.stage()), add);
    if constexpr (DV) add_to_gradient(dv, weights, stage_of(shared.streamed_dp, rings.streamed_dp.stage()), add);
    wgmma_commit();
  }

  template <int PENDING>
  DEVICE void finish_gradients() {
    if constexpr (NEEDS_DS) wgmma_wait<PENDING>(grad_s), rings.streamed_s.release();
    else wgmma_wait<PENDING>(dv);
    if constexpr (DV) fence_registers(dv), rings.streamed_dp.release();
  }

  // The consumers split a block's dQ by columns if there are two panels, and otherwise by rows.
  DEVICE int dq_part_panel() const { return PANELS > 1 ? warp / 4 : 0; }
  DEVICE int dq_part_columns() const { return dq_part_panel() == PANELS - 1 ? LAST_COLUMNS : PANEL_COLUMNS; }

  DEVICE void start_dq_part(u32 stage, int panel) {
#if DQ && DK
    const Descriptor factors = stage_of(shared.ds, stage).plus(PANELS > 1 ? 0 : warp / 4 * RESIDENT_PANEL_BYTES);
    const Descriptor keys = stage_of(shared.resident_s, rings.resident_s.stage()).plus(panel * RESIDENT_PANEL_BYTES);
    start_dq_product(dq_part, factors, keys);
#endif
  }

  DEVICE void add_dq_part(u32 block_strip) {
    const u64 strip = block_strip + (PANELS > 1 ? warp % 4 : warp);
    add_to_dq_accum(p.dq_accum + strip * STRIP_FLOATS + dq_part_panel() * PANEL_FLOATS, shared, warp, dq_part, dq_part_columns());
  }
};

extern "C" __global__ void __launch_bounds__(128 * (WARPGROUPS + 1), 1) tensorized_backward(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Storage& shared = *reinterpret_cast<Storage*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  shared.init();

  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) {
      if (elect_one()) load_tiles(p, shared);
    } else if constexpr (BACKGROUND) {
      Helper{p, shared, shared.helpers[warp - 1]}.run(warp - 1);
    }
  } else {
    grow_registers<252 - PRODUCER_REGISTERS / 2>();
    Consumer{p, shared, warp - 4}.run();
  }
}
