// How a warp's results leave the block.
#pragma once
#include "bulk.cuh"
#include "gradient_rows.cuh"
#include "scheduler.cuh"

DEVICE void add_to_sums(float* to, Storage& shared, int warp, const float (&piece)[32]) {
#if STAGED_SUMS
  float4* staging = reinterpret_cast<float4*>(shared.staging[warp]);
  wait_until_stores_are_read();
  __syncwarp();
  UNROLL for (int i = 0; i < 32; i += 4) staging[i / 4 * 32 + lane()] = {piece[i], piece[i + 1], piece[i + 2], piece[i + 3]};
  fence_async();
  __syncwarp();
  if (elect_one()) add_floats(to, shared_address(staging), 4 * PANEL_SUMS), commit_stores();
#else
  UNROLL for (int i = 0; i < 32; i += 4) add_four(to + i * 32 + 4 * lane(), piece + i);
#endif
}

DEVICE void write_gradient(const Params& p, Storage& shared, const Tile& tile, int warp, u32* to, const TensorMap& map,
                           const float (&gradient)[DIM / 2], float factor, int first_panel) {
#if STAGED_OUTPUT
  constexpr int PANEL_BYTES = STRIP_ROWS * ROW_BYTES;
  const u32 staging = shared_address(shared.staging[warp]) + first_panel * PANEL_BYTES;
  if (first_panel == 0) wait_until_stores_are_read(), __syncwarp();
  UNROLL for (int step = 0; step < DIM / 16; ++step) {
    u32 pairs[4];
    UNROLL for (int i = 0; i < 4; ++i) pairs[i] = scaled_pair(gradient, factor, 4 * step + i);
    store_matrix(matrix_address(staging, PANEL_BYTES, step), pairs);
  }
  fence_async();
  __syncwarp();
  const Origin at{tile.held.row + STRIP_ROWS * warp, tile.held.head, tile.held.batch};
  if (elect_one()) {
    UNROLL for (int panel = 0; panel < PANELS; ++panel) store_box(staging + panel * PANEL_BYTES, map, panel * PANEL_COLUMNS, at);
    commit_stores();
  }
#else
  const i64 row_step = i64(held_heads(p)) * p.head_dim;
  write_strip(to + (tile.grad_row * p.head_dim + STRIP_ROWS * warp * row_step) / 2, row_step, tile.rows - STRIP_ROWS * warp,
              p.head_dim, gradient, factor);
#endif
}
