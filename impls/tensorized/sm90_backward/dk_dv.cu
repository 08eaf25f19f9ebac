// dK and dV in one pass, for heads so wide that a warpgroup has registers for only one of them.
//
// Both consumers work on the same 64 resident keys. The first computes the scores, the weights and dV. The second
// computes dP, dS and dK, and each of its threads gets the unrounded weights from its counterpart in the first.
// They take turns on the tensor cores as in backward.cu. A turn computes one block's gradient, and the next block's
// scores or dP.
#include "common/backward/softmax.cuh"
#include "sm90_backward/loader.cuh"
#include "sm90_backward/products.cuh"

// The weights on their way between two warps. They lie over those of the warps' keys that are kept in registers.
struct WeightsBuffer {
  static constexpr int PANEL_FOURS = STEP_BYTES / (32 * sizeof(float4));
  static_assert(RESIDENT_S_STAGES == 1 && SCORES / 4 <= RESIDENT_S_REGISTER_STEPS / 4 * PANEL_FOURS);
  Storage& shared;
  const int warp;

  DEVICE float4& operator[](int four) const {
    char* rows = shared.resident_s[0][four / PANEL_FOURS] + warp * STEP_BYTES;
    return reinterpret_cast<float4*>(rows)[four % PANEL_FOURS * 32 + lane()];
  }

  enum State { FULL = 1 + WARPGROUPS, EMPTY = FULL + 4 };
  DEVICE void mark(State state) const { asm volatile("bar.arrive %0, 64;" ::"r"(state + warp) : "memory"); }
  DEVICE void wait_until(State state) const { asm volatile("bar.sync %0, 64;" ::"r"(state + warp) : "memory"); }
};

template <bool IS_DV>
struct Consumer {
  const Params& p;
  Storage& shared;
  const int warp;  // in the warpgroup
  Rings rings{shared};
  PingPong pingpong{!IS_DV};
  const WeightsBuffer weights{shared, warp};

  PairProduct<IS_DV ? DIM : VALUE_DIM, IS_DV ? RESIDENT_S_REGISTER_STEPS : RESIDENT_DP_REGISTER_STEPS> pair_product;
  float pairs[SCORES];      // the scores or dP
  u32 factors[SCORES / 2];  // the rounded weights or dS
  float gradient[(IS_DV ? VALUE_DIM : DIM) / 2];

  DEVICE void run() {
    if constexpr (!IS_DV) weights.mark(weights.EMPTY);
    for (;; rings.tile.release()) {
      rings.tile.wait_until_full();
      const Tile& tile = shared.tiles[rings.tile.stage()];
      const int blocks = uniform(tile.blocks);
      if (!blocks) break;
      work_on(tile, blocks);
    }
  }

  DEVICE void work_on(const Tile& tile, int blocks) {
    if constexpr (IS_DV) rings.resident_s.wait_until_full(), pair_product.load(shared.resident_s, warp);
    else rings.resident_dp.wait_until_full(), pair_product.load(shared.resident_dp[rings.resident_dp.stage()], warp);
    pingpong.wait();
    start_pairs();
    pingpong.pass();
    if constexpr (IS_DV) compute_weights<0>(tile), round_weights();
    else compute_ds();

    NO_UNROLL for (int block = 1; block < blocks; ++block) {
      wait_for_turn();
      if constexpr (IS_DV) {
        // The scores go first, so that the exponentials can start under the product for dV.
        start_pairs();
        start_gradient(block > 1);
        pingpong.pass();
        compute_weights<1>(tile);
        finish_gradient<0>();
        round_weights();
      } else {
        start_gradient(block > 1);
        start_pairs();
        pingpong.pass();
        finish_gradient<1>();
        compute_ds();
      }
    }

    // The TMA unit will write the next keys over the weights.
    if constexpr (IS_DV) fence_proxy_async();
    __syncwarp();
    rings.resident_s.release(), rings.resident_dp.release();
    wait_for_turn();
    start_gradient(blocks > 1);
    pingpong.pass();
    finish_gradient<0>();
    write_from_registers<IS_DV>(p, tile, warp, gradient);
  }

  DEVICE Descriptor queries() const { return stage_of(shared.streamed_s, rings.streamed_s.stage()); }
  DEVICE Descriptor douts() const { return stage_of(shared.streamed_dp, rings.streamed_dp.stage()); }

