// What happens to scores before the softmax: softcap, bias and mask.
#pragma once
#include "ptx.cuh"

// Plain scores stay unscaled until the exponential. These must be brought to log2 units first.
constexpr bool SCALED_EARLY = SOFTCAP || ALIBI || ANY_SCALE;

// Which keys a warp's 16 rows see.
struct Visibility {
  int diagonal;  // the key on the first row's diagonal
  int keys, left, right;

  // Blocks that start in this range are seen whole by every row.
  DEVICE int first_clear_start() const { return diagonal + 15 - left; }
  DEVICE int last_clear_start(int block_keys) const { return min(diagonal + right + 1, keys) - block_keys; }

  template <int N>
  DEVICE void mask(float (&scores)[N], int first_key) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int centre = diagonal + thread_row(half), origin = first_key + thread_column();
      const int begin = centre - left - origin, end = min(centre + right + 1, keys) - origin;
      UNROLL for (int i = 0; i < N; ++i)
        if (half_of(i) == half && (column_of(i) >= end || (LEFT_WINDOW && column_of(i) < begin))) scores[i] = -INF;
    }
  }
};

// tanh.approx is off by up to 2^-11, which a cap of 50 would turn into 2% of a weight: hence the full tanhf.
template <int N>
DEVICE void scale_and_cap(float (&scores)[N], float scale, float cap) {
  UNROLL for (int i = 0; i < N; ++i) scores[i] = SOFTCAP ? cap * tanhf(scores[i] * scale) : scores[i] * scale;
}

// `distance` is from the block's first key to the diagonal of the warp's first row.
template <int N>
DEVICE void add_alibi(float (&scores)[N], float slope, int distance) {
  const float first = distance + thread_row(0) - thread_column();
  UNROLL for (int i = 0; i < N; ++i)
    scores[i] = fmaf(-slope, fabsf(first + (8 * half_of(i) - column_of(i))), scores[i]);
}
