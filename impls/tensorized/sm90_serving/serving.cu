// Exact attention over a KV cache, for Hopper.
//
// Blocks are persistent. In each, one warp schedules tiles, three load them, and WARPGROUPS consumers own 64 rows
// each. Two consumers take turns on the tensor cores, as in sm90_forward/forward.cu. A tile of up to 64 rows mostly
// has the first consumer to itself, and a short one, such as a decode, may go to short_tile.cuh. An FP8 cache
// adds a warpgroup that widens the keys and values.
#include "common/products.cuh"
#include "sm90_serving/dequantize.cuh"
#include "sm90_serving/loader.cuh"
#include "sm90_serving/merge.cuh"
#include "sm90_serving/scheduler.cuh"
#include "sm90_serving/segment_sum.cuh"
#include "sm90_serving/short_tile.cuh"

constexpr int KEY_PANELS = DIM / PANEL_COLUMNS, VALUE_PANELS = VALUE_DIM / PANEL_COLUMNS;
constexpr int CONSUMER_WARPS = 4 * WARPGROUPS;

static_assert(!SHORT_TILES || (!FP8_CACHE && KEY_WARPS == CONSUMER_WARPS));
DEVICE bool is_short(const Tile& tile) { return SHORT_TILES && (!TALL_TILES || uniform(tile.split_rows) <= SHORT_ROWS); }

// ServingVariant.shared_bytes counts the same.
struct Storage {
  char q[WARPGROUPS][KEY_PANELS + STACK_PANELS][Q_PANEL_BYTES];  // once Q is in registers, SegmentStack takes all panels
#if FP8_CACHE
  char raw_k[RAW_STAGES][(KEY_PANELS + 1) / 2][KV_PANEL_BYTES];
  char raw_v[RAW_STAGES][(VALUE_PANELS + 1) / 2][KV_PANEL_BYTES];
#endif
  char k[K_STAGES][KEY_PANELS][KV_PANEL_BYTES];
  char v[V_STAGES][VALUE_PANELS + ONES_PANEL][KV_PANEL_BYTES];
  u32 ones[16 * ROW_BYTES / 4];  // after v, since the distance between panels is unsigned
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

struct Consumer {
  static constexpr bool Q_ALL_IN_REGISTERS = Q_REGISTER_STEPS == DIM / 16;
  using Stack = SegmentStack<Q_ALL_IN_REGISTERS ? KEY_PANELS + STACK_PANELS : 0>;

  const Params& p;
  Storage& shared;
  const int warp;  // among the consumers
  Ring<1> q_ring{shared.q_ring[warp / 4]};
  Ring<K_STAGES> k_ring{shared.k_ring};
  Ring<V_STAGES> v_ring{shared.v_ring};
  PingPong pingpong{warp / 4};
  bool paired;  // whether both consumers work on this tile

  ScoreProduct qk;
  ValueProduct pv;
  Softmax<SCORES> softmax{softmax_scale(p)};
  float scores[SCORES];
  u32 weights[SCORES / 2];

  DEVICE void run() {
    for_each_tile(shared.schedule, [&](const Tile& tile) {
      if (is_short(tile)) return attend_short(tile);
      paired = WARPGROUPS == 2 && uniform(tile.paired);
      if (paired || warp < 4) return attend(tile);
      k_ring.count = (k_ring.count + uniform(tile.blocks)) % (2 * K_STAGES);
      v_ring.count = (v_ring.count + uniform(tile.blocks)) % (2 * V_STAGES);
    });
    finish_block<CONSUMER_WARPS>(p, shared.schedule, warp);
  }

  DEVICE void attend_short(const Tile& tile) {
    ShortTile work{p, tile, warp};
    work.take_queries(shared.q[warp / 4], q_ring);
    // A consumer that sat out the last tile is far ahead of the rings, and would misread their phases.
    work.synchronize();
    work.attend(shared, k_ring, v_ring);
    work.write_results<VALUE_PANELS * KV_PANEL_BYTES / sizeof(WarpSlots)>(reinterpret_cast<WarpSlots*>(shared.v[v_ring.stage()]));
    release_after_loads(v_ring);
  }

  DEVICE void attend(const Tile& tile) {
    const ScoreSteps steps{p, tile, 16 * warp};
    q_ring.wait_until_full();
    qk.use_queries(shared.q[warp / 4], warp % 4);
    const HandoverRole role = tile.own_role();
    Stack stack{p, role, shared.q[warp / 4][0]};
    for_each_segment(tile, role, [&](u32 index, int last_key, int blocks, bool last) {
      attend_segment(steps, last_key, blocks, last, role.resumes() && index == role.segment());
      if (last && role.hands_over()) release_stack(tile), handover(role).give(softmax, pv.values);
      else end_segment(tile, stack, index, last);
      if constexpr (INVARIANT) discard_registers(pv.values);
    });
  }

  // In a handover, the warps' registers come after the part's stack.
  DEVICE Handover handover(HandoverRole role) const {
    constexpr int STACK_QUADS = HANDOVER_LEVELS * LEVEL_QUADS, WARP_QUADS = 32 * (ValueProduct::COUNT / 4 + 1);
    static_assert(!HANDOVERS || STACK_QUADS + CONSUMER_WARPS * WARP_QUADS <= HANDOVER_QUADS);
    return {p, role, warp, STACK_QUADS + warp * WARP_QUADS};
  }

