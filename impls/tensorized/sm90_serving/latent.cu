// Multi-head latent attention (MLA) over a KV cache, for Hopper: keys of 576 columns, whose first 512 are the values.
//
// The output of 64 rows fills the registers of two warpgroups, so the work is divided by product and not by rows. One
// warpgroup holds most of Q in registers, and computes the scores and the softmax. It hands the weights through shared
// memory to the other two, which multiply them by 256 columns of the values each. A block of keys is loaded once.
// Where rows come in multiples of 128, pairs of blocks share those loads too: see cluster.cuh.
#include "common/products.cuh"
#include "sm90_serving/finish.cuh"
#include "sm90_serving/handover.cuh"
#include "sm90_serving/loader.cuh"
#include "sm90_serving/scheduler.cuh"

constexpr int KEY_PANELS = DIM / PANEL_COLUMNS, Q_REGISTER_PANELS = Q_REGISTER_STEPS / 4;
constexpr int HALF_COLUMNS = VALUE_DIM / 2, WEIGHT_STAGES = 2;
constexpr int PASSING_STEP = 22;  // of the 36 that make a block's scores

// Where this block's rows start in a tile.
DEVICE int first_own_row() { return 64 * cluster_rank(); }

// A warp whose 16 rows don't exist has nothing to hand over.
DEVICE HandoverRole role_of_warp(const Tile& tile, int warp) {
  return HANDOVERS && (CLUSTER > 1 || 16 * (warp % 4) < uniform(tile.rows)) ? tile.own_role() : HandoverRole{};
}

// The eight warps of the output come first in a handover, and the four of the softmax after them.
constexpr int OUTPUT_WARP_QUADS = 32 * HALF_COLUMNS / 8;
static_assert(!HANDOVERS || 8 * OUTPUT_WARP_QUADS + 4 * 32 <= HANDOVER_QUADS);
DEVICE Handover output_handover(const Params& p, const Tile& tile, int warp) { return {p, tile.own_role(), warp * OUTPUT_WARP_QUADS}; }
DEVICE Handover softmax_handover(const Params& p, const Tile& tile, int warp) { return {p, tile.own_role(), 8 * OUTPUT_WARP_QUADS + 32 * warp}; }

// LatentVariant.shared_bytes counts the same.
struct Storage {
  char k[K_STAGES][KEY_PANELS][KV_PANEL_BYTES];
  char q[Q_REGISTER_PANELS][Q_PANEL_BYTES];  // on their way to registers, so the next tile's can be loaded ahead
  char q_rest[KEY_PANELS - Q_REGISTER_PANELS][Q_PANEL_BYTES];
  char weights[Q_PANEL_BYTES];       // the stages lie side by side in each row
  float factors[WEIGHT_STAGES][64];  // what the output so far must be multiplied by, before the block is added
  float2 sums[WEIGHT_STAGES][64];    // each row's maximum and total, beside a tile's last block
  Schedule schedule;
  RingBarriers<1> q_ring, q_rest_ring;
  RingBarriers<K_STAGES> k_ring;
  RingBarriers<WEIGHT_STAGES> weight_ring;

  DEVICE void init() {
    if (threadIdx.x == 192) q_ring.init(4), q_rest_ring.init(4), k_ring.init(8 * CLUSTER), weight_ring.init(8, 4);
    fence_proxy_async();
  }
};
static_assert(sizeof(Storage) <= SHARED_BYTES && WEIGHT_STAGES * BLOCK_KEYS <= PANEL_COLUMNS);

