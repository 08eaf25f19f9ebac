// The loop over keys, on mma.sync. A warp takes STRIPS strips of 16 rows, and its share of each block of keys.
#pragma once
#include "common/dropout.cuh"
#include "common/mask.cuh"
#include "common/softmax.cuh"
#include "sm80/staging.cuh"

constexpr int WARP_KEYS = BLOCK_KEYS / KEY_WARPS;
constexpr int SCORES = WARP_KEYS / 2;  // per thread and strip
constexpr int DIM_STEPS = DIM / 16, KEY_STEPS = WARP_KEYS / 16;
constexpr int GROUPS_AHEAD = STAGES == 1 ? 1 : 2 * (STAGES - 1);  // of copies, under way before the loop
// With few rows, memory sets the pace: the next block is asked for while this one's values travel, for one more barrier.
constexpr bool VALUES_LAG = KEY_WARPS > 1;

DEVICE float softmax_scale(const Params& p) { return SCALED_EARLY ? 1 : p.scale; }

// The address of 16 columns, given this lane's offset for the first 16. Other offsets are whole rows.
DEVICE u32 step_address(u32 rows, u32 lane_offset, int panel_bytes, int step) {
  return rows + (lane_offset ^ step % 4 * 32) + step / 4 * panel_bytes;
}

struct Warp {
  const Params& p;
  const Tile& tile;
  const u32 shared;
  const int row_warp = KEY_WARPS == 1 ? threadIdx.x / 32 : threadIdx.x / 32 / KEY_WARPS;
  const int key_warp = threadIdx.x / 32 % KEY_WARPS;

  // Where this lane points ldmatrix. For K, the quarters are ordered so that each pair of them is one operand.
  const u32 q_lane = chunk_offset(16 * STRIPS * row_warp + lane() % 16, lane() / 16);
  const u32 k_lane = chunk_offset(WARP_KEYS * key_warp + lane() / 16 * 8 + lane() % 8, lane() / 8 % 2);
  const u32 v_lane = chunk_offset(WARP_KEYS * key_warp + lane() % 16, lane() / 16);

  Softmax<SCORES> softmax[STRIPS];
  float output[STRIPS][DIM / 2] = {};
  float row_sums[STRIPS][4] = {};
  u32 queries[DIM_STEPS][STRIPS][4];
  u32 weights[STRIPS][SCORES / 2];
  float slopes[STRIPS][2];

  DEVICE int row_index(int strip, int half) const { return 16 * (STRIPS * row_warp + strip) + thread_row(half); }

  // What the output is to be divided by, and the same from unrounded weights, for the LSE.
  DEVICE float total(int strip, int half) const { return ROW_SUM ? row_sums[strip][2 * half] : exact_total(strip, half); }
  DEVICE float exact_total(int strip, int half) const { return VECTOR_SUM ? quad_sum(softmax[strip].sum[half]) : 0; }

  // After load_queries().
  DEVICE void attend() {
    KeyLoader loader(p, tile, shared);
    if constexpr (STAGES == 1) loader.load_keys(0), cp_async_commit();
    NO_UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) loader.load_block(stage);
    prepare_rows();