  DEVICE void wait_for_turn() {
    fence_registers(factors), fence_registers(gradient);
    pingpong.wait();
  }

  DEVICE void start_pairs() {
    if constexpr (IS_DV) rings.streamed_s.wait_until_full(), pair_product.start(pairs, queries());
    else rings.streamed_dp.wait_until_full(), pair_product.start(pairs, douts());
  }

  DEVICE void start_gradient(bool add) {
    if constexpr (IS_DV) rings.streamed_dp.wait_until_full();
    wgmma_fence();
    add_to_gradient(gradient, factors, IS_DV ? douts() : queries(), add);
    wgmma_commit();
  }

  template <int PENDING>
  DEVICE void finish_gradient() {
    wgmma_wait<PENDING>(gradient);
    if constexpr (IS_DV) rings.streamed_dp.release();
    else rings.streamed_s.release();
  }

  DEVICE Statistics block_statistics() const {
    Statistics statistics;
    statistics.point_at(shared.statistics[rings.streamed_s.stage()]);
    return statistics;
  }

  // Turns the scores into weights, and sends them to the other consumer.
  template <int PENDING>
  DEVICE void compute_weights(const Tile& tile) {
    const Statistics statistics = block_statistics();
    const StreamedBlock& block = shared.blocks[rings.streamed_s.stage()];
    const Cursor cursor = block.cursor;
    const TileMask mask = TileMask::of(p, tile, warp, cursor);
    const bool unmasked = !LATE_TANH && uniform(mask.is_unmasked(p));
    KeptBits<SCORES> kept;
    if constexpr (DROPOUT) kept.draw<true>(block.dropout, tile.row + STRIP_ROWS * warp, cursor.row, p.dropout_threshold);
    weights.wait_until(weights.EMPTY);
    wgmma_wait<PENDING>(pairs);
    if constexpr (SOFTCAP && !LATE_TANH) scaled_tanh(pairs, p.scale);
    if (__builtin_expect(unmasked, 1)) send_weights<false>(mask, statistics, kept);
    else send_weights<true>(mask, statistics, kept);
    weights.mark(weights.FULL);
    rings.streamed_s.release();
  }

  DEVICE void round_weights() {
    UNROLL for (int i = 0; i < SCORES; i += 2) factors[i / 2] = pack_weights(pairs[i], pairs[i + 1]);
  }

  // Under a softcap, what is sent has been multiplied by the slope of tanh.
  template <bool MASKED>
  DEVICE void send_weights(const TileMask& mask, const Statistics& statistics, const KeptBits<SCORES>& kept) {
    const BlockWeights<MASKED> block{p, mask, statistics, kept};
    UNROLL for (int first = 0; first < SCORES; first += 4) {
      float sent[4];
      UNROLL for (int i = first; i < first + 4; ++i) {
        const float score = block.capped(pairs[i]);
        pairs[i] = block.weight(i, score);
        sent[i % 4] = SOFTCAP ? pairs[i] * tanh_slope(score) : pairs[i];
      }
      weights[first / 4] = four_from(sent);
    }
  }

  DEVICE void compute_ds() {
    const Statistics statistics = block_statistics();
    rings.streamed_s.wait_until_full();
    wgmma_wait<0>(pairs);
    rings.streamed_dp.release();
    weights.wait_until(weights.FULL);
    UNROLL for (int first = 0; first < SCORES; first += 4) {
      const float4 four = weights[first / 4];
      const auto ds = [&](float weight, int i) { return ds_of(weight, pairs[first + i], statistics.delta(first + i)); };
      factors[first / 2] = pack(ds(four.x, 0), ds(four.y, 1)), factors[first / 2 + 1] = pack(ds(four.z, 2), ds(four.w, 3));
    }
    weights.mark(weights.EMPTY);
  }
};

extern "C" __global__ void __launch_bounds__(128 * (WARPGROUPS + 1), 1) tensorized_dk_dv(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Storage& shared = *reinterpret_cast<Storage*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  shared.init();

  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0 && elect_one()) load_tiles(p, shared);
  } else {
    grow_registers<252 - PRODUCER_REGISTERS / 2>();
    if (warp < 8) Consumer<true>{p, shared, warp - 4}.run();
    else Consumer<false>{p, shared, warp - 8}.run();
  }
}
