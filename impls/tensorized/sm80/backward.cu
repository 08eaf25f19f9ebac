// One pass of attention's backward, for any GPU from sm_80 on. DQ, DK and DV say which gradients it gives.
//
// A block of threads takes one tile, and each warp 16 of its resident rows. With keys resident, scores come out
// transposed, so P and dS feed dV and dK from registers. A fused pass also leaves dS in shared memory, and multiplies it
// into dQ one block later, so that one barrier for each block is enough.
#include "common/backward/gradient_rows.cuh"
#include "common/backward/softmax.cuh"
#include "common/bulk.cuh"
#include "sm80/ampere.cuh"

constexpr int THREADS = 32 * SLOT_STRIPS;

// Matrices lie in swizzled panels, as in staging.cuh.
struct Storage {
  char resident_s[PANELS][SLOT_ROWS * ROW_BYTES], resident_dp[NEEDS_DS ? PANELS : 1][SLOT_ROWS * ROW_BYTES];
  char streamed_s[STAGES][PANELS][BLOCK_ROWS * ROW_BYTES], streamed_dp[STAGES][PANELS][BLOCK_ROWS * ROW_BYTES];
#if DQ && DK
  char ds[2][SLOT_ROWS * ROW_BYTES];  // transposed: a row for each key
#endif
  float statistics[STAGES][BLOCK_STATISTICS];
  Tile tile;
};
static_assert(sizeof(Storage) <= SHARED_BYTES && DIM == VALUE_DIM && BLOCK_ROWS <= PANEL_COLUMNS);

// Copies the first `rows` rows at `at`, and fills the rest with zeros. Eight threads share a row.
template <int COUNT, int PANEL_BYTES>
DEVICE void copy_rows(char (&to)[COUNT][PANEL_BYTES], const void* tensor, const Strides& strides, int dim, Origin at, int rows) {
  const int thread = threadIdx.x / 32 * 32 + fresh_lane(), row = thread / 8, chunk = thread % 8;
  // Packed origins are in the coordinates of a tensor map: see origin_of().
  const i64 first = PACKED ? (at.batch + (at.row - PACKED_ROWS) + row) * strides.row : at.batch * strides.batch + (at.row + row) * strides.row;
  const char* from = static_cast<const char*>(tensor) + first + at.head * strides.head + 16 * chunk;
  UNROLL for (int ahead = 0; ahead < PANEL_BYTES / ROW_BYTES; ahead += THREADS / 8, from += THREADS / 8 * strides.row)
    UNROLL for (int panel = 0; panel < COUNT; ++panel)
      cp_async(shared_address(to[panel]) + chunk_offset(row, chunk) + ahead * ROW_BYTES, from + panel * ROW_BYTES,
               row + ahead < rows && panel * PANEL_COLUMNS + 8 * chunk < dim);
}

// Copies Q and dO, or K and V.
template <bool KEYS, bool WITH_DP, class S, class DP>
DEVICE void copy_side(const Params& p, S& s, DP& dp, Origin at, int rows) {
  const Strides dout_strides{2 * p.dout_batch_step, 2 * p.dout_row_step, 2 * p.dout_head_step};
  copy_rows(s, KEYS ? p.k_data : p.q_data, KEYS ? p.k_strides : p.q_strides, p.head_dim, at, rows);
  if constexpr (WITH_DP) copy_rows(dp, KEYS ? p.v_data : p.dout, KEYS ? p.v_strides : dout_strides, p.value_dim, at, rows);
}

// This lane's address for ldmatrix: the 16 x 16 tile at (16 * row_step, 16 * step) of a matrix with ROWS rows. With
// PAIRED, the quarters are ordered so that rows 0 to 7 come first.
template <int ROWS, bool PAIRED>
DEVICE u32 tile_address(const void* matrix, int row_step, int step, u32 lane = ::lane()) {
  const u32 lane_offset = PAIRED ? chunk_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2) : chunk_offset(lane % 16, lane / 16);
  return shared_address(matrix) + (lane_offset ^ step % 4 * 32) + (step / 4 * ROWS + 16 * row_step) * ROW_BYTES;
}

// A warp's resident rows times the streamed rows, which gives the scores or dP. The first REGISTER_STEPS * 16 columns of
// the resident rows are kept in registers.
template <int REGISTER_STEPS>
struct PairProduct {
  u32 resident[DIM / 16][4];

  DEVICE void load(const void* slot, int warp, int step) { ldmatrix(resident[step], tile_address<SLOT_ROWS, false>(slot, warp, step)); }
  DEVICE void keep(const void* slot, int warp) {
    UNROLL for (int step = 0; step < REGISTER_STEPS; ++step) load(slot, warp, step);
  }

