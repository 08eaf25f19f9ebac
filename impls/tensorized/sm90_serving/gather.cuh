// Copies rows that lie anywhere in global memory into swizzled panels, with cp.async.
#pragma once
#include "common/wgmma.cuh"
#include "sm80/ampere.cuh"

// Copies up to 32 rows. Lane i gives the address of row i, or null for zeros.
template <int PANELS>
DEVICE void gather_rows(u32 to, int panel_bytes, int rows, const char* own_row, int row_bytes) {
  const u32 own_lane = fresh_lane();
  const int column = own_lane % 8 * 16;
  // Several rows' addresses are exchanged at once, so that their latencies overlap.
  constexpr int BATCH = PANELS > 2 ? 1 : PRODUCER_REGISTERS < 32 ? 2 : 4;
  NO_UNROLL for (int done = 0; done < rows; done += 4 * BATCH) {
    const int first = done + own_lane / 8;
    const char* from[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i)
      from[i] = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(own_row), first + 4 * i));
    UNROLL for (int i = 0; i < BATCH; ++i) {
      const u32 row = first + 4 * i, place = to + row * ROW_BYTES + (column ^ row % 8 * 16);
      UNROLL for (int panel = 0; panel < PANELS; ++panel) {
        const int at = column + panel * ROW_BYTES;
        cp_async(place + panel * panel_bytes, from[i] + at, from[i] && at < row_bytes);
      }
    }
  }
}

// The address `index * unit` bytes after `origin`, in one instruction. Written plainly it takes three, because ptxas
// splits a 64-bit multiply-add whose addend is used again.
template <class T>
DEVICE const T* indexed(const T* origin, u32 index, u32 unit) {
  asm("{ .reg .u32 low, high; mov.b64 {low, high}, %0;\n"
      "mad.lo.cc.u32 low, %1, %2, low; madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high}; }"
      : "+l"(origin)
      : "r"(index), "r"(unit));
  return origin;
}

// Copies 32 rows that all exist, and lie a 32-bit number of units from an origin. Every instruction of a loader delays
// the consumers, and this takes under half as many as gather_rows.
struct IndexedGather {
  const char* from;  // this lane's 16 bytes of the row at the origin
  u32 unit;
  int bytes_left;  // of a row, from there on

  DEVICE IndexedGather(const char* origin, u32 unit, int row_bytes) : from(origin + lane() % 8 * 16), unit(unit), bytes_left(row_bytes - lane() % 8 * 16) {}

  // Each eight lanes copy every fourth row, and hold those rows' indices among themselves.
  static DEVICE int own_row() { return lane() % 8 * 4 + lane() / 8; }

  template <int PANELS>
  DEVICE void copy(u32 to, int panel_bytes, u32 own_index) const {
    const u32 own_lane = fresh_lane(), first = to + chunk_offset(own_lane / 8, own_lane % 8);
    // Four rows on, the swizzle swaps the halves of a row. After eight it repeats.
    const u32 places[2] = {first, first ^ (4 * ROW_BYTES + ROW_BYTES / 2)};
    UNROLL for (int step = 0; step < 8; ++step) {
      const char* row = indexed(from, __shfl_sync(ALL_LANES, own_index, step, 8), unit);
      UNROLL for (int panel = 0; panel < PANELS; ++panel)
        cp_async(places[step % 2] + step / 2 * 8 * ROW_BYTES + panel * panel_bytes, row + panel * ROW_BYTES, LATENT || panel * ROW_BYTES < bytes_left);
    }
  }
};

// The warp's one arrival on `barrier` takes effect when all of its cp.async copies have landed.
DEVICE void arrive_after_gathers(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
  __syncwarp();
  if (elect_one()) barrier_arrive(barrier);
}

// A warp must not exit while its cp.async copies are in flight.
DEVICE void wait_for_gathers() { asm volatile("cp.async.wait_all;" ::: "memory"); }
