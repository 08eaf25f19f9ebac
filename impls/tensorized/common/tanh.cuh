// The tanh of softcap. tanh.approx is off by up to 2^-11, which a cap of 50 would turn into 2% of a weight.
#pragma once
#include "common/ptx.cuh"

// The functions here take tanh's argument times this factor. It makes the polynomial's leading coefficient 1, which
// saves an instruction.
constexpr float TANH_FACTOR = 0.629288f;
constexpr float SMALL_TANH = 0.6f * TANH_FACTOR;

// Below SMALL_TANH, tanh(x) / x is this minimax polynomial, with a relative error of 1.8e-07. Its variable is x * x
// plus a shift, which removes the cubic term.
struct TanhPolynomial {
  float shift = -0.33330703f, quadratic = 0.6822041f, linear = -0.7346916f, constant = 1.2560892f;

  DEVICE float variable(float x) const { return fmaf(x, x, shift); }
  DEVICE float at(float u) const { return fmaf(fmaf(fmaf(u, u, quadratic), u, linear), u, constant); }
};

DEVICE float small_tanh(float x) {
  constexpr TanhPolynomial polynomial;
  return x * polynomial.at(polynomial.variable(x));
}

DEVICE float large_tanh(float x) {
  constexpr float TO_EXPONENT = 2 * 1.4426950408889634 / TANH_FACTOR;
  return copysignf(fmaf(reciprocal(exp2_approx(fabsf(x) * TO_EXPONENT) + 1), -2, 1), x);
}

// Whether small_tanh suits all of the warp's values, once they are multiplied by `factor`.
template <int N>
DEVICE bool are_small(const float* values, float factor) {
  constexpr int CHAINS = 4;  // of maxima, whose latencies overlap
  static_assert(N >= 2 * CHAINS, "a chain's first value loses its sign in the second step");
  float largest[CHAINS];
  UNROLL for (int i = 0; i < N; ++i) largest[i % CHAINS] = i < CHAINS ? values[i] : fmaxf(fabsf(largest[i % CHAINS]), fabsf(values[i]));
  UNROLL for (int i = 1; i < CHAINS; ++i) largest[0] = fmaxf(largest[0], largest[i]);
  return __all_sync(ALL_LANES, fabsf(largest[0] * factor) < SMALL_TANH);
}

// Replaces value i with `small(i)` if it suits small_tanh once multiplied by `factor`, and otherwise with `large(i)`.
// Scores mostly stay well below their cap, and a warp that has only such scores skips `large`. More than 32 values are
// taken in groups, since the two ways would spill registers. Returns whether all were small.
template <int N, class Small, class Large>
DEVICE bool replace_by_size(float (&values)[N], float factor, Small small, Large large) {
  constexpr int GROUP = N <= 32 ? N : N % 16 ? 8 : 16;
  static_assert(N % GROUP == 0);
  bool all_small = true;
  UNROLL for (int first = 0; first < N; first += GROUP) {
    if (__builtin_expect(are_small<GROUP>(values + first, factor), 1)) {
      UNROLL for (int i = first; i < first + GROUP; ++i) values[i] = small(i);
    } else {
      all_small = false;
      UNROLL for (int i = first; i < first + GROUP; ++i) {
        const float if_small = small(i), if_large = large(i);
        values[i] = fabsf(values[i] * factor) < SMALL_TANH ? if_small : if_large;
      }
    }
  }
  return all_small;
}

// Replaces each value with tanh(value * scale). A value's result doesn't depend on which way its warp goes.
template <int N>
DEVICE void scaled_tanh(float (&values)[N], float scale) {
  const float factor = scale * TANH_FACTOR;
  replace_by_size(values, factor, [&](int i) { return small_tanh(values[i] * factor); }, [&](int i) { return large_tanh(values[i] * factor); });
}