  DEVICE void multiply(float (&result)[SCORES], const void* slot, int warp, const void* streamed) {
    UNROLL for (int step = 0; step < DIM / 16; ++step) {
      if (step >= REGISTER_STEPS) load(slot, warp, step);
      UNROLL for (int row_step = 0; row_step < BLOCK_ROWS / 16; ++row_step) {
        u32 b[4];
        ldmatrix(b, tile_address<BLOCK_ROWS, true>(streamed, row_step, step));
        mma_sync(result + 8 * row_step, resident[step], b), mma_sync(result + 8 * row_step + 4, resident[step], b + 2);
      }
    }
  }
};

// A resident row's gradient += its factors times the streamed rows.
DEVICE void add_to_gradient(float (&gradient)[DIM / 2], const u32 (&factors)[SCORES / 2], const void* streamed) {
  UNROLL for (int row_step = 0; row_step < BLOCK_ROWS / 16; ++row_step)
    UNROLL for (int step = 0; step < DIM / 16; ++step) {
      u32 b[4];
      ldmatrix_trans(b, tile_address<BLOCK_ROWS, false>(streamed, row_step, step));
      mma_sync(gradient + 8 * step, factors + 4 * row_step, b), mma_sync(gradient + 8 * step + 4, factors + 4 * row_step, b + 2);
    }
}

// A warp's part of a block's dQ, over all resident keys: DQ_STRIPS strips of queries by STEPS * 16 columns. The products
// are bound by shared memory, and the squarer a part is, the less it reads.
struct DqProduct {
  static constexpr int PARTS_DOWN = BLOCK_ROWS / STRIP_ROWS / DQ_STRIPS, PARTS_ACROSS = SLOT_STRIPS / PARTS_DOWN;
  static constexpr int STEPS = DIM / 16 / PARTS_ACROSS;
  static_assert(STEPS * PARTS_ACROSS * 16 == DIM);
  const int first_strip, first_step;
  u32 keys[SLOT_STRIPS][STEPS][4];

  DEVICE explicit DqProduct(int warp) : first_strip(warp % PARTS_DOWN * DQ_STRIPS), first_step(warp / PARTS_DOWN * STEPS) {}

  DEVICE void load(const void* slot, int key_step, u32 lane) {
    UNROLL for (int step = 0; step < STEPS; ++step)
      ldmatrix_trans(keys[key_step][step], tile_address<SLOT_ROWS, false>(slot, key_step, first_step + step, lane));
  }
  DEVICE void keep(const void* slot) {
    UNROLL for (int key_step = 0; key_step < DQ_REGISTER_STEPS; ++key_step) load(slot, key_step, lane());
  }

  DEVICE void add_to(float* block_sums, const void* ds, const void* slot) {
    const u32 lane = fresh_lane();
    float part[DQ_STRIPS][8 * STEPS] = {};
    UNROLL for (int key_step = 0; key_step < SLOT_STRIPS; ++key_step) {
      if (key_step >= DQ_REGISTER_STEPS) load(slot, key_step, lane);
      UNROLL for (int strip = 0; strip < DQ_STRIPS; ++strip) {
        u32 a[4];
        ldmatrix_trans(a, tile_address<SLOT_ROWS, true>(ds, key_step, first_strip + strip, lane));
        UNROLL for (int i = 0; i < 2 * STEPS; ++i) mma_sync(part[strip] + 4 * i, a, keys[key_step][i / 2] + i % 2 * 2);
      }
    }
    float* to = block_sums + first_strip * STRIP_FLOATS + first_step * 8 * 32 + (SCALAR_ACCUM ? 1 : 4) * lane;
    UNROLL for (int strip = 0; strip < DQ_STRIPS; ++strip, to += STRIP_FLOATS)
      UNROLL for (int i = 0; i < 8 * STEPS; ++i) {
        if constexpr (SCALAR_ACCUM) asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to + 32 * i), "f"(part[strip][i]));
        else if (i % 4 == 0) red_add_v4(to + 32 * i, part[strip] + i);
      }
  }
};

struct Warp {
  const Params& p;
  Storage& shared;
  const Tile& tile = shared.tile;
  const int warp = uniform(threadIdx.x / 32);

  PairProduct<S_REGISTER_STEPS> s_product;
  PairProduct<DP_REGISTER_STEPS> dp_product;
  DqProduct dq_product{warp};
  Statistics statistics;
  float grad_s[DIM / 2] = {}, dv[DIM / 2] = {};

