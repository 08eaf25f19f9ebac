// The tanh of softcap. tanh.approx is off by up to 2^-11, which a cap of 50 would turn into 2% of a weight.
#pragma once
#include "common/ptx.cuh"

// The functions here take tanh's argument times this factor. It makes the polynomial's leading coefficient 1, which
// saves an instruction.
constexpr float TANH_FACTOR = 0.629288f;
constexpr float SMALL_TANH = 0.6f * TANH_FACTOR;

// A minimax polynomial, with a relative error of 1.8e-07 below SMALL_TANH. The shift of x * x removes its cubic term.
DEVICE float small_tanh(float x) {
  const float u = fmaf(x, x, -0.33330703f);
  return x * fmaf(fmaf(fmaf(u, u, 0.6822041f), u, -0.7346916f), u, 1.2560892f);
}

DEVICE float large_tanh(float x) {
  constexpr float TO_EXPONENT = 2 * 1.4426950408889634 / TANH_FACTOR;
  return copysignf(fmaf(reciprocal(exp2_approx(fabsf(x) * TO_EXPONENT) + 1), -2, 1), x);
}

DEVICE float any_tanh(float x) {
  const float small = small_tanh(x), large = large_tanh(x);
  return fabsf(x) < SMALL_TANH ? small : large;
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

// The short way through scaled_tanh, for values that are_small.
template <int N>
DEVICE void scaled_small_tanh(float* values, float factor) {
  UNROLL for (int i = 0; i < N; ++i) values[i] = small_tanh(values[i] * factor);
}

// Replaces each value with tanh(value * scale). Scores mostly stay well below their cap, and a warp that has only such
// scores skips the exponentials. A value's result doesn't depend on which way its warp goes. More than 32 values are
// taken in groups, since the two ways would spill registers.
template <int N>
DEVICE void scaled_tanh(float (&values)[N], float scale) {
  constexpr int GROUP = N <= 32 ? N : N % 16 ? 8 : 16;
  static_assert(N % GROUP == 0);
  const float factor = scale * TANH_FACTOR;
  UNROLL for (int first = 0; first < N; first += GROUP) {
    float* group = values + first;
    if (__builtin_expect(are_small<GROUP>(group, factor), 1)) {
      scaled_small_tanh<GROUP>(group, factor);
    } else {
      UNROLL for (int i = 0; i < GROUP; ++i) group[i] = any_tanh(group[i] * factor);
    }
  }
}
