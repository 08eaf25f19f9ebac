// One pass of attention's backward, for Hopper. DQ, DK and DV say which gradients it gives.
//
// A persistent block holds 128 rows of one side, 64 for each of two consumers, while the other side passes by in
// blocks. With keys held, scores come out transposed, so P and dS feed dV and dK from registers. With queries held,
// dS feeds dQ in the same way. A fused pass holds keys and gives all three: dS also goes through shared memory into a
// block's part of dQ, which is added to the workspace.
//
// A consumer's turn on the tensor cores holds one block's gradients and the next block's scores and dP; its
// exponentials then run during the other's turn. dQ needs both consumers' dS, so the first one, whose turn comes too
// soon, does its half a block late. The turns are then all that orders the two.
#include "epilogue.cuh"
#include "loader.cuh"
#include "weights.cuh"

constexpr bool PASSES_AFTER_SCORES = EARLY_PASS || !NEEDS_DS;

struct Consumer {
  const Params& p;
  Storage& shared;
  const int warp;  // among the consumers
  Rings rings{shared};
  Turns turns{warp / 4};

  PairProduct<HELD_S_REGISTER_STEPS> s_product;
  PairProduct<HELD_P_REGISTER_STEPS> p_product;
  Statistics statistics;
  float scores[SCORES], dp[SCORES];
  u32 weights[SCORES / 2], ds[SCORES / 2];
  float grad_s[DIM / 2], grad_p[DIM / 2];
  float piece[32];
  u32 ds_stage = 0;

  DEVICE bool lags() const { return warp < 4; }

  DEVICE void run() {
    for (turns.take();; rings.tile.release()) {
      rings.tile.wait_until_full();
      const Tile& tile = shared.tiles[rings.tile.stage()];
      const int blocks = uniform(tile.blocks);
      if (!blocks) break;
      work_on(tile, blocks);
    }
    turns.pass();
    wait_until_stores_are_read();
  }

  // Starts and ends with the turn.
  DEVICE void work_on(const Tile& tile, int blocks) {
    if constexpr (!HOLDS_KEYS) statistics.hold(p, tile.strip + warp);
    rings.held_s.wait_until_full();
    s_product.hold(shared.held_s[rings.held_s.stage()], warp);
    start_scores(rings.passing_s);
    if constexpr (PASSES_AFTER_SCORES) turns.pass();
#if DQ || DK
    rings.held_p.wait_until_full();
    p_product.hold(shared.held_p[rings.held_p.stage()], warp);
    start_dp();
#endif
    if constexpr (!PASSES_AFTER_SCORES) turns.pass();
    Place place{tile.begin};
    differentiate(tile, place);

    u32 earlier_strip = 0;
    NO_UNROLL for (int block = 1; block < blocks; ++block) {
      start_gradients(block > 1);
      const u32 strip = place.strip(p, tile), piece_strip = lags() ? earlier_strip : strip;
      earlier_strip = strip;
      if constexpr (FUSED) await<1>(piece);
      if (FUSED && (block > 1 || !lags())) add_piece(piece_strip);

      Ring<PASSING_S_STAGES> next = rings.passing_s;
      if constexpr (NEEDS_DS) next.advance();
      start_scores(next);
      if constexpr (PASSES_AFTER_SCORES) turns.pass();
      finish_gradients<1>();
      if constexpr (NEEDS_DS) start_dp();
      if constexpr (!PASSES_AFTER_SCORES) turns.pass();
      place.advance(tile);
      differentiate(tile, place);
    }

    if constexpr (NEEDS_DS) rings.held_p.release();
    if constexpr (!FUSED) rings.held_s.release();
    start_gradients(blocks > 1);
    const u32 strip = place.strip(p, tile);
    if constexpr (FUSED) await<1>(piece);
    turns.pass();
    if (FUSED && !lags()) rings.held_s.release();
    if (FUSED && (blocks > 1 || !lags())) add_piece(lags() ? earlier_strip : strip);
    finish_gradients<0>();
    if constexpr (NEEDS_DS) write_gradient(p, shared, tile, warp, p.grad_s, p.grad_s_map, grad_s, p.softmax_scale, 0);
    if constexpr (DV) write_gradient(p, shared, tile, warp, p.grad_p, p.grad_p_map, grad_p, 1, PANELS == 1);
    turns.take();
    if (FUSED && lags()) {
      start_piece(ds_stage ^ 1);
      await<0>(piece);
      rings.held_s.release();
      add_piece(strip);
    }
  }

  DEVICE void start_scores(const Ring<PASSING_S_STAGES>& ring) {
    ring.wait_until_full();
    s_product.start(scores, stage_of(shared.passing_s, ring.stage()));
  }

