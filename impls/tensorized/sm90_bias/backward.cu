// The backward pass for small head dims. dQ sums dS over keys, dK and dV sum over queries, and the bias's gradient sums
// over a table's members. Each sum has a pass of its own, in which it stays in one thread's registers. So no pass
// needs atomics, and all gradients repeat bit for bit. The pass for dQ comes first, and leaves the rows' statistics.
#include "sm90_bias/consumer.cuh"

#if BF16
#define INPUT_TYPE "bf16"
#else
#define INPUT_TYPE "f16"
#endif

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
    if constexpr (PASS != DBIAS) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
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

  // Only the rounding of a huge LSE can make an exponent positive. Forcing its sign is free, and keeps weights finite.
  static DEVICE float weight(float exponent) { return exp2_approx(-fabsf(exponent)); }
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

  DEVICE float score_gradient(int i) const { return weight(fmaf(scores[i], exponent_factor(), -lse[half_of(i)])) * dp[i]; }
};

struct QueryGradient : QueriesResident {
  float dq[DIM / 2];
  u32 ds[SCORES / 2];

  DEVICE void run() {
    NO_UNROLL for (int first = work.first_member(); first < Work::members(p); first += Work::member_step(p), ++round) {
      load_resident();
      make_statistics();
      NO_UNROLL for (int block = work.first_block; block < work.end_block; ++block) {
        streamed.wait_until_full();
        UNROLL for (int step = 0; step < STEPS; ++step) {
          compute_scores(block, step);
          if (step == 0) release_held_stage(block > work.first_block);
          UNROLL for (int i = 0; i < SCORES; i += 2) ds[i / 2] = pack(score_gradient(i), score_gradient(i + 1));
          fence_registers(ds), fence_registers(dq);
          wgmma_fence();
          add_product(dq, ds, streamed_operand(0, step), step > 0 || block > work.first_block);
          wgmma_commit();
        }
        hold_stage();
      }
      wgmma_wait<0>(dq);
      release_held_stage();
      write_rows(targets().result, p.head_dim, [&](int i) { return dq[i] * p.scale; });
    }
  }

  // Delta is the diagonal of dO times the transposed output.
  DEVICE float row_delta(const Fragments& out, int half) const {
    float sums[4] = {};
    UNROLL for (int i = 0; i < DIM / 4; i += 4) {
      const u32* a = resident_dp.pairs + i;
      asm("mma.sync.aligned.m16n8k16.row.col.f32." INPUT_TYPE "." INPUT_TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(out.pairs[i + half]), "r"(out.pairs[i + 2 + half]));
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
    release_resident();
    if (strip * BLOCK < targets().rows) {
      u32* to = static_cast<u32*>(targets().per_query) + (strip * BLOCK + 16 * warp) * 4 + lane;
      to[0] = terms[0], to[32] = terms[1];
    }
  }
};

// The scores come out transposed, so the weights and dS feed dV and dK from registers.
struct KeyValueGradients : Backward {
  // A step is 16 deep. For the LSE, a query's eight terms are its first half, and for delta its second. Zeros are the
  // other half, so one left operand serves both: it has ones at the first four places and at the last four.
  const u32 own_terms = Descriptor::at(shared_address(shared.statistics + team)).low;
  const u32 lse_first = uniform(own_terms + ((Descriptor::at(shared_address(shared.last_zeros)).low - own_terms) << 16));
  const u32 first_zeros = Descriptor::at(shared_address(shared.constants)).low;
  const u32 delta_last = uniform(first_zeros + ((own_terms - first_zeros) << 16));
  const u32 picker = uniform(Descriptor::at(shared_address(shared.constants) + sizeof(Statistics)).next_panel_after(128).low);
  float dk[DIM / 2], dv[DIM / 2];
  u32 weights[SCORES / 2], ds[SCORES / 2];