DEVICE void compute_weights(const Params& p, Storage& shared, int warp) {
  Ring<1> q_ring(shared.q_ring), q_rest_ring(shared.q_rest_ring);
  Ring<K_STAGES> k_ring(shared.k_ring);
  Ring<WEIGHT_STAGES> weight_ring(shared.weight_ring);
  // It has no branch, which would end a run of wgmma instructions.
  const auto pass_weights = [&](bool wanted) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(weight_ring.full()),
                 "r"(u32(wanted && lane() == 0))
                 : "memory");
    weight_ring.count += wanted;
  };

  for_each_tile(shared.schedule, [&](const Tile& tile) {
    u32 queries[4 * Q_REGISTER_STEPS];
    q_ring.wait_until_full();
    const u32 own_queries = shared_address(shared.q) + 16 * warp * ROW_BYTES;
    UNROLL for (int step = 0; step < Q_REGISTER_STEPS; ++step) ldmatrix(queries + 4 * step, matrix_address(own_queries, Q_PANEL_BYTES, step));
    release_after_loads(q_ring);
    const int last_key = uniform(tile.last_key), first_key = last_key - (uniform(tile.blocks) - 1) * BLOCK_KEYS;
    const ScoreSteps steps{p, tile, first_own_row() + 16 * warp};
    Softmax<SCORES> softmax{softmax_scale(p)};
    start_without_maxima(softmax);
    if (role_of_warp(tile, warp).resumes()) softmax_handover(p, tile, warp).take(softmax);
    q_rest_ring.wait_until_full();

    NO_UNROLL for (int key = last_key; key >= first_key; key -= BLOCK_KEYS) {
      float scores[SCORES];
      k_ring.wait_until_full();
      fence_registers(queries);
      wgmma_fence();
      const Descriptor keys = Descriptor::at(shared_address(shared.k[k_ring.stage()]));
      UNROLL for (int step = 0; step < DIM / 16; ++step) {
        const Descriptor columns = keys.plus(step / 4 * KV_PANEL_BYTES + step % 4 * 32);
        const Descriptor rest = Descriptor::at(shared_address(shared.q_rest)).plus((step / 4 - Q_REGISTER_PANELS) * Q_PANEL_BYTES + step % 4 * 32);
        if (step < Q_REGISTER_STEPS) Wgmma<BLOCK_KEYS>::mma_nt(scores, queries + 4 * step, columns, step > 0);
        else Wgmma<BLOCK_KEYS>::mma_nt(scores, rest, columns, true);
        // The last block's weights are held back, so that its values reach the tensor cores as these scores leave
        // them, and keep them busy while this block's softmax runs.
        if (step + 1 == PASSING_STEP) pass_weights(key != last_key);
      }
      wgmma_commit();
      k_ring.advance();
      weight_ring.wait_until_empty();
      wgmma_wait<0>(scores);

      steps.apply(scores, key);
      u32 weights[SCORES / 2];
      RowPair factors{{1, 1}};
      softmax.exp_block(scores, weights);
      raise_overflowed_rows(softmax, scores, weights, factors);
      softmax.accept_block();

      const u32 stage = weight_ring.stage(), rows = shared_address(shared.weights) + 16 * warp * ROW_BYTES;
      UNROLL for (int step = 0; step < BLOCK_KEYS / 16; ++step) stmatrix(matrix_address(rows, 0, step) ^ stage * 2 * BLOCK_KEYS, weights + 4 * step);
      UNROLL for (int half = 0; half < 2; ++half) shared.factors[stage][16 * warp + thread_row(half)] = factors.of[half];
      __syncwarp();
    }

    q_rest_ring.release();
    UNROLL for (int half = 0; half < 2; ++half)
      shared.sums[weight_ring.stage()][16 * warp + thread_row(half)] = {softmax.row_max[half], quad_sum(softmax.sum[half])};
    __syncwarp();
    pass_weights(true);
    if (role_of_warp(tile, warp).hands_over()) softmax_handover(p, tile, warp).give(softmax);
  });
}

