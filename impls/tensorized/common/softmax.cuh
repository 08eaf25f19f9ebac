// The online softmax of a thread's two rows.
//
// A weight is exp2(score * scale - offset). The offset follows row_max, which may lag behind the row's true maximum:
// any offset gives the same result as long as no weight overflows.
#pragma once
#include "common/ptx.cuh"

// A score equal to row_max gets the weight 1, so that small weights have the whole range below. A weight overflows at
// 2^MOST_LAG. That is near the end of fp16, and in bf16 it leaves the sums room for values up to about 2^100.
constexpr int MOST_LAG = BF16 ? 24 : 15;
// The bits of the last weight before that, in both halves of a pair.
constexpr u32 LARGEST_WEIGHTS = ((BF16 ? (127 + MOST_LAG) << 7 : (15 + MOST_LAG) << 10) - 1) * 0x10001;

// The factor for sums that were taken under a row maximum `gap` lower. It keeps denormals, which exp2_approx flushes,
// because it meets weights of up to 2^MOST_LAG.
DEVICE float rescaling_factor(float gap) { return exp2f(-gap); }

// The LSE comes from unrounded weights, also where the output is divided by the tensor cores' sum. Their sum also shows
// an overflow, and some kernels take it for that alone.
constexpr bool VECTOR_SUM = !ROW_SUM || WRITE_LSE || CHECKS_BY_SUM;

// exp2(128 t - 127) for t in [0, 1], on the multiply-add units. Exact at integers, 0 at t = 0, else within 1.1e-4.
DEVICE float exp2_polynomial(float t) {
  constexpr float ROUNDER = 12582912.f - 127;  // 1.5 * 2^23 leaves an integer in the low bits
  const float rounded = fmaf(t, 128, ROUNDER);
  const float f = fmaf(t, 128, ROUNDER - rounded);
  const float power = fmaf(fmaf(fmaf(0.05500893f, f, 0.24221096f), f, 0.69328293f), f, 1);
  return __uint_as_float(__float_as_uint(power) + (__float_as_uint(rounded) << 23));
}

template <int N>
struct Softmax {
  static constexpr bool HAS_SUM = VECTOR_SUM;
  float scale;
  float row_max[2];
  float offset[2];  // -inf where the row has none that can be used: every weight then overflows
  float sum[2];     // this thread's share, without the latest block
  float latest_sum[2];
  u32 latest_largest;  // a pair of weights, unless there is a sum to tell of an overflow

  DEVICE void reset() {
    UNROLL for (int half = 0; half < 2; ++half) row_max[half] = -INF, sum[half] = latest_sum[half] = 0;
  }

