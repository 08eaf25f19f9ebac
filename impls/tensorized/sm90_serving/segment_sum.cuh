// Sums a part's segments pairwise, as segments.cuh describes.
//
// Sums that wait for their partner lie on a stack in global memory, which each block reuses, so it stays in L2. But L2
// is little faster than HBM. So the most frequent ones, those of a single segment, stay on the chip as far as there is
// room. A thread reads only what it has written itself, or what a handover has brought it, and needs no fence.
#pragma once
#include "common/products.cuh"
#include "sm90_serving/handover.cuh"
#include "sm90_serving/results.cuh"

// A level holds each thread's outputs, and then the RowSums of each quad's two rows. variant.py counts the same.
constexpr int STACK_LEVELS = 5, STACK_THREADS = 128 * WARPGROUPS, OUTPUT_QUADS = VALUE_DIM / 8;
constexpr int LEVEL_QUADS = OUTPUT_QUADS * STACK_THREADS + STACK_THREADS / 2;
static_assert(1 << STACK_LEVELS == MOST_SEGMENTS);

// A single segment's first columns lie in the warp's own rows of PANELS panels of shared memory.
// The products read only one quad of each row in V's panels of ones, so each thread has the other seven of a row too.
template <int PANELS>
struct SegmentStack {
  static constexpr int PANEL_QUADS = 4 * PANELS, NEAR_QUADS = PANEL_QUADS + 8 * ONES_PANEL;
  static_assert(NEAR_QUADS <= OUTPUT_QUADS && (!PANELS || !ONES_PANEL || V_STAGES * BLOCK_KEYS == STACK_THREADS));

  const Params& p;
  const HandoverRole role;
  char *const panels, *const own_ones;
  RowSums* const near_sums;
  float4 displaced;  // the quad whose place the ones have

  // Takes the results of the part's segment `index`. After the last one, they are those of the whole part.
  DEVICE void add(u32 index, bool last, ValueProduct& pv, RowSums (&sums)[2]) {
    // Each bit of the index stands for a sum on the stack, and the lowest for a single segment's.
    float4* top = role.bits ? handover_of(p, role) : p.stacks + blockIdx.x * STACK_LEVELS * LEVEL_QUADS;
    top += __popc(index) * LEVEL_QUADS;
    // A segment can't wait on the chip for a partner that another block will finish.
    const bool on_chip = PANELS && (index | 1) != role.segment();
    bool single = on_chip && index % 2;
    NO_UNROLL for (int left = last ? __popc(index) : __ffs(~index) - 1; left; --left, single = false)
      add_level(top -= LEVEL_QUADS, single, pv, sums);
    if (!last) store_level(top, on_chip && index % 2 == 0, pv, sums);
  }

  DEVICE void add_level(float4* level, bool single, ValueProduct& pv, RowSums (&sums)[2]) {
    RowSums stored_sums[2];
    float4 stored[OUTPUT_QUADS];
    UNROLL for (int half = 0; half < 2; ++half) stored_sums[half] = single ? near_sums[own_sums(half)] : load_far_sums(level, half);
    UNROLL for (int quad = NEAR_QUADS; quad < OUTPUT_QUADS; ++quad) stored[quad] = __ldcg(far(level, quad));
    UNROLL for (int quad = 0; quad < NEAR_QUADS; ++quad) stored[quad] = single ? near(quad) : __ldcg(far(level, quad));

    MergeFactors factors[2];
    UNROLL for (int half = 0; half < 2; ++half) factors[half] = merge_sums(p, stored_sums[half], sums[half]), sums[half] = stored_sums[half];
    UNROLL for (int quad = 0; quad < OUTPUT_QUADS; ++quad) {
      const float earlier[4] = {stored[quad].x, stored[quad].y, stored[quad].z, stored[quad].w};
      UNROLL for (int i = 0; i < 4; ++i) pv.values[pv.place_of(4 * quad + i)] = factors[half_of(i)].add(earlier[i], pv.output(4 * quad + i));
    }
  }

  DEVICE void store_level(float4* level, bool single, ValueProduct& pv, const RowSums (&sums)[2]) {
    // A quad's lanes write the same sums to the same place, so all must have read the old ones.
    __syncwarp();
    UNROLL for (int half = 0; half < 2; ++half) {
      if (single) near_sums[own_sums(half)] = sums[half];
      else __stcg(far_sums(level, half), float4{sums[half].row_max, sums[half].total, sums[half].exact_total});
    }
    UNROLL for (int quad = 0; quad < OUTPUT_QUADS; ++quad) {
      const float4 four{pv.output(4 * quad), pv.output(4 * quad + 1), pv.output(4 * quad + 2), pv.output(4 * quad + 3)};
      if (quad < NEAR_QUADS && single) near(quad) = four;
      else __stcg(far(level, quad), four);
    }
  }

  DEVICE float4& near(int quad) {
    if (quad < PANEL_QUADS) return reinterpret_cast<float4*>(panels + (quad / 4 * 64 + threadIdx.x / 32 % 4 * 16) * ROW_BYTES)[quad % 4 * 32 + lane()];
    if (quad == PANEL_QUADS) return displaced;
    return reinterpret_cast<float4*>(own_ones)[threadIdx.x % BLOCK_KEYS * 8 + (quad - PANEL_QUADS ^ lane() % 8)];
  }
  static DEVICE float4* far(float4* level, int quad) { return level + quad * STACK_THREADS + threadIdx.x; }
  static DEVICE float4* far_sums(float4* level, int half) { return level + OUTPUT_QUADS * STACK_THREADS + own_sums(half); }
  static DEVICE RowSums load_far_sums(float4* level, int half) {
    const float4 four = __ldcg(far_sums(level, half));
    return {four.x, four.y, four.z};
  }
  static DEVICE int own_sums(int half) { return threadIdx.x / 4 * 2 + half; }
};