// `warp` counts over both warpgroups.
DEVICE void compute_output(const Params& p, Storage& shared, int warp) {
  Ring<K_STAGES> k_ring(shared.k_ring);
  Ring<WEIGHT_STAGES> weight_ring(shared.weight_ring);
  const int first_index = 16 * (warp % 4), first_column = warp / 4 * HALF_COLUMNS;

  for_each_tile(shared.schedule, [&](const Tile& tile) {
    float output[HALF_COLUMNS / 2] = {};
    // The first weights show that the queries have come, and so has the handover.
    if (role_of_warp(tile, warp).resumes()) weight_ring.wait_until_full(), output_handover(p, tile, warp).take(output);
    RowSums sums[2];
    NO_UNROLL for (int left = uniform(tile.blocks);; weight_ring.release()) {
      weight_ring.wait_until_full();
      const float* factors = shared.factors[weight_ring.stage()] + first_index;
      const RowPair own{{factors[thread_row(0)], factors[thread_row(1)]}};
      if (__any_sync(ALL_LANES, own.of[0] != 1 || own.of[1] != 1)) {
        UNROLL for (int i = 0; i < HALF_COLUMNS / 2; ++i) output[i] *= own.of[half_of(i)];
      }
      const Descriptor weights = Descriptor::at(shared_address(shared.weights) + weight_ring.stage() * 2 * BLOCK_KEYS);
      const Descriptor values = Descriptor::at(shared_address(shared.k[k_ring.stage()][first_column / PANEL_COLUMNS]));
      // The fence for the weights stands here, since their writers have no time to spare.
      fence_proxy_async();
      fence_registers(output);
      wgmma_fence();
      // ptxas refuses one instruction of 256 columns in a kernel that starts with 128 registers.
      UNROLL for (int step = 0; step < BLOCK_KEYS / 16; ++step)
        UNROLL for (int panel = 0; panel < HALF_COLUMNS / PANEL_COLUMNS; panel += 2) {
          const Descriptor columns = values.plus(16 * ROW_BYTES * step + panel * KV_PANEL_BYTES).next_panel_after(KV_PANEL_BYTES);
          Wgmma<128>::mma_nn(output + 32 * panel, weights.plus(32 * step), columns, true);
        }
      wgmma_commit();
      wgmma_wait<0>(output);
      release_in_cluster(k_ring);
      if (--left == 0) break;
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      const float2 last = shared.sums[weight_ring.stage()][first_index + thread_row(half)];
      sums[half] = {last.x, last.y, last.y};
    }
    __syncwarp();
    weight_ring.release();
    if (role_of_warp(tile, warp).hands_over()) return output_handover(p, tile, warp).give(output);
    write_rows<HALF_COLUMNS>(p, tile, first_own_row() + first_index, first_column, output, sums);
  });
}

// A warp loads the panels of Q from FIRST on.
template <int FIRST, int PANELS>
DEVICE void load_all_queries(const Params& p, Storage& shared, char (&to)[PANELS][Q_PANEL_BYTES], RingBarriers<1>& barriers) {
  for_each_tile(shared.schedule, [&](const Tile& tile) {
    if constexpr (FIRST == 0) {
      await_handover(p, tile);
    } else {
      // These columns can't be loaded before the last tile ends, but they can wait in L2.
      NO_UNROLL for (int first = 0; first < 64; first += 32) {
        const char* row = p.q + tile.row(p, first_own_row() + first + fresh_lane()).offset(p.q_strides);
        UNROLL for (int panel = FIRST; panel < KEY_PANELS; ++panel) prefetch_l2(row + panel * ROW_BYTES);
      }
    }
    // The ring turns once for each tile. This warp has no register to count that in.
    Ring<1> ring(barriers);
    ring.count = &tile - shared.schedule.tiles;
    load_queries<FIRST>(p, tile, first_own_row(), to, ring);
    if constexpr (FIRST > 0) list_split_rows(p, tile);
  });
  wait_for_gathers();
}

#if CLUSTER > 1
#define CLUSTER_DIMS __cluster_dims__(CLUSTER, 1, 1)
#else
#define CLUSTER_DIMS
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1) CLUSTER_DIMS tensorized_latent(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Storage& shared = *reinterpret_cast<Storage*>(memory);
  if (INVARIANT && p.took_two_passes && uniform(*p.took_two_passes)) return;
  const int warp = uniform(threadIdx.x / 32);
  start_block(p, shared, shared.q, THREADS / 32 - 1);

  if (warp >= CONSUMER_WARPS) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 12) Scheduler{p, shared.schedule}.run();
    else if (warp == 13) load_cache(p, shared.schedule, keys_of(p), shared.k, shared.k_ring, true);
    else if (warp == 14) load_all_queries<0>(p, shared, shared.q, shared.q_ring);
    else load_all_queries<Q_REGISTER_PANELS>(p, shared, shared.q_rest, shared.q_rest_ring);
    return;
  }
  if (warp < 8) {
    grow_registers<CONSUMER_REGISTERS>();
    compute_output(p, shared, warp);
  } else {
    grow_registers<SCORE_REGISTERS>();
    compute_weights(p, shared, warp - 8);
  }
  finish_block(p, shared.schedule, warp);
  // A block must outlive the other's arrivals at its barriers. It can't arrive before the merge, which needs the
  // scheduler: that hangs under compute-sanitizer, where an arrival seems to wait for the other warps.
  cluster_arrive();
  cluster_wait();
}