  DEVICE void run() {
    Cursor cursor = tile.first, next = cursor;
    copy_side<KEYS_RESIDENT, NEEDS_DS>(p, shared.resident_s, shared.resident_dp, tile.resident, tile.rows);
    copy_block(0, cursor);
    if constexpr (!KEYS_RESIDENT) statistics.load(p, tile.strip + warp);
    cp_async_wait<0>();
    s_product.keep(shared.resident_s, warp), dp_product.keep(shared.resident_dp, warp);
    if constexpr (FUSED) dq_product.keep(shared.resident_s);

    const int blocks = uniform(tile.blocks);
    u32 earlier_strip = 0;
    NO_UNROLL for (int block = 0; block < blocks; ++block, cursor = next) {
      tile.advance(p, next);
      if (STAGES > 1 && block + 1 < blocks) copy_block((block + 1) % STAGES, next);
      // Warps that share a scheduler do these two in opposite orders, so that one's softmax meets the other's products.
      if (block > 0 && warp < 4) add_to_dq_accum(block - 1, earlier_strip);
      work_on(block, cursor);
      if (block > 0 && warp >= 4) add_to_dq_accum(block - 1, earlier_strip);
      earlier_strip = tile.strip_at(p, cursor);
      if (STAGES == 1 && block + 1 < blocks) __syncthreads(), copy_block(0, next);
      cp_async_wait<0>();
    }
    add_to_dq_accum(blocks - 1, earlier_strip);
    if constexpr (NEEDS_DS) write_from_registers<false>(p, tile, warp, grad_s);
    if constexpr (DV) write_from_registers<true>(p, tile, warp, dv);
  }

  DEVICE void copy_block(int stage, Cursor cursor) {
    const Origin at{tile.streamed.row + cursor.row, tile.streamed.head + cursor.head, tile.streamed.batch};
    copy_side<!KEYS_RESIDENT, true>(p, shared.streamed_s[stage], shared.streamed_dp[stage], at, tile.streamed_rows - cursor.row);
    if (KEYS_RESIDENT && threadIdx.x < BLOCK_STATISTICS / 4) {
      const float* from = p.statistics + u64(tile.strip_at(p, cursor)) * STRIP_STATISTICS + 4 * threadIdx.x;
      cp_async(shared_address(shared.statistics[stage] + 4 * threadIdx.x), reinterpret_cast<const char*>(from), true);
    }
    cp_async_commit();
  }

  DEVICE void work_on(int block, Cursor cursor) {
    const int stage = block % STAGES;
    KeptBits<SCORES> kept;
    if constexpr (DROPOUT)
      kept.draw<KEYS_RESIDENT>(tile.dropout_at(cursor), tile.row + STRIP_ROWS * warp, cursor.row, p.dropout_threshold);
    float scores[SCORES] = {}, dp[SCORES] = {};
    s_product.multiply(scores, shared.resident_s, warp, shared.streamed_s[stage]);
    if constexpr (NEEDS_DS) dp_product.multiply(dp, shared.resident_dp, warp, shared.streamed_dp[stage]);

    const TileMask mask = TileMask::of(p, tile, warp, cursor);
    if constexpr (KEYS_RESIDENT) statistics.point_at(shared.statistics[stage]);
    if constexpr (SOFTCAP && !LATE_TANH) scaled_tanh(scores, p.scale);
    if (__builtin_expect(mask.is_unmasked(p), 1)) recompute_weights<false>(p, mask, statistics, kept, scores, dp);
    else recompute_weights<true>(p, mask, statistics, kept, scores, dp);
    u32 weights[SCORES / 2], ds[SCORES / 2];
    round_factors(statistics, scores, dp, weights, ds);

#if DQ && DK
    char* row = shared.ds[block % 2] + (STRIP_ROWS * warp + lane() / 4) * ROW_BYTES + lane() % 4 * 4;
    UNROLL for (int i = 0; i < SCORES / 2; ++i) *reinterpret_cast<u32*>(row + i % 2 * 8 * ROW_BYTES + (i / 2 ^ lane() / 4) * 16) = ds[i];
#endif
    if constexpr (DV) add_to_gradient(dv, weights, shared.streamed_dp[stage]);
    if constexpr (NEEDS_DS) add_to_gradient(grad_s, ds, shared.streamed_s[stage]);
  }

  DEVICE void add_to_dq_accum(int block, u32 block_strip) {
#if DQ && DK
    dq_product.add_to(p.dq_accum + u64(block_strip) * STRIP_FLOATS, shared.ds[block % 2], shared.resident_s);
#endif
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) tensorized_portable_backward(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  Storage& shared = *reinterpret_cast<Storage*>(memory);
  if (__syncthreads_or(threadIdx.x == 0 && describe(shared.tile, p, blockIdx.x))) Warp{p, shared}.run();
}
