// A warp rounds 16 rows of a gradient from its accumulator, and writes them.
#pragma once
#include "common/backward/problem.cuh"

template <int N>
DEVICE u32 scaled_pair(const float (&values)[N], float factor, int pair) {
  return pack(values[2 * pair] * factor, values[2 * pair + 1] * factor);
}

// Neighbouring lanes trade pairs, so that a quad writes whole sectors. `row_step` counts elements.
template <int N>
DEVICE void write_strip(u32* first_row, i64 row_step, int rows, int columns, const float (&values)[N], float factor,
                        u32 lane = ::lane()) {
  const bool odd = lane % 2;
  const int column = odd * 8 + lane % 4 / 2 * 4;
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = lane / 4 + 8 * half, columns_left = row < rows ? columns - column : 0;
    uint2* to = reinterpret_cast<uint2*>(first_row) + (row * row_step + column) / 4;
    UNROLL for (int step = 0; step < N / 8; ++step) {
      const u32 low = scaled_pair(values, factor, 4 * step + half), high = scaled_pair(values, factor, 4 * step + 2 + half);
      const u32 traded = __shfl_xor_sync(ALL_LANES, odd ? low : high, 1);
      if (16 * step < columns_left) to[4 * step] = {odd ? traded : low, odd ? high : traded};
    }
  }
}

DEVICE float4 four_from(const float* values) { return {values[0], values[1], values[2], values[3]}; }

// IS_DV chooses between dV and the pass's dQ or dK.
template <bool IS_DV>
DEVICE float gradient_scale(const Params& p) { return IS_DV ? p.dv_scale : p.grad_s_scale; }

// Leaves a split tile's result in fp32, for tensorized_combine.
template <bool IS_DV, int N>
DEVICE void write_part(const Params& p, int part, int warp, const float (&gradient)[N]) {
  float* to = p.parts + (u64(part) * (RESIDENT_ROWS / STRIP_ROWS) + warp) * PART_STRIP_FLOATS + (IS_DV ? STRIP_FLOATS : 0) + 4 * fresh_lane();
  UNROLL for (int i = 0; i < N; i += 4) reinterpret_cast<float4*>(to)[i / 4 * 32] = four_from(gradient + i);
}

template <bool IS_DV, class Tile, int N>
DEVICE void write_from_registers(const Params& p, const Tile& tile, int warp, const float (&gradient)[N]) {
  if (__builtin_expect(uniform(tile.part) >= 0, 0)) return write_part<IS_DV>(p, tile.part, warp, gradient);
  const int dim = IS_DV ? p.value_dim : p.head_dim;
  const i64 row_step = i64(p.grad_heads) * dim;
  u32* to = (IS_DV ? p.dv : p.grad_s) + (tile.grad_row * dim + STRIP_ROWS * warp * row_step) / 2;
  write_strip(to, row_step, tile.rows - STRIP_ROWS * warp, dim, gradient, gradient_scale<IS_DV>(p), fresh_lane());
}
