// One pass for both dQ and the bias's gradient, where the registers can hold one strip's sums for all of the keys.
//
// The teams share out a member's keys, and keep their sums of the bias's gradient from one member to the next. The
// first team makes the rows' statistics for all. Each adds its part of dQ to those of the teams before it, through
// shared memory, and the last writes the result. That order is fixed, so the gradients repeat bit for bit.
#include "sm90_bias/backward.cuh"

static_assert(STRIPS == 1 && TEAMS > 1);

struct QueryAndBiasGradients : QueriesResident {
  float sums[RANGE_BLOCKS * STEPS][SCORES] = {};
  float dq[DIM / 2];
  u32 ds[SCORES / 2];

  DEVICE void run() {
    NO_UNROLL for (int left = work.rounds(); left; --left, ++round) {
      load_resident();
      share_statistics();
      release_resident();
      if (team == 1) save_statistics();
      UNROLL for (int block = 0; block < RANGE_BLOCKS; ++block) {
        // A block past the end has zeros for keys, and an LSE of infinity gives it zero weights too.
        if (block == RANGE_BLOCKS - 1 && Work::team_block(block, team) * BLOCK >= p.streamed_rows) lse[0] = lse[1] = INF;
        streamed.wait_until_full();
        UNROLL for (int step = 0; step < STEPS; ++step) work_on(block, step);
        hold_stage();
      }
      add_up_dq();
    }
    write_bias_sums(sums);
  }

  DEVICE void share_statistics() {
    const u32 made = shared_address(shared.handovers.statistics_made + resident.stage());
    if (team > 0) return barrier_wait(made, resident.lap()), load_statistics();
    make_statistics();
    u32* to = shared_terms();
    to[0] = terms[0], to[32] = terms[1];
    __syncwarp();
    if (lane() == 0) barrier_arrive(made);
  }

  DEVICE void work_on(int block, int step) {
    compute_scores(block, step);
    if (step == 0 && block > 0) release_held_stage();
    float (&own)[SCORES] = sums[block * STEPS + step];
    UNROLL for (int i = 0; i < SCORES; i += 2) {
      const float low = score_gradient(i), high = score_gradient(i + 1);
      own[i] += low, own[i + 1] += high, ds[i / 2] = pack(low, high);
    }
    fence_registers(own), fence_registers(ds);
    const bool adds = block > 0 || step > 0;
    if (adds) fence_registers(dq);
    else discard_registers(dq);
    wgmma_fence();
    add_product(dq, ds, streamed_operand(0, step), adds);
    wgmma_commit();
  }

  // Rounds use two buffers in turn. The first team waits until the last one has read what the buffer held before.
  DEVICE void add_up_dq() {
    const u32 buffer = round % 2, lap = round / 2 % 2;
    const u64* added = shared.handovers.dq_added[buffer];
    barrier_wait(shared_address(added + (team ? team - 1 : TEAMS - 1)), lap ^ !team);
    wgmma_wait<0>(dq);
    release_held_stage();
    float4* own = shared.handovers.dq_sums[buffer][0] + 32 * warp + fresh_lane();
    if (team > 0) UNROLL for (int i = 0; i < DIM / 2; i += 4) {
      const float4 four = own[i / 4 * 128];
      dq[i] += four.x, dq[i + 1] += four.y, dq[i + 2] += four.z, dq[i + 3] += four.w;
    }
    if (team < TEAMS - 1) UNROLL for (int i = 0; i < DIM / 2; i += 4) own[i / 4 * 128] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
    __syncwarp();
    if (lane() == 0) barrier_arrive(shared_address(added + team));
    if (team == TEAMS - 1) write_rows(targets().result, p.head_dim, [&](int i) { return dq[i] * p.scale; });
  }
};

extern "C" __global__ void __launch_bounds__(128 * (WARPGROUPS + 1), 1) tensorized_dq_dbias(const __grid_constant__ Params p) {
  run_pass<QueryAndBiasGradients>(p);
}