  DEVICE void attend_segment(const ScoreSteps& steps, int last_key, int blocks, bool ends_tile, bool resumes) {
    const int first_key = last_key - (blocks - 1) * BLOCK_KEYS;
    const auto take_scores = [&](int key) {
      release(k_ring);
      if (!Q_ALL_IN_REGISTERS && ends_tile && key == first_key) q_ring.release();
      steps.apply(scores, key);
    };

    // The first block sets the row maxima. A consumer that sat out the last tile is far ahead of the rings, and would
    // misread their phases, so it waits for its turn first.
    take_turn();
    k_ring.wait_until_full();
    wgmma_fence();
    qk.start(scores, shared, k_ring.stage());
    pass_turn();
    wgmma_wait<0>(scores);
    // Between segments, the sums borrow the queries' buffer.
    if (Q_ALL_IN_REGISTERS && !steps.tile.is_segmented()) q_ring.release();
    take_scores(last_key);
    // The zeros are never read. Without them ptxas would keep the last tile's values, in case they were.
    if (resumes) handover(steps.tile.own_role()).take(softmax, pv.values);
    else if constexpr (HANDOVERS) UNROLL for (float& value : pv.values) value = 0;
    const RowPair factors = start_softmax(softmax, scores, weights, resumes);
    if (resumes) pv.rescale(factors.of);

    // Each turn holds one block's scores and the previous block's values.
    NO_UNROLL for (int key = last_key - BLOCK_KEYS; key >= first_key; key -= BLOCK_KEYS) {
      k_ring.wait_until_full();
      take_turn();
      fence_registers(weights), fence_registers(pv.values);
      wgmma_fence();
      qk.start(scores, shared, k_ring.stage());
      start_values(resumes || key != last_key - BLOCK_KEYS);
      wgmma_wait<1>(scores);
      take_scores(key);
      softmax_next_block();
    }

    take_turn();
    fence_registers(weights), fence_registers(pv.values);
    start_values(resumes || blocks > 1);
    wgmma_wait<0>(pv.values);
    release(v_ring);
  }

  DEVICE void take_turn() const { if (paired) pingpong.wait(); }
  DEVICE void pass_turn() const { if (paired) pingpong.pass(); }

  // A consumer that works alone arrives for the idle one too.
  template <int STAGES>
  DEVICE void release(Ring<STAGES>& ring) const {
    if (lane() < (paired ? 1 : WARPGROUPS)) barrier_arrive(ring.empty());
    ring.advance();
  }

  DEVICE void start_values(bool add) {
    v_ring.wait_until_full();
    wgmma_fence();
    pv.start(weights, shared, v_ring.stage(), add);
    pass_turn();
  }

  DEVICE void softmax_next_block() {
    // The product with V still reads the last weights, so the first new ones wait in other registers.
    u32 early[EARLY_EXPS ? EARLY_EXPS / 2 : 1];
    softmax.exp_block<0, EARLY_EXPS>(scores, early);
    if constexpr (EARLY_EXPS > 0) {
      fence_registers(early);
      // If more exponentials follow, ptxas may put these off too, unless the wait depends on them.
      v_ring.stop_reordering(EARLY_EXPS < SCORES && softmax.has_negative_weight());
    }
    wgmma_wait<0>(pv.values);
    release(v_ring);
    UNROLL for (int i = 0; i < EARLY_EXPS / 2; ++i) weights[i] = copied(early[i]);
    softmax.exp_block<EARLY_EXPS, SCORES>(scores, weights);

    RowPair factors;
    if (__builtin_expect(raise_overflowed_rows(softmax, scores, weights, factors), 0)) pv.rescale(factors.of);
    softmax.accept_block();
  }

  // Writes the results after the part's last segment.
  DEVICE void end_segment(const Tile& tile, Stack& stack, u32 segment, bool last) {
    RowSums sums[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float vector_sum = VECTOR_SUM ? quad_sum(softmax.sum[half]) : 0;
      sums[half] = {softmax.row_max[half], ROW_SUM ? pv.row_sum(half) : vector_sum, vector_sum};
    }
    float output[VALUE_DIM / 2];
    UNROLL for (int i = 0; i < VALUE_DIM / 2; ++i) output[i] = pv.output(i);
    if (INVARIANT && 16 * warp < uniform(tile.rows)) stack.add(segment, last, output, sums);
    if (!last) return;
    release_stack(tile);
    write_rows<VALUE_DIM>(p, tile, 16 * warp, 0, output, sums);
  }

  DEVICE void release_stack(const Tile& tile) {
    if (Q_ALL_IN_REGISTERS && tile.is_segmented()) release_after_loads(q_ring);
  }
};

DEVICE void load_all_queries(const Params& p, Storage& shared) {
  u32 laps = 0;  // a bit for each consumer's ring
  for_each_tile(shared.schedule, [&](const Tile& tile) {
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
  if (warp == 0) schedule_tiles(p, shared.schedule);
  else if (warp == 1) load_all_queries(p, shared);
#if FP8_CACHE
  else if (warp == 2) load_cache(p, shared.schedule, keys, shared.raw_k, shared.raw_k_ring, true);
  else load_cache(p, shared.schedule, values, shared.raw_v, shared.raw_v_ring, false);
#else
  else if (warp >= 2 + 2 * GATHER_WARPS) return;
  else if (warp % 2 == 0) load_cache(p, shared.schedule, keys, shared.k, shared.k_ring, warp == 2, GATHER_WARPS > 1 ? warp / 2 - 1 : 0);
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
  start_block<CONSUMER_WARPS>(p, shared, shared.q, 1 + 2 * GATHER_WARPS + CONSUMER_WARPS + 4 * FP8_CACHE);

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
