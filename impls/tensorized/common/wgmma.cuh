// Warpgroup products, and the layout of their operands in shared memory.
//
// A matrix is cut into panels of 64 columns. A panel's rows are 128 bytes long, and the 16-byte pieces of row r are
// permuted by r % 8: the 128-byte swizzle, which the TMA unit writes and the tensor cores read.
#pragma once
#include "common/ptx.cuh"

constexpr int PANEL_COLUMNS = 64;
constexpr int ROW_BYTES = 128;

// This lane's address for ldmatrix or stmatrix: 16 rows from `rows`, 16 columns from 16 * step.
DEVICE u32 matrix_address(u32 rows, int panel_bytes, int step) {
  const u32 first = rows + lane() % 16 * ROW_BYTES + ((lane() / 16) ^ (lane() % 8)) * 16;
  return (first ^ (step % 4 * 32)) + step / 4 * panel_bytes;
}

// A matrix descriptor. Its fields count in units of 16 bytes.
struct Descriptor {
  u32 low;                             // the address, and from bit 16 the distance to the next panel
  u32 high = 8 * ROW_BYTES / 16 | 1 << 30;  // the distance to the next 8 rows, and the 128-byte swizzle

  static DEVICE Descriptor at(u32 address) { return {address % (1 << 18) / 16}; }
  DEVICE Descriptor plus(int bytes) const { return {low + bytes / 16, high}; }
  DEVICE Descriptor next_panel_after(int bytes) const { return {low + (bytes / 16 << 16), high}; }
  DEVICE Descriptor repeating_rows() const { return {low, 1 << 30}; }
  DEVICE u64 bits() const {
    u64 both;
    asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
    return both;
  }
};

// d (64 x N, fp32) = a (64 x 16) b (16 x N), plus d if `add`. Inline PTX must list every register, so
// wgmma.py writes out the widths that a variant needs:
//   mma_nt(d, a, b, add)    b is stored as N x 16; a is an Descriptor or four registers
//   mma_nn(d, a, b, add)    b is stored as 16 x N; a is a Descriptor or four registers
//   mma_nt_bf16             mma_nt from registers, in bf16 whatever the inputs' type
template <int N>
struct Wgmma;
#include "generated/wgmma.cuh"

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving work on these registers across this point.
template <int N>
DEVICE void fence_registers(float (&values)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int N>
DEVICE void fence_registers(u32 (&values)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// For an accumulator that the next product overwrites. The compiler would otherwise keep its old values until then.
template <int N>
DEVICE void discard_registers(float (&values)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "=f"(values[i]));
}

// Waits for `result`, while the PENDING groups committed after it may still run.
template <int PENDING, class T, int N>
DEVICE void wgmma_wait(T (&result)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  fence_registers(result);
}
