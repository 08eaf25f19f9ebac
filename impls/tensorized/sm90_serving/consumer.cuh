// The warps of serving.cu that compute.
#pragma once
#include "sm90_serving/finish.cuh"
#include "sm90_serving/segment_sum.cuh"
#include "sm90_serving/segments.cuh"
#include "sm90_serving/short_tile.cuh"
#include "sm90_serving/softcap.cuh"
#include "sm90_serving/storage.cuh"

static_assert(!SHORT_TILES || (!FP8_CACHE && KEY_WARPS == CONSUMER_WARPS));
DEVICE bool is_short(const Tile& tile) { return SHORT_TILES && (!TALL_TILES || uniform(tile.split_rows) <= SHORT_ROWS); }

struct Consumer {
  using Stack = SegmentStack<INVARIANT && Q_ALL_IN_REGISTERS ? KEY_PANELS + STACK_PANELS : 0>;

  const Params& p;
  Storage& shared;
  const int warp;  // among the consumers
  Ring<1> q_ring{shared.q_ring[warp / 4]};
  Ring<K_STAGES> k_ring{shared.k_ring};
  Ring<V_STAGES> v_ring{shared.v_ring};
  PingPong pingpong{warp / 4};
  bool paired;  // whether all consumers work on this tile

  ScoreProduct qk;
  ValueProduct pv;
  Softmax<SCORES> softmax{softmax_scale(p)};
  float scores[SCORES];
  u32 weights[SCORES / 2];

  DEVICE void run() {
    for_each_tile(shared.schedule, [&](const Tile& tile) {
      if (is_short(tile)) return attend_short(tile);
      paired = WARPGROUPS > 1 && uniform(tile.paired);
      if (paired || warp < 4) return attend(tile);
      k_ring.count = (k_ring.count + uniform(tile.blocks)) % (2 * K_STAGES);
      v_ring.count = (v_ring.count + uniform(tile.blocks)) % (2 * V_STAGES);
    });
    finish_block(p, shared.schedule, warp);
  }

  DEVICE void attend_short(const Tile& tile) {
    ShortTile work{p, tile, warp};
    work.take_queries(shared.q[warp / 4], q_ring);
    // A consumer that sat out the last tile is far ahead of the rings, and would misread their phases.
    work.synchronize();
    work.attend(shared, k_ring, v_ring);
    static_assert(!SHORT_TILES || 8 * sizeof(WarpOutputs) <= VALUE_PANELS * KV_PANEL_BYTES);
    work.write_results<8>(reinterpret_cast<WarpOutputs*>(shared.v[v_ring.stage()]), shared.row_sums);
    release_after_loads(v_ring);
  }

  // Each turn holds one block's scores and the previous block's values, even if a segment ends between the two.
  // The first block goes through the same softmax as the others, which keeps the code short enough to start quickly.
  DEVICE void attend(const Tile& tile) {
    const ScoreSteps steps{p, tile, 16 * warp};
    const HandoverRole role = tile.own_role();
    Stack stack{p, role, shared.q[warp / 4][0], shared.v[warp / 4][VALUE_PANELS * ONES_PANEL], shared.row_sums};
    start_tile(tile, role);

    RowSums sums[2];
    FusedCap cap(steps.scale(), p.cap);
    NO_UNROLL for (BlockCursor block(tile, role);; block.advance()) {
      wgmma_wait<1>(scores);
      const bool is_ordinary = prepare_scores(steps, block, cap.expects_small);
      if (!is_ordinary || !take_ordinary_block(block, cap)) {
        if (!FUSED_CAP && !is_ordinary) release(k_ring), finish_values(!block.is_first);
        Softmax<SCORES> ending = softmax;
        if constexpr (FUSED_CAP) settle_capped_weights(steps, block, cap, is_ordinary);
        else settle_weights(block.starts_segment);
        if (block.ends_segment()) {
          const bool last = !INVARIANT || block.is_final();
          if (last) add_last_values(!block.starts_segment), ending = softmax;
          UNROLL for (int half = 0; half < 2; ++half) sums[half] = row_sums_of(ending, half, pv.row_sum(half));
          if (INVARIANT && 16 * warp < uniform(tile.rows) && !(last && role.hands_over())) stack.add(block.segment, last, pv, sums);
          if (last) break;
          discard_registers(pv.values);
          block.next_segment(tile);
        }
      }
      k_ring.wait_until_full();
      take_turn();
      fence_registers(weights), fence_registers(pv.values);
      start_scores();
      start_values(!block.starts_segment);
    }
    end_tile(tile, role, sums);
  }

  DEVICE void end_tile(const Tile& tile, HandoverRole role, const RowSums (&sums)[2]) {
    if (Q_ALL_IN_REGISTERS && tile.is_segmented()) release_after_loads(q_ring);
    if (Handover room = handover(role); role.hands_over()) return room.give(softmax), room.give(pv.values);
    float output[VALUE_DIM / 2];
    UNROLL for (int i = 0; i < VALUE_DIM / 2; ++i) output[i] = pv.output(i);
    write_rows<VALUE_DIM>(p, tile, 16 * warp, 0, output, sums);
  }

  // Computes the first block's scores, and takes any handover.
  DEVICE void start_tile(const Tile& tile, HandoverRole role) {
    q_ring.wait_until_full();
    qk.use_queries(shared.q[warp / 4], warp % 4);
    // A consumer that sat out the last tile is far ahead of the rings, and would misread their phases, so it waits for
    // its turn first.
    take_turn();
    k_ring.wait_until_full();
    start_scores();
    pass_turn();
    wgmma_wait<0>(scores);
    // Between segments, the sums borrow the queries' buffer.
    if (Q_ALL_IN_REGISTERS && !tile.is_segmented()) q_ring.release();
    // The zeros are never read. Without them ptxas would keep the last tile's values, in case they were.
    if (Handover room = handover(role); role.resumes()) room.take(softmax), room.take(pv.values);
    else UNROLL for (float& value : pv.values) value = 0;
    fence_registers(pv.values);
  }

