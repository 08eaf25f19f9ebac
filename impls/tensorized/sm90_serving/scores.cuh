// From scores to weights for a warp's 16 rows, each of which may belong to another query and head.
#pragma once
#include "common/mask.cuh"
#include "common/softmax.cuh"
#include "sm90_serving/problem.cuh"

static_assert(SCALED_EARLY || !DESCALED, "a descale may be zero or negative, and differs between tiles");

DEVICE float softmax_scale(const Params& p) { return SCALED_EARLY ? 1 : p.scale; }

struct ScoreSteps {
  const Params& p;
  const Tile& tile;
  const int first_index;
  // Every row sees the keys in this range.
  const int unmasked_from = uniform(max(tile.diagonal_of(p, first_index + 15) - p.left, tile.first_key));
  const int unmasked_to = uniform(min(tile.diagonal_of(p, first_index) + p.right + 1, tile.end_key));

  // The warp has 2 N keys, starting with `key`.
  template <int N>
  DEVICE void apply(float (&scores)[N], int key) const {
    if constexpr (SCALED_EARLY) scale_and_cap(scores, DESCALED ? tile.scale : p.scale, p.cap);
    const int origin = key + thread_column();
    if constexpr (ALIBI) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int index = first_index + thread_row(half);
        const float slope = __ldg(p.alibi_slopes + i64(tile.batch) * p.slopes_per_batch + tile.row(p, index).head);
        add_alibi_row(scores, half, slope * LOG2_E, tile.diagonal_of(p, index) - origin);
      }
    }
    if (__builtin_expect(key > unmasked_to - 2 * N || (LEFT_WINDOW && key < unmasked_from), 0)) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int diagonal = tile.diagonal_of(p, first_index + thread_row(half));
        mask_row(scores, half, max(diagonal - p.left, tile.first_key) - origin, min(diagonal + p.right + 1, tile.end_key) - origin);
      }
    }
  }
};

// A tile's first block sets the row maxima. One that `resumes` a softmax raises them as raise_overflowed_rows would,
// and returns the factors for the output so far.
template <int N>
DEVICE RowPair start_softmax(Softmax<N>& softmax, float (&scores)[N], u32 (&weights)[N / 2], bool resumes) {
  if (resumes) softmax.exp_block(scores, weights);
  else softmax.reset();
  const RowPair factors = softmax.update_row_max(scores, !resumes || softmax.row_overflowed(weights, 0), !resumes || softmax.row_overflowed(weights, 1));
  softmax.exp_block(scores, weights);
  softmax.expire_extreme_offsets();
  softmax.accept_block();
  return factors;
}

// Or it overflows, and sets them as any later block would. That takes longer, but needs no code of its own.
template <int N>
DEVICE void start_without_maxima(Softmax<N>& softmax) {
  softmax.reset();
  softmax.offset[0] = softmax.offset[1] = -INF;
}

// Later blocks' exponentials use the old row maxima. Only a row whose own weights overflow has its maximum raised,
// so a row's bits don't depend on its neighbours. Returns whether the output so far must be multiplied by `factors`.
template <int N>
DEVICE bool raise_overflowed_rows(Softmax<N>& softmax, float (&scores)[N], u32 (&weights)[N / 2], RowPair& factors) {
  if (__builtin_expect(!softmax.overflowed(), 1)) return false;
  factors = softmax.update_row_max(scores, softmax.row_overflowed(weights, 0), softmax.row_overflowed(weights, 1));
  softmax.exp_block(scores, weights);
  softmax.expire_extreme_offsets();
  return true;
}
