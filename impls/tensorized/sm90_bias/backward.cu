// The backward pass for small head dims. dQ sums dS over keys, dK and dV sum over queries, and the bias's gradient sums
// over a table's members. Each sum has a pass of its own, in which it stays in one thread's registers. So no pass
// needs atomics, and all gradients repeat bit for bit. The pass for dQ comes first, and leaves the rows' statistics.
// Where the keys are few, dq_dbias.cu stands in for two of these passes.
#include "sm90_bias/backward.cuh"

struct QueryGradient : QueriesResident {
  float dq[DIM / 2];
  u32 ds[SCORES / 2];

  DEVICE void run() {
    NO_UNROLL for (int left = work.rounds(); left; --left, ++round) {
      load_resident();
      make_statistics();
      release_resident();
      save_statistics();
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
    NO_UNROLL for (int left = work.rounds(); left; --left, ++round) {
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
            const float low = recomputed_weight(scores[i] * exponent_factor()), high = recomputed_weight(scores[i + 1] * exponent_factor());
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
    NO_UNROLL for (int left = work.rounds(); left; --left) {
      load_resident();
      load_statistics();
      release_resident();
      UNROLL for (int own = 0; own < RANGE_BLOCKS; ++own) {
        if (own > 0 && (work.first_block + own) * BLOCK >= p.streamed_rows) break;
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
    write_bias_sums(sums);
  }
};

extern "C" __global__ void __launch_bounds__(128 * (WARPGROUPS + 1), 1) tensorized_bias_backward(const __grid_constant__ Params p) {
  static_assert(PASS != DBIAS || TEAMS == 1, "the teams' sums would have to be added");
  if constexpr (PASS == DQ) run_pass<QueryGradient>(p);
  else if constexpr (PASS == DKV) run_pass<KeyValueGradients>(p);
  else run_pass<BiasGradient>(p);
}
