// One-instruction wrappers that any GPU from sm_80 on has. NVRTC has no toolkit headers, so all is inline PTX.
#pragma once
#include "generated/config.cuh"

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = 0xffffffff;
#define INF __int_as_float(0x7f800000)

DEVICE int lane() { return threadIdx.x % 32; }

// The compiler can't move what depends on this out of a loop, where it would take up registers all the time.
DEVICE u32 fresh_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane)::"memory");
  return lane;
}

// Tells the compiler that all lanes agree, so that it can use uniform registers and branches.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

DEVICE float exp2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// A backward pass's weight, from its score less the LSE. Only the rounding of a huge LSE can make that positive. Forcing
// its sign is free, and keeps weights finite.
DEVICE float recomputed_weight(float exponent) { return exp2_approx(-fabsf(exponent)); }

DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// a * b + c, clamped to [0, 1]; NaN gives 0.
DEVICE float fma_saturated(float a, float b, float c) {
  float y;
  asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"(y) : "f"(a), "f"(b), "f"(c));
  return y;
}

// The larger in each half of two pairs of 16-bit floats that aren't negative. NaN wins. They order as their bits do.
DEVICE u32 max_pairs(u32 a, u32 b) {
  u32 y;
#if __CUDA_ARCH__ >= 900
  asm("max.u16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
#else
  if constexpr (BF16) asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
  else asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(y) : "r"(a), "r"(b));
#endif
  return y;
}

// A copy that the compiler doesn't see through. It would otherwise write the value straight to a register that a
// running product still reads, and then serialise the products.
DEVICE u32 copied(u32 word) {
  asm volatile("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(word));
  return word;
}

// Rounds two floats to 16 bits each.
template <bool TO_BF16 = BF16>
DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (TO_BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The same, with zero for what is negative.
DEVICE u32 pack_positive(float low, float high) {
  u32 pair;
  if constexpr (BF16) asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <bool FROM_BF16 = BF16>
DEVICE float2 unpack(u32 pair) {
  if constexpr (FROM_BF16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  float2 both;
  asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(both.x), "=f"(both.y)
      : "r"(pair));
  return both;
}

// Loads 16 x 16 elements as the left operand of a product. Lane l names row l % 16, columns from 8 * (l / 16).
DEVICE void ldmatrix(u32* to, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

// A warp's accumulator covers 16 rows. A thread holds two of them, which it shares with the rest of its quad.
DEVICE constexpr int half_of(int element) { return element / 2 % 2; }
DEVICE constexpr int column_of(int element) { return element / 4 * 8 + element % 2; }
DEVICE int thread_row(int half) { return lane() / 4 + 8 * half; }
DEVICE int thread_column() { return lane() % 4 * 2; }

struct RowPair {
  float of[2];
};

DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// The sum over this lane and all earlier ones.
template <class Number>
DEVICE Number sum_up_to_lane(Number sum) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const Number before = __shfl_up_sync(ALL_LANES, sum, distance);
    if (lane() >= distance) sum += before;
  }
  return sum;
}
