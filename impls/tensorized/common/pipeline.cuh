// How warps hand buffers and the tensor cores to one another.
#pragma once
#include "common/hopper.cuh"

// The barriers of a ring of buffers that the TMA unit fills and consumer warps read.
template <int STAGES>
struct RingBarriers {
  u64 full[STAGES], empty[STAGES];

  DEVICE void init(int reader_warps, int writers = 1) {
    UNROLL for (int stage = 0; stage < STAGES; ++stage) {
      barrier_init(shared_address(full + stage), writers);
      barrier_init(shared_address(empty + stage), reader_warps);
    }
  }
};

// One side's place in a ring.
template <int STAGES>
struct Ring {
  u32 barriers;
  u32 count = 0;  // buffers passed, modulo 2 * STAGES or a multiple of it

  DEVICE explicit Ring(RingBarriers<STAGES>& shared) : barriers(shared_address(&shared)) {}

  static constexpr bool POWER_OF_TWO = (STAGES & (STAGES - 1)) == 0;
  DEVICE u32 lap() const { return POWER_OF_TWO ? count / STAGES % 2 : count >= STAGES; }
  DEVICE u32 stage() const { return POWER_OF_TWO ? count % STAGES : count - lap() * STAGES; }
  DEVICE u32 full() const { return barriers + 8 * stage(); }
  DEVICE u32 empty() const { return full() + 8 * STAGES; }
  DEVICE void advance() { count = POWER_OF_TWO || count + 1 < 2 * STAGES ? count + 1 : 0; }

  DEVICE Ring after(u32 buffers) const {
    static_assert(POWER_OF_TWO);
    Ring later = *this;
    later.count += buffers;
    return later;
  }

  DEVICE bool is_full() const { return barrier_try_wait(full(), lap()); }
  DEVICE void wait_until_full() const { barrier_wait(full(), lap()); }
  DEVICE void wait_until_empty() const { barrier_wait(empty(), lap() ^ 1); }

  // ptxas hoists a wait for a product above the work meant to overlap with it, but not out of a basic block.
  // Waiting again for a buffer that is still held ends the block, at almost no cost.
  DEVICE void stop_reordering() const { wait_until_full(); }

  // Each reading warp calls this once for each buffer.
  DEVICE void release() {
    if (lane() == 0) barrier_arrive(empty());
    advance();
  }
};

// Warpgroups take the tensor cores in turn, so that one's softmax runs under the others' products.
struct PingPong {
  int mine, next;

  DEVICE explicit PingPong(int warpgroup) : mine(1 + warpgroup), next(1 + (warpgroup + 1) % WARPGROUPS) {
    if (warpgroup == WARPGROUPS - 1) pass();
  }
  DEVICE void wait() const { asm volatile("bar.sync %0, 256;" ::"r"(mine) : "memory"); }
  DEVICE void pass() const { asm volatile("bar.arrive %0, 256;" ::"r"(next) : "memory"); }
};
