// The forward pass for small head dims, where the exponentials take twice as long as the products.
#include "common/softmax.cuh"
#include "sm90_bias/consumer.cuh"

static_assert(STEP == BLOCK);

struct Forward : Consumer {
  // The tensorized row sum widens V by eight columns of ones.
  static constexpr int WIDTH = DIM + (ROW_SUM ? 8 : 0);
  // The descriptor calls the ones the next panel of V, so what is added to its address is taken from that distance.
  static constexpr u32 ADVANCE = ROW_SUM ? 1 - (1u << 16) : 1;
  const u32 values = uniform((operands + OPERAND_BYTES / 16) * ADVANCE + (ROW_SUM ? Descriptor::at(shared_address(shared.constants)).low << 16 : 0));
  u32 query_rows;  // Q stays in shared memory, since lazy rescaling needs its registers.
  Softmax<SCORES> softmax;
  float scores[SCORES], output[WIDTH / 2];
  u32 weights[SCORES / 2];

  DEVICE void run() {
    softmax.scale = exponent_factor();
    NO_UNROLL for (int left = work.rounds(); left; --left) {
      resident.wait_until_full();
      query_rows = Descriptor::at(shared_address(resident_operand(0))).low;
      softmax.reset();
      attend<true>(work.first_block);
      NO_UNROLL for (int block = work.first_block + 1; block < work.end_block; ++block) attend<false>(block);
      wgmma_wait<0>(output);
      release_held_stage();
      resident.release();
      finish();
      ++round;
    }
  }

  template <bool FIRST>
  DEVICE void attend(int block) {
    streamed.wait_until_full();
    if constexpr (!FIRST) wgmma_wait<0>(output);
    preload_biases(scores, block, 0);
    wgmma_fence();
    UNROLL for (int part = 0; part < DIM / 16; ++part)
      Wgmma<STEP>::mma_nt(scores, operand_at(query_rows).plus(32 * part), streamed_operand(0, 0).plus(32 * part), PRELOADED || part > 0);
    wgmma_commit();
    const Biases biases = load_biases(block, 0);
    const u64 visible = visible_keys(block);
    wgmma_wait<0>(scores);
    if constexpr (!FIRST) fence_registers(output), release_held_stage();
    add_biases(scores, biases);
    hide_keys(scores, visible, 0);

    constexpr bool LAZY = LAZY_RESCALE && !FIRST;
    if constexpr (LAZY) softmax.exp_block(scores, weights);
    if (!LAZY || __builtin_expect(softmax.overflowed(), 0)) {
      const RowPair factors = softmax.update_row_max(scores);
      if constexpr (!FIRST) UNROLL for (int i = 0; i < WIDTH / 2; ++i) output[i] *= factors.of[half_of(i)];
      softmax.exp_block(scores, weights);
      softmax.expire_extreme_offsets();
    }
    softmax.accept_block();

    fence_registers(weights), fence_registers(output);
    wgmma_fence();
    UNROLL for (int part = 0; part < STEP / 16; ++part) {
      const u32 offset = streamed.stage() * u32(sizeof(shared.streamed[0]) / 16) + part * OPERAND_ROW_BYTES;
      Wgmma<WIDTH>::mma_nn(output, weights + 4 * part, operand_at(values + offset * ADVANCE), !FIRST || part > 0);
    }
    wgmma_commit();
    hold_stage();
  }

  DEVICE void finish() {
    float factors[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float exact = quad_sum(softmax.sum[half]), total = ROW_SUM ? output[WIDTH / 2 - 4 + 2 * half] : exact;
      factors[half] = total == 0 ? 0 : reciprocal(total);
      // In natural units, the most negative bias doesn't overflow.
      const float lse = fmaf(softmax.row_max[half], UNPACKED ? 1 : p.scale, __logf(exact));
      const u32 row = own_row() + 8 * half;
      if (WRITE_LSE && row < targets().rows) static_cast<float*>(targets().per_query)[row] = lse;
    }
    write_rows(targets().result, p.value_dim, [&](int i) { return output[i] * factors[half_of(i)]; });
  }
};

extern "C" __global__ void __launch_bounds__(128 * (WARPGROUPS + 1), 1) tensorized_bias_forward(const __grid_constant__ Params p) {
  run_pass<Forward>(p);
}
