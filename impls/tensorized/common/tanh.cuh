// The tanh of softcap. tanh.approx is off by up to 2^-11, which a cap of 50 would turn into 2% of a weight.
#pragma once
#include "common/ptx.cuh"

constexpr float SMALL_TANH = 0.6f;

// A minimax polynomial, with a relative error of 8e-08 below SMALL_TANH.
DEVICE float small_tanh(float x) {
  const float u = x * x;
  return fmaf(fmaf(fmaf(fmaf(0.015612628f, u, -0.0522118039f), u, 0.133131166f), u, -0.333325975f) * u, x, x);
}

DEVICE float large_tanh(float x) {
  return copysignf(fmaf(reciprocal(exp2_approx(fabsf(x) * 2.8853900817779268f) + 1), -2, 1), x);
}

DEVICE float any_tanh(float x) {
  const float small = small_tanh(x), large = large_tanh(x);
  return fabsf(x) < SMALL_TANH ? small : large;
}

// Replaces each value with tanh(value * scale). Scores mostly stay well below their cap, and a warp that has only such
// scores skips the exponentials. A value's result doesn't depend on which way its warp goes. More than 32 values are
// taken in groups, since the two ways would spill registers.
template <int N>
DEVICE void scaled_tanh(float (&values)[N], float scale) {
  constexpr int GROUP = N <= 32 ? N : N % 16 ? 8 : 16;
  static_assert(N % GROUP == 0);
  UNROLL for (int first = 0; first < N; first += GROUP) {
    float *group = values + first, largest[2] = {};
    UNROLL for (int i = 0; i < GROUP; ++i) group[i] *= scale, largest[i % 2] = fmaxf(largest[i % 2], fabsf(group[i]));
    if (__builtin_expect(__all_sync(ALL_LANES, fmaxf(largest[0], largest[1]) < SMALL_TANH), 1)) {
      UNROLL for (int i = 0; i < GROUP; ++i) group[i] = small_tanh(group[i]);
    } else {
      UNROLL for (int i = 0; i < GROUP; ++i) group[i] = any_tanh(group[i]);
    }
  }
}