  // In a handover, the warps' registers come after the part's stack.
  DEVICE Handover handover(HandoverRole role) const {
    constexpr int STACK_QUADS = HANDOVER_LEVELS * LEVEL_QUADS, WARP_QUADS = 32 * (ValueProduct::COUNT / 4 + 1);
    static_assert(!HANDOVERS || STACK_QUADS + CONSUMER_WARPS * WARP_QUADS <= HANDOVER_QUADS);
    return {p, role, STACK_QUADS + warp * WARP_QUADS};
  }

  DEVICE void take_turn() const { if (paired) pingpong.wait(); }
  DEVICE void pass_turn() const { if (paired) pingpong.pass(); }

  // A consumer that works alone arrives for the idle ones too. It has no branch, which would delay the arrival.
  template <int STAGES>
  DEVICE void release(Ring<STAGES>& ring, bool held = true) const {
    if (lane() < held * (paired ? 1 : WARPGROUPS)) barrier_arrive(ring.empty());
    const u32 count = ring.count;
    ring.advance();
    ring.count = held ? ring.count : count;
  }

  DEVICE void start_scores() {
    wgmma_fence();
    qk.start(scores, shared, k_ring.stage());
  }

  DEVICE void start_values(bool add) {
    v_ring.wait_until_full();
    wgmma_fence();
    pv.start(weights, shared, v_ring.stage(), add);
    pass_turn();
  }

  DEVICE void finish_values(bool were_started) {
    wgmma_wait<0>(pv.values);
    release(v_ring, were_started);
  }

  DEVICE void add_last_values(bool add) {
    take_turn();
    fence_registers(weights), fence_registers(pv.values);
    start_values(add);
    finish_values(true);
  }

  // Returns whether the block is ordinary: one that can try the old row maxima. Such blocks mostly meet one branch here.
  // Under a fused cap the scores stay as they are, and a block with a mask is not ordinary.
  DEVICE bool prepare_scores(const ScoreSteps& steps, const BlockCursor& block, bool expects_small) {
    if constexpr (!FUSED_CAP) steps.modify(scores, block.key);
    const bool frees_queries = !Q_ALL_IN_REGISTERS && block.is_final();
    if (__builtin_expect(!(steps.needs_mask<SCORES>(block.key) | block.starts_segment | frees_queries), 1)) return !FUSED_CAP || expects_small;
    if (frees_queries) q_ring.release();
    if constexpr (FUSED_CAP) return false;
    steps.mask(scores, block.key);
    return !block.starts_segment;
  }

  template <int FIRST, int END>
  DEVICE void exp_block(FusedCap& cap, u32* to) {
    if constexpr (FUSED_CAP) cap.guess_weights<FIRST, END>(softmax, scores, to);
    else softmax.exp_block<FIRST, END>(scores, to);
  }

  // Returns whether that is all: the weights are right and did not overflow, and no segment ends.
  DEVICE bool take_ordinary_block(const BlockCursor& block, FusedCap& cap) {
    release(k_ring);
    // The product with V still reads the last weights, so the first new ones wait in other registers.
    u32 early[EARLY_EXPS ? EARLY_EXPS / 2 : 1];
    if constexpr (EARLY_EXPS > 0) {
      // ptxas may put these exponentials off until after the wait for V, unless a branch depends on them. So one does,
      // and is never taken. If all of the block's exponentials are early, the last ones hide that branch's latency.
      constexpr int AWAITED = EARLY_EXPS < SCORES ? EARLY_EXPS : SCORES - 28;
      exp_block<0, AWAITED>(cap, early);
      const bool never = softmax.has_negative_weight();
      exp_block<AWAITED, EARLY_EXPS>(cap, early);
      fence_registers(early);
      if (__builtin_expect(__any_sync(ALL_LANES, never), 0)) v_ring.stop_reordering();
    }
    finish_values(!HANDOVERS || !block.is_first);
    UNROLL for (int i = 0; i < EARLY_EXPS / 2; ++i) weights[i] = copied(early[i]);
    exp_block<EARLY_EXPS, SCORES>(cap, weights);
    if (__builtin_expect(softmax.overflowed() | block.ends_segment() | cap.guessed_wrong(), 0)) return false;
    softmax.accept_block();
    return true;
  }

  DEVICE void settle_weights(bool starts_segment) {
    if (starts_segment || softmax.overflowed()) {
      const RowPair factors = raise_maxima(softmax, scores, weights, starts_segment);
      if (!starts_segment) pv.rescale(factors.of);
    }
    softmax.accept_block();
  }

  // Takes a block's weights from capped scores, unless those of an ordinary block stand.
  DEVICE void settle_capped_weights(const ScoreSteps& steps, const BlockCursor& block, FusedCap& cap, bool was_ordinary) {
    // With a branch round this release, ptxas 13.0 left the warp diverged at the votes below, and the kernel hung.
    release(k_ring, !was_ordinary);
    const bool caps = !was_ordinary || softmax.overflowed() || cap.guessed_wrong();
    const RowPair bases = bases_of(softmax, block.starts_segment);
    if (caps) {
      cap.apply(scores, bases);
      if (steps.needs_mask<SCORES>(block.key)) steps.mask(scores, block.key);
    }
    finish_values(!was_ordinary && !block.is_first);
    move_maxima(softmax, bases, -1);
    if (caps && !block.starts_segment) softmax.exp_block(scores, weights);
    settle_weights(block.starts_segment);
    move_maxima(softmax, bases, 1);
  }
};
