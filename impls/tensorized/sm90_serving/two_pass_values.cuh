// The second pass of two_pass.cu: the product of a segment's weights with a slice of the values' columns.
// The first warpgroup multiplies, and the second loads.
#pragma once
#include "common/bulk.cuh"
#include "sm90_serving/loader.cuh"
#include "sm90_serving/results.cuh"
#include "sm90_serving/two_pass_plan.cuh"

// TwoPassVariant.shared_bytes counts the same.
struct alignas(1024) ValueStage {
  char values[2][KV_PANEL_BYTES];
  BlockWeights weights;
};

// One or two panels. Where only one is wanted, code that is rarely run takes two all the same, to keep the kernel short.
struct Slice {
  int first_panel, panels;
};

struct SliceProduct {
  // The waits take longer than one block's products, so this many blocks share them.
  static constexpr int GROUP = 4;
  static constexpr int PANEL_OUTPUTS = PANEL_COLUMNS / 2;

  const Params& p;
  const TileSegment& segment;
  const ValueStage* const stages;
  Ring<V_STAGES> ring;
  const int warp;

  float output[2][PANEL_OUTPUTS] = {};
  RowPair sums{}, maxima{{-INF, -INF}};

  // The maxima may change in the opening blocks and in the last `raising` ones. Those between them go in groups.
  DEVICE void run(Slice slice, int raising) {
    const int blocks = uniform(segment.blocks), after_opening = max(blocks - uniform(segment.opening), 0);
    const int after_groups = min(uniform(raising), after_opening), groups = u32(after_opening - after_groups) / GROUP;
    NO_UNROLL for (int singles = blocks - groups * GROUP; singles;) {
      take<1, 2>();
      if (--singles != after_groups) continue;
      if (slice.panels == 1) NO_UNROLL for (int left = groups; left; --left) take<GROUP, 1>();
      else NO_UNROLL for (int left = groups; left; --left) take<GROUP, 2>();
    }

    RowSums totals[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float total = quad_sum(sums.of[half]);
      totals[half] = {maxima.of[half], total, total};
    }
    NO_UNROLL for (int panel = slice.first_panel; panel < slice.first_panel + slice.panels; ++panel) {
      write_rows<PANEL_COLUMNS>(p, segment, 16 * warp, panel * PANEL_COLUMNS, output[0], totals);
      UNROLL for (int i = 0; i < PANEL_OUTPUTS; ++i) output[0][i] = output[1][i];
    }
  }

  // Only a single block may have new maxima. A warp without rows multiplies whatever is in the buffer.
  template <int BLOCKS, int PANELS>
  DEVICE void take() {
    // The lanes wait for the stages side by side.
    const Ring<V_STAGES> own_stage = ring.after(lane() % BLOCKS);
    while (!__all_sync(ALL_LANES, own_stage.is_full())) {}
    u32 weights[BLOCKS][SCORES / 2];
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      const WarpWeights& from = stages[ring.after(block).stage()].weights.of[warp];
      UNROLL for (int i = 0; i < SCORES / 8; ++i) reinterpret_cast<uint4*>(weights[block])[i] = from.weights[i][lane()];
      if constexpr (BLOCKS == 1) rescale(from.quads[lane() / 4].factors), maxima = from.quads[lane() / 4].maxima;
      const float2 latest = from.sums[lane()];
      sums.of[0] += latest.x, sums.of[1] += latest.y;
    }
    // The values at a ragged end come by cp.async.
    if (LEFT_WINDOW || BLOCKS == 1) fence_proxy_async();
    auto& accumulator = reinterpret_cast<float(&)[PANELS * PANEL_OUTPUTS]>(output);
    UNROLL for (auto& block : weights) fence_registers(block);
    fence_registers(accumulator), fence_registers(sums.of);
    wgmma_fence();
    UNROLL for (int block = 0; block < BLOCKS; ++block, ring.advance()) {
      const Descriptor values = Descriptor::at(shared_address(stages[ring.stage()].values)).next_panel_after(KV_PANEL_BYTES);
      UNROLL for (int step = 0; step < BLOCK_KEYS / 16; ++step)
        Wgmma<PANELS * PANEL_COLUMNS>::mma_nn(accumulator, weights[block] + 4 * step, values.plus(16 * ROW_BYTES * step), true);
    }
    wgmma_commit();
    wgmma_wait<0>(accumulator);
    if (lane() < BLOCKS) barrier_arrive(own_stage.empty());
  }

  // The sums are rounded before the next block's are added, as in latent.cu.
  DEVICE void rescale(RowPair factors) {
    UNROLL for (auto& panel : output) UNROLL for (int i = 0; i < PANEL_OUTPUTS; ++i) panel[i] *= factors.of[half_of(i)];
    UNROLL for (int half = 0; half < 2; ++half) sums.of[half] = __fmul_rn(sums.of[half], factors.of[half]);
  }
};

// The four warps take turns.
DEVICE void load_slice(const Params& p, const TileSegment& segment, Slice slice, ValueStage* stages, Ring<V_STAGES> ring, int warp) {
  // The weights were written by plain stores, and TMA reads them.
  asm volatile("fence.proxy.async.global;" ::: "memory");
  const int bytes = divide_up(segment.rows, 16) * sizeof(WarpWeights), blocks = uniform(segment.blocks);
  ring = ring.after(warp);
  NO_UNROLL for (int block = warp; block < blocks; block += 4, ring = ring.after(4)) {
    ValueStage& stage = stages[ring.stage()];
    ring.wait_until_empty();
    if (elect_one()) barrier_expect(ring.full(), bytes), bulk_load(shared_address(&stage.weights), segment.weights + block, bytes, ring.full());
    const int key = segment.key_of(block);
    const u32 to = shared_address(stage.values);
    if (uniform(!is_used(segment, key) || !is_used(segment, key + BLOCK_KEYS - 1))) load_used_rows<2>(p, segment, keys_of(p), key, to, ring, 0, slice.first_panel);
    else if (slice.panels == 1) load_by_tma<1>(p, segment, keys_of(p), key, to, ring, slice.first_panel);
    else load_by_tma<2>(p, segment, keys_of(p), key, to, ring, slice.first_panel);
  }
}