  DEVICE void start_dp() {
    rings.passing_p.wait_until_full();
    p_product.start(dp, stage_of(shared.passing_p, rings.passing_p.stage()));
  }

  // From the scores and dP, which are under way, to the rounded weights and dS.
  DEVICE void differentiate(const Tile& tile, Place place) {
    Meeting meeting{tile.diagonal + STRIP_ROWS * warp - place.row, tile.rows - STRIP_ROWS * warp, tile.passing_rows - place.row};
    if constexpr (ALIBI) meeting.slope = p.slopes[tile.slope_at + place.head] * LOG2_E;
    const bool whole = !SOFTCAP && uniform(meeting.is_whole(p));
    if constexpr (HOLDS_KEYS) statistics.pass(shared.statistics[rings.passing_s.stage()]);
    await<NEEDS_DS && !SOFTCAP>(scores);
    if constexpr (NEEDS_DS && SOFTCAP) pin(dp);
    if (__builtin_expect(whole, 1)) weigh<false>(p, meeting, statistics, scores, dp);
    else weigh<true>(p, meeting, statistics, scores, dp);

    if constexpr (NEEDS_DS && !SOFTCAP) await<0>(dp);
    if constexpr (!DV) rings.passing_p.release();
    UNROLL for (int i = 0; i < SCORES; i += 2) {
      if constexpr (NEEDS_DS) ds[i / 2] = pack(score_gradient(statistics, scores, dp, i), score_gradient(statistics, scores, dp, i + 1));
      if constexpr (DV) weights[i / 2] = pack(scores[i], scores[i + 1]);
    }
    if constexpr (!NEEDS_DS) __syncwarp(), rings.passing_s.release();
    share_ds();
  }

  DEVICE void share_ds() {
#if DQ && DK
    // The turns keep the other warpgroup's products off this buffer, but not those of this one's slower warps.
    asm volatile("bar.sync %0, 128;" ::"r"(1 + WARPGROUPS + warp / 4) : "memory");
    const u32 rows = shared_address(shared.ds[ds_stage]) + warp * STEP_BYTES;
    UNROLL for (int step = 0; step < BLOCK_ROWS / 16; ++step) store_matrix(matrix_address(rows, HELD_PANEL_BYTES, step), ds + 4 * step);
    fence_async();
#endif
  }

  // Before its first block is due, the lagging consumer multiplies whatever is in the buffer, and drops the result.
  DEVICE void start_gradients(bool add) {
    if constexpr (!NEEDS_DS) rings.passing_p.wait_until_full();
    if constexpr (NEEDS_DS) pin(ds), pin(grad_s);
    if constexpr (DV) pin(weights), pin(grad_p);
    turns.take();
    if constexpr (FUSED) start_piece(ds_stage ^ lags()), ds_stage ^= 1;
    begin_products();
    if constexpr (NEEDS_DS) add_to_gradient(grad_s, ds, stage_of(shared.passing_s, rings.passing_s.stage()), add);
    if constexpr (DV) add_to_gradient(grad_p, weights, stage_of(shared.passing_p, rings.passing_p.stage()), add);
    commit_products();
  }

  template <int PENDING>
  DEVICE void finish_gradients() {
    if constexpr (NEEDS_DS) await<PENDING>(grad_s), rings.passing_s.release();
    else await<PENDING>(grad_p);
    if constexpr (DV) pin(grad_p), rings.passing_p.release();
  }

  // The consumers split a block's dQ by columns if there are two panels, and otherwise by rows.
  DEVICE int piece_panel() const { return PANELS > 1 ? warp / 4 : 0; }

  DEVICE void start_piece(u32 stage) {
#if DQ && DK
    start_query_piece(piece, stage_of(shared.ds, stage).plus(PANELS > 1 ? 0 : warp / 4 * HELD_PANEL_BYTES),
                      stage_of(shared.held_s, rings.held_s.stage()).plus(piece_panel() * HELD_PANEL_BYTES));
#endif
  }

  DEVICE void add_piece(u32 block_strip) {
    const u64 strip = block_strip + (PANELS > 1 ? warp % 4 : warp);
    add_to_sums(p.sums + (strip * PANELS + piece_panel()) * PANEL_SUMS, shared, warp, piece);
  }
};

extern "C" __global__ void __launch_bounds__(128 * (WARPGROUPS + 1), 1) tensorized_backward(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Storage& shared = *reinterpret_cast<Storage*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  shared.init();

  if (warp < 4) {
    shrink_registers<24>();
    if (warp == 0 && elect_one()) load_tiles(p, shared);
  } else {
    grow_registers<240>();
    Consumer{p, shared, warp - 4}.run();
  }
}