  DEVICE void run() {
    NO_UNROLL for (int first = work.first_member(); first < Work::members(p); first += Work::member_step(p), ++round) {
      load_resident();
      // A hidden key spoils only its own rows of the gradients, which are then replaced with zeros.
      const u32 visible = KEY_MASK ? shared.key_bits[resident_place()].visible >> (16 * warp + fresh_lane() / 4) : ~0u;
      release_resident();
      NO_UNROLL for (int block = work.first_block; block < work.end_block; ++block) {
        streamed.wait_until_full();
        UNROLL for (int step = 0; step < STEPS; ++step) {
          compute_scores(block, step, [&] { subtract_statistics(step); });
          if (step == 0) release_held_stage(block > work.first_block);
          UNROLL for (int i = 0; i < SCORES; i += 2) {
            const float low = weight(scores[i] * exponent_factor()), high = weight(scores[i + 1] * exponent_factor());
            weights[i / 2] = pack(low, high), ds[i / 2] = pack(low * dp[i], high * dp[i + 1]);
          }
          fence_registers(weights), fence_registers(ds), fence_registers(dk), fence_registers(dv);
          wgmma_fence();
          add_product(dv, weights, streamed_operand(1, step), step > 0 || block > work.first_block);
          add_product(dk, ds, streamed_operand(0, step), step > 0 || block > work.first_block);
          wgmma_commit();
        }
        hold_stage();
      }
      wgmma_wait<0>(dk), fence_registers(dv);
      release_held_stage();
      write_rows(targets().result, p.head_dim, [&](int i) { return visible >> 8 * half_of(i) & 1 ? dk[i] * p.scale : 0; });
      write_rows(targets().dv, p.value_dim, [&](int i) { return visible >> 8 * half_of(i) & 1 ? dv[i] : 0; });
    }
  }

  DEVICE void subtract_statistics(int step) {
    const u32 offset = streamed.stage() * u32(TEAMS * sizeof(Statistics) / 16) + step * STEP;
    const Descriptor left = terms_at(picker, true);
    Bf16Wgmma<STEP>::mma_nt(scores, left, terms_at(lse_first + offset * (1 - (1u << 16)), false), true);
    Bf16Wgmma<STEP>::mma_nt(dp, left, terms_at(delta_last + (offset << 16), false), true);
  }
};

// A block of threads takes only RANGE_BLOCKS blocks of keys. Each split of the members leaves a part of the sum.
struct BiasGradient : QueriesResident {
  float sums[RANGE_BLOCKS * STEPS][SCORES] = {};

  DEVICE void run() {
    NO_UNROLL for (int first = work.first_member(); first < Work::members(p); first += Work::member_step(p)) {
      load_resident();
      const u32* given = &shared.statistics[resident_place()].terms[16 * warp].x + fresh_lane();
      UNROLL for (int half = 0; half < 2; ++half) lse[half] = resident_lse(half).x * LOG2_E, terms[half] = given[32 * half];
      release_resident();
      UNROLL for (int own = 0; own < RANGE_BLOCKS; ++own) {
        if (own > 0 && work.first_block + own >= work.end_block) break;
        streamed.wait_until_full();
        UNROLL for (int step = 0; step < STEPS; ++step) {
          compute_scores(work.first_block + own, step);
          if (step == STEPS - 1) {
            if constexpr (KEY_MASK) fence_proxy_async();
            hold_stage(), release_held_stage();
          }
          UNROLL for (int i = 0; i < SCORES; ++i) sums[own * STEPS + step][i] += score_gradient(i);
          fence_registers(sums[own * STEPS + step]);
        }
      }
    }
    write_sums();
  }

  // The parts are (splits, tables, queries, keys), with the keys padded to whole blocks.
  DEVICE void write_sums() const {
    const int columns = count_blocks(p.streamed_rows) * BLOCK, row = work.first_strip * BLOCK + own_row();
    float* to = p.dbias_parts + (u64(work.part) * p.resident_rows + row) * columns + work.first_block * BLOCK + fresh_lane() % 4 * 2;
    UNROLL for (int step = 0; step < RANGE_BLOCKS * STEPS; ++step)
      UNROLL for (int i = 0; i < SCORES; i += 2)
        if (work.first_block + step / STEPS < work.end_block && row + 8 * half_of(i) < p.resident_rows)
          *reinterpret_cast<float2*>(to + u64(8 * half_of(i)) * columns + step * STEP + column_of(i)) = {sums[step][i], sums[step][i + 1]};
  }
};

extern "C" __global__ void __launch_bounds__(128 * (WARPGROUPS + 1), 1) tensorized_bias_backward(const __grid_constant__ Params p) {
  static_assert(PASS != DBIAS || TEAMS == 1, "the teams' sums would have to be added");
  if constexpr (PASS == DQ) run_pass<QueryGradient>(p);
  else if constexpr (PASS == DKV) run_pass<KeyValueGradients>(p);
  else run_pass<BiasGradient>(p);
}
