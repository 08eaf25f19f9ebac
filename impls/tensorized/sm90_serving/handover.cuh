// Passes an unfinished part from one block to another, which goes on as if it had attended the earlier keys itself.
//
// Each warp writes its registers to global memory and raises a flag, and the warp in the same place of the other block
// reads them. stretches.cuh says why, and when.
#pragma once
#include "sm90_serving/scores.cuh"

// A handover has room for one block's state, and a flag for each warp that may have some.
constexpr int HANDOVER_QUADS = HANDOVER_BYTES / sizeof(float4), HANDOVER_WARPS = 12;

// The handover's room, which starts with the part's stack of sums if it has one.
DEVICE float4* handover_of(const Params& p, HandoverRole role) { return p.handovers + (role.handover() * CLUSTER + cluster_rank()) * HANDOVER_QUADS; }

struct Handover {
  float4* quads;
  u32* flag;

  // The warp's registers start at `first_quad` in the room.
  DEVICE Handover(const Params& p, HandoverRole role, int warp, int first_quad)
      : quads(handover_of(p, role) + first_quad + lane()),
        flag(p.counters + HANDED_OVER + (role.handover() * CLUSTER + cluster_rank()) * HANDOVER_WARPS + warp) {}

  template <int N>
  DEVICE void write(const float (&values)[N]) {
    UNROLL for (int i = 0; i < N; i += 4, quads += 32) __stcg(quads, float4{values[i], values[i + 1], values[i + 2], values[i + 3]});
  }

  template <int N>
  DEVICE void read(float (&values)[N]) {
    UNROLL for (int i = 0; i < N; i += 4, quads += 32) {
      const float4 four = __ldcg(quads);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  }

  template <int N>
  DEVICE void write(const Softmax<N>& softmax) {
    write({softmax.row_max[0], softmax.row_max[1], VECTOR_SUM ? softmax.sum[0] : 0, VECTOR_SUM ? softmax.sum[1] : 0});
  }

  template <int N>
  DEVICE void read(Softmax<N>& softmax) {
    float state[4];
    read(state);
    UNROLL for (int half = 0; half < 2; ++half)
      softmax.row_max[half] = state[half], softmax.offset[half] = state[half] * softmax.scale, softmax.sum[half] = state[2 + half];
    softmax.expire_extreme_offsets();
  }

  template <class... State>
  DEVICE void give(const State&... state) {
    (write(state), ...);
    __syncwarp();
    if (lane() == 0) asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flag) : "memory");
  }

  template <class... State>
  DEVICE void take(State&... state) {
    u32 given;
    do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(given) : "l"(flag) : "memory");
    while (!__all_sync(ALL_LANES, given));
    (read(state), ...);
    // Counters are zero between launches.
    if (lane() == 0) *flag = 0;
  }
};
