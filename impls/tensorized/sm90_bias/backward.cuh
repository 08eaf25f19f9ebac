// What the backward passes share: the scores and dP of a step, and the statistics of resident queries.
#pragma once
#include "sm80/ampere.cuh"
#include "sm90_bias/consumer.cuh"

constexpr int STEPS = BLOCK / STEP;

// Eight rows of eight bf16 terms make a core matrix, which has no swizzle.
DEVICE Descriptor terms_at(u32 low, bool repeats_rows) { return {low, repeats_rows ? 0 : u32(8 * sizeof(uint4) / 16)}; }

struct Backward : Consumer {
  Fragments resident_s, resident_dp;
  float scores[SCORES], dp[SCORES];

  DEVICE void load_resident() {
    resident.wait_until_full();
    resident_s.load(resident_operand(0), warp);
    resident_dp.load(resident_operand(1), warp);
  }

  // Leaves the scores with their biases and masks, and dP less delta.
  template <class Subtract>
  DEVICE void compute_scores(int block, int step, Subtract subtract_statistics) {
    // The last products' operands must give up their registers first.
    if constexpr (!GIVES_DBIAS) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    preload_biases(scores, block, step);
    wgmma_fence();
    resident_s.times_transposed(scores, streamed_operand(0, step), PRELOADED);
    resident_dp.times_transposed(dp, streamed_operand(1, step), false);
    subtract_statistics();
    wgmma_commit();
    const Biases biases = load_biases(block, step);
    const u64 visible = KEYS_RESIDENT ? 0 : visible_keys(block);
    wgmma_wait<0>(scores), fence_registers(dp);
    add_biases(scores, biases);
    if constexpr (!KEYS_RESIDENT) hide_keys(scores, visible, step);
  }
};

// Subtracting the LSE is free beside the scale, so only delta is left to the tensor cores.
struct QueriesResident : Backward {
  const u32 delta_picker = uniform(Descriptor::at(shared_address(shared.constants)).low);
  float lse[2];
  u32 terms[4] = {};  // the rows' statistics, as the left operand of that step

  DEVICE float2 resident_lse(int half) const { return shared.lse[resident_place() * BLOCK + 16 * warp + fresh_lane() / 4 + 8 * half]; }

  DEVICE void compute_scores(int block, int step) {
    Backward::compute_scores(block, step, [&] { Bf16Wgmma<STEP>::mma_nt(dp, terms, terms_at(delta_picker, true), true); });
  }

  DEVICE float score_gradient(int i) const { return recomputed_weight(fmaf(scores[i], exponent_factor(), -lse[half_of(i)])) * dp[i]; }

  // Delta is the diagonal of dO times the transposed output.
  DEVICE float row_delta(const Fragments& out, int half) const {
    float sums[4] = {};
    UNROLL for (int i = 0; i < DIM / 4; i += 4) {
      const u32 columns[2] = {out.pairs[i + half], out.pairs[i + 2 + half]};
      mma_sync(sums, resident_dp.pairs + i, columns);
    }
    const u32 row = fresh_lane() / 4;
    return __shfl_sync(ALL_LANES, row % 2 ? sums[2 * half + 1] : sums[2 * half], 4 * row + row / 2);
  }

  DEVICE void make_statistics() {
    Fragments out;
    out.load(resident_operand(2), warp);
    const u32 lane = fresh_lane();
    UNROLL for (int half = 0; half < 2; ++half) {
      const float2 given = resident_lse(half);
      const float delta = row_delta(out, half) - given.y;
      lse[half] = given.x * LOG2_E;
      // Terms meet zeros in the products, so they must be finite. Three of them hold a float exactly.
      const float whole = lane & 2 ? -delta : fminf(fmaxf(-given.x * p.inverse_scale, -HUGE), HUGE);
      const auto rest = [](float x) { return x - __uint_as_float(__float_as_uint(x) & 0xffff0000); };
      const u32 first_two = __byte_perm(__float_as_uint(whole), __float_as_uint(rest(whole)), 0x7632);
      terms[half] = lane & 1 ? __float_as_uint(rest(rest(whole))) >> 16 : first_two;
    }
  }

  // For the later passes.
  DEVICE void save_statistics() const {
    if (strip * BLOCK < targets().rows) {
      u32* to = static_cast<u32*>(targets().per_query) + (strip * BLOCK + 16 * warp) * 4 + fresh_lane();
      to[0] = terms[0], to[32] = terms[1];
    }
  }

  // A thread's two terms lie 32 words apart.
  DEVICE u32* shared_terms() const { return &shared.statistics[resident_place()].terms[16 * warp].x + fresh_lane(); }

  DEVICE void load_statistics() {
    const u32* given = shared_terms();
    UNROLL for (int half = 0; half < 2; ++half) lse[half] = resident_lse(half).x * LOG2_E, terms[half] = given[32 * half];
  }

  // The parts of the bias's gradient are (splits, tables, queries, keys), with the keys padded to whole blocks.
  DEVICE void write_bias_sums(const float (&sums)[RANGE_BLOCKS * STEPS][SCORES]) const {
    const int columns = count_blocks(p.streamed_rows) * BLOCK, row = work.first_strip * BLOCK + own_row();
    const int first_column = Work::team_block(work.first_block, team) * BLOCK;
    float* to = p.dbias_parts + (u64(work.part) * p.resident_rows + row) * columns + first_column + fresh_lane() % 4 * 2;
    UNROLL for (int step = 0; step < RANGE_BLOCKS * STEPS; ++step) {
      const int column = step / STEPS * KEY_TEAMS * BLOCK + step % STEPS * STEP;
      UNROLL for (int i = 0; i < SCORES; i += 2)
        if (first_column + column < columns && row + 8 * half_of(i) < p.resident_rows)
          *reinterpret_cast<float2*>(to + u64(8 * half_of(i)) * columns + column + column_of(i)) = {sums[step][i], sums[step][i + 1]};
    }
  }
};
