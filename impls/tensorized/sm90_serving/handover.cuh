// Passes an unfinished part from one block to another, which goes on as if it had attended the earlier keys itself.
//
// Each warp writes its registers to global memory, and the warp in the same place of the other block reads them.
// A flag says that they are written. Warps that have time to wait raise it and watch it. See stretches.cuh for the use.
#pragma once
#include "sm90_serving/scores.cuh"

constexpr int HANDOVER_QUADS = HANDOVER_BYTES / sizeof(float4);

// The room for one block's state, which starts with the part's stack of sums if it has one.
DEVICE float4* handover_of(const Params& p, HandoverRole role) { return p.handovers + role.handover() * HANDOVER_QUADS; }

DEVICE u64* flag_of(const Params& p, HandoverRole role) { return reinterpret_cast<u64*>(p.counters + HANDED_OVER) + role.handover(); }

// The scheduler calls this when all warps have left the tile.
DEVICE void signal_handover(const Params& p, HandoverRole role) {
  if (lane() == 0) add_release(flag_of(p, role), 1);
}

// The loader of queries calls this first, so a warp that has the queries may take the handover.
DEVICE void await_handover(const Params& p, const Tile& tile) {
  const HandoverRole role = tile.own_role();
  if (!role.resumes()) return;
  u64* flag = flag_of(p, role);
  while (!__all_sync(ALL_LANES, load_acquire(flag))) {}
  // Counters are zero between launches.
  if (lane() == 0) *flag = 0;
}

struct Handover {
  float4* quads;

  // The warp's registers start at `first_quad` in the room.
  DEVICE Handover(const Params& p, HandoverRole role, int first_quad) : quads(handover_of(p, role) + first_quad + lane()) {}

  template <int N>
  DEVICE void give(const float (&values)[N]) {
    UNROLL for (int i = 0; i < N; i += 4, quads += 32) __stcg(quads, float4{values[i], values[i + 1], values[i + 2], values[i + 3]});
  }

  template <int N>
  DEVICE void take(float (&values)[N]) {
    UNROLL for (int i = 0; i < N; i += 4, quads += 32) {
      const float4 four = __ldcg(quads);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  }

  template <int N>
  DEVICE void give(const Softmax<N>& softmax) {
    give({softmax.row_max[0], softmax.row_max[1], VECTOR_SUM ? softmax.sum[0] : 0, VECTOR_SUM ? softmax.sum[1] : 0});
  }

  template <int N>
  DEVICE void take(Softmax<N>& softmax) {
    float state[4];
    take(state);
    UNROLL for (int half = 0; half < 2; ++half) softmax.row_max[half] = state[half], softmax.sum[half] = state[2 + half];
    softmax.restore_offsets();
  }
};