  // Brings the row maxima up to these scores, and returns the factors for what has been accumulated so far.
  // A row whose flag is false keeps its maximum.
  DEVICE RowPair update_row_max(float (&scores)[N], bool first_row = true, bool second_row = true) {
    RowPair factors;
    UNROLL for (int half = 0; half < 2; ++half) {
      float even = row_max[half], odd = scores[2 * half + 1];
      UNROLL for (int i = 2 * half; i < N; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      const float largest = quad_max(fmaxf(even, odd));
      const float raised = (half ? second_row : first_row) ? largest : row_max[half];
      factors.of[half] = raised == row_max[half] ? 1 : rescaling_factor((raised - row_max[half]) * scale);
      sum[half] *= factors.of[half];
      row_max[half] = raised;
      offset[half] = raised * scale;
    }
    if (__builtin_expect(__any_sync(ALL_LANES, !is_moderate(0) || !is_moderate(1)), 0)) subtract_extreme_max(scores);
    return factors;
  }

  // The offset is rounded, and for a huge row maximum that error alone would overflow a weight.
  DEVICE bool is_moderate(int half) const { return fabsf(row_max[half] * scale) < 4096; }

  DEVICE void subtract_extreme_max(float (&scores)[N]) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float amount = is_moderate(half) || row_max[half] == -INF ? 0 : row_max[half];
      UNROLL for (int i = 2 * half; i < N; i += 4) scores[i] -= amount, scores[i + 1] -= amount;
      if (!is_moderate(half)) offset[half] = 0;
    }
  }

  // An extreme row's offset is valid only for the block that its maximum was subtracted from.
  DEVICE void expire_extreme_offsets() {
    UNROLL for (int half = 0; half < 2; ++half) if (!is_moderate(half)) offset[half] = -INF;
  }

  // For a caller that has set the row maxima itself.
  DEVICE void restore_offsets() {
    UNROLL for (int half = 0; half < 2; ++half) offset[half] = row_max[half] * scale;
    expire_extreme_offsets();
  }

  // SHIFTED scores have had offset / scale subtracted already.
  template <bool SHIFTED = false>
  DEVICE float exp(const float (&scores)[N], int i) const {
    const float shift = SHIFTED ? 0 : offset[half_of(i)];
    if (POLYNOMIAL_EVERY && i % max(POLYNOMIAL_EVERY, 1) == POLYNOMIAL_EVERY - 1) {
      // Its range ends where overflowed() starts to object.
      constexpr float TOP = MOST_LAG + 1;
      const float t = fma_saturated(scores[i], scale * (1.f / 128), fmaf(shift, -1.f / 128, (128 - TOP) / 128));
      return exp2_polynomial(t) * (1 << MOST_LAG);
    }
    return exp2_approx(SHIFTED ? scores[i] * scale : fmaf(scores[i], scale, -shift));
  }

  // Takes a block's exponentials from FIRST to END, and rounds them into the left operand of the product with V.
  template <int FIRST = 0, int END = N, bool SHIFTED = false>
  DEVICE void exp_block(const float (&scores)[N], u32* weights) {
    take_weights<FIRST, END>([&](int i) { return exp<SHIFTED>(scores, i); }, weights);
  }

  // The same, if `weight_of(i)` takes the exponential.
  template <int FIRST, int END, class WeightOf>
  DEVICE void take_weights(WeightOf weight_of, u32* weights) {
    UNROLL for (int i = FIRST; i < END; i += 2) {
      const float low = weight_of(i), high = weight_of(i + 1);
      weights[i / 2] = pack(low, high);
      if constexpr (VECTOR_SUM) latest_sum[half_of(i)] = i < 4 ? low + high : latest_sum[half_of(i)] + low + high;
      else latest_largest = max_pairs(i ? latest_largest : LARGEST_WEIGHTS, weights[i / 2]);
    }
  }

  DEVICE void accept_block() {
    if constexpr (VECTOR_SUM) sum[0] += latest_sum[0], sum[1] += latest_sum[1];
  }

  static DEVICE bool is_too_large(float sum) { return !(sum < 1 << MOST_LAG); }

  // Whether any of the warp's latest weights is too large or NaN. On Hopper one instruction compares four of them.
  DEVICE bool overflowed() const {
    return __any_sync(ALL_LANES, VECTOR_SUM ? is_too_large(latest_sum[0] + latest_sum[1]) : latest_largest != LARGEST_WEIGHTS);
  }

  // It is always false, but the compiler can't know that without the latest weights.
  DEVICE bool has_negative_weight() const { return VECTOR_SUM ? latest_sum[0] + latest_sum[1] < 0 : latest_largest == 0; }

  // The same for one row.
  DEVICE bool row_overflowed(const u32 (&weights)[N / 2], int half) const {
    u32 largest = LARGEST_WEIGHTS;
    UNROLL for (int i = half; i < N / 2; i += 2) largest = max_pairs(largest, weights[i]);
    return __ballot_sync(ALL_LANES, VECTOR_SUM ? is_too_large(latest_sum[half]) : largest != LARGEST_WEIGHTS) >> (lane() & ~3) & 0xf;
  }

  DEVICE float log_sum_exp(int half, float total) const {
    return fmaf(row_max[half], scale, log2f(total)) * 0.6931471805599453f;
  }
};