    // The first block taken sets the row maxima, so it counts as an edge too.
    const int last_key = tile.first_key + (tile.key_blocks() - 1) * BLOCK_KEYS;
    const int unmasked_from = tile.diagonal(p, TILE_ROWS) - p.left;
    const int unmasked_to = min(tile.diagonal(p, 0) + p.right + 1 - BLOCK_KEYS, last_key - 1);
    int stage = 0;
    NO_UNROLL for (int key = last_key; key >= tile.first_key; key -= BLOCK_KEYS) {
      const bool at_edge = key > unmasked_to || (LEFT_WINDOW && key < unmasked_from);
      if constexpr (STAGES == 1) {
        // Values arrive while the keys are in use, and the next keys while the values are.
        cp_async_wait<0>();
        loader.load_values(0), cp_async_commit(), loader.advance();
        softmax_block(0, key, at_edge);
        cp_async_wait<0>();
        loader.load_keys(0), cp_async_commit();
        add_values(0);
      } else {
        cp_async_wait<GROUPS_AHEAD - (VALUES_LAG ? 1 : 2)>();
        loader.load_block(stage == 0 ? STAGES - 1 : stage - 1);
        softmax_block(stage, key, at_edge);
        if constexpr (VALUES_LAG) cp_async_wait<GROUPS_AHEAD>();
        add_values(stage);
        stage = stage == STAGES - 1 ? 0 : stage + 1;
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  DEVICE void prepare_rows() {
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      softmax[strip].scale = softmax_scale(p);
      softmax[strip].reset();
      if constexpr (ALIBI) {
        const float* batch_slopes = p.alibi_slopes + i64(tile.s.batch) * p.slopes_per_batch;
        UNROLL for (int half = 0; half < 2; ++half)
          slopes[strip][half] = batch_slopes[tile.row(p, row_index(strip, half)).head] * 1.4426950408889634f;
      }
    }
    if constexpr (Q_IN_REGISTERS) {
      cp_async_wait<GROUPS_AHEAD>();
      UNROLL for (int step = 0; step < DIM_STEPS; ++step) take_queries(step);
    }
  }

  DEVICE void take_queries(int step) {
    UNROLL for (int strip = 0; strip < STRIPS; ++strip)
      ldmatrix(queries[step][strip], step_address(shared + 16 * strip * ROW_BYTES, q_lane, Q_PANEL_BYTES, step));
  }

  // Scores = Q K^T, capped and biased.
  DEVICE void score(float (&scores)[STRIPS][SCORES], int stage, int key) {
    const u32 keys = shared + KEYS_AT + stage * STAGE_BYTES;
    UNROLL for (int i = 0; i < DIM_STEPS * KEY_STEPS; ++i) {
      // With Q at hand, keys are finished 16 at a time, and their exponentials run beside the next products.
      const int step = Q_IN_REGISTERS ? i % DIM_STEPS : i / KEY_STEPS;
      const int key_step = Q_IN_REGISTERS ? i / DIM_STEPS : i % KEY_STEPS;
      if (!Q_IN_REGISTERS && key_step == 0) take_queries(step);
      u32 k[4];
      ldmatrix(k, step_address(keys + 16 * key_step * ROW_BYTES, k_lane, KV_PANEL_BYTES, step));
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
        mma_sync(scores[strip] + 8 * key_step, queries[step][strip], k);
        mma_sync(scores[strip] + 8 * key_step + 4, queries[step][strip], k + 2);
      }
    }
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      if constexpr (SCALED_EARLY) scale_and_cap(scores[strip], p.scale, p.cap);
      if constexpr (ALIBI)
        UNROLL for (int half = 0; half < 2; ++half)
          add_alibi_row(scores[strip], half, slopes[strip][half], to_diagonal(strip, half, key));
    }
  }

  DEVICE int thread_key(int key) const { return key + WARP_KEYS * key_warp + thread_column(); }
  DEVICE int to_diagonal(int strip, int half, int key) const {
    return tile.diagonal(p, row_index(strip, half)) - thread_key(key);
  }

  DEVICE void softmax_block(int stage, int key, bool at_edge) {
    if (!LAZY_RESCALE || __builtin_expect(at_edge || !softmax_with_old_max(stage, key), 0)) softmax_with_new_max(stage, key);
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) softmax[strip].accept_block();
    if constexpr (DROPOUT)
      UNROLL for (int strip = 0; strip < STRIPS; ++strip)
        UNROLL for (int half = 0; half < 2; ++half) {
          const Row row = tile.row(p, row_index(strip, half));
          DropoutMask::of(*p.dropout_seed, tile.s.batch * p.kv_heads * p.group + row.head)
              .apply_to_row(weights[strip], half, row.query, key, p.dropout_threshold);
        }
  }

  // With no mask and no maximum. If a weight overflows, the scores are computed again: keeping them takes registers.
  DEVICE bool softmax_with_old_max(int stage, int key) {
    float scores[STRIPS][SCORES] = {};
    score(scores, stage, key);
    bool overflowed = false;
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      softmax[strip].exp_block(scores[strip], weights[strip]);
      overflowed |= softmax[strip].overflowed();
    }
    return !overflowed;
  }

  DEVICE void softmax_with_new_max(int stage, int key) {
    float scores[STRIPS][SCORES] = {};
    score(scores, stage, key);
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int on_diagonal = to_diagonal(strip, half, key);
        mask_row(scores[strip], half, on_diagonal - p.left, min(on_diagonal + p.right + 1, tile.s.seq_k - thread_key(key)));
      }
      const RowPair factors = softmax[strip].update_row_max(scores[strip]);
      UNROLL for (int i = 0; i < DIM / 2; ++i) output[strip][i] *= factors.of[half_of(i)];
      UNROLL for (int i = 0; i < 4; ++i) row_sums[strip][i] *= factors.of[half_of(i)];
      softmax[strip].exp_block(scores[strip], weights[strip]);
      softmax[strip].expire_extreme_offsets();
    }
  }

  // Output += weights V. The tensorized row sum is one more product, with eight columns of ones.
  DEVICE void add_values(int stage) {
    constexpr u32 TWO_ONES = BF16 ? 0x3f803f80 : 0x3c003c00;
    const u32 ones[2] = {TWO_ONES, TWO_ONES}, values = shared + VALUES_AT + stage * STAGE_BYTES;
    UNROLL for (int key_step = 0; key_step < KEY_STEPS; ++key_step) {
      if constexpr (ROW_SUM)
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) mma_sync(row_sums[strip], weights[strip] + 4 * key_step, ones);
      UNROLL for (int step = 0; step < DIM_STEPS; ++step) {
        u32 v[4];
        ldmatrix_trans(v, step_address(values + 16 * key_step * ROW_BYTES, v_lane, KV_PANEL_BYTES, step));
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
          mma_sync(output[strip] + 8 * step, weights[strip] + 4 * key_step, v);
          mma_sync(output[strip] + 8 * step + 4, weights[strip] + 4 * key_step, v + 2);
        }
      }
    }
  }
};
