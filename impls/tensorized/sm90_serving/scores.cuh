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

  DEVICE float scale() const { return DESCALED ? tile.scale : p.scale; }

  // The warp has 2 N keys, starting with `key`.
  template <int N>
  DEVICE void apply(float (&scores)[N], int key) const {
    modify(scores, key);
    if (__builtin_expect(needs_mask<N>(key), 0)) mask(scores, key);
  }

  template <int N>
  DEVICE void modify(float (&scores)[N], int key) const {
    if constexpr (SCALED_EARLY) scale_and_cap(scores, scale(), p.cap);
    if constexpr (ALIBI) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int index = first_index + thread_row(half);
        const float slope = __ldg(p.alibi_slopes + i64(tile.batch) * p.slopes_per_batch + tile.row(p, index).head);
        add_alibi_row(scores, half, slope * LOG2_E, tile.diagonal_of(p, index) - key - thread_column());
      }
    }
  }

  template <int N>
  DEVICE bool needs_mask(int key) const { return key > unmasked_to - 2 * N || (LEFT_WINDOW && key < unmasked_from); }

  template <int N>
  DEVICE void mask(float (&scores)[N], int key) const {
    const int origin = key + thread_column();
    UNROLL for (int half = 0; half < 2; ++half) {
      const int diagonal = tile.diagonal_of(p, first_index + thread_row(half));
      mask_row(scores, half, max(diagonal - p.left, tile.first_key) - origin, min(diagonal + p.right + 1, tile.end_key) - origin);
    }
  }
};

// A block that `starts` a softmax sets all row maxima. Later blocks' exponentials use the old maxima, and only a row
// whose own weights overflow has its maximum raised, so a row's bits don't depend on its neighbours.
// Returns the factors for the output so far.
template <int N>
DEVICE RowPair raise_maxima(Softmax<N>& softmax, float (&scores)[N], u32 (&weights)[N / 2], bool starts) {
  bool raises[2] = {true, true};
  if (starts) softmax.reset();
  else UNROLL for (int half = 0; half < 2; ++half) raises[half] = softmax.row_overflowed(weights, half);
  const RowPair factors = softmax.update_row_max(scores, raises[0], raises[1]);
  softmax.exp_block(scores, weights);
  softmax.expire_extreme_offsets();
  return factors;
}

// Makes the first block overflow, so that it sets the maxima as a later one would. That takes longer, but needs no branch.
template <int N>
DEVICE void start_without_maxima(Softmax<N>& softmax) {
  softmax.reset();
  softmax.offset[0] = softmax.offset[1] = -INF;
}

// Returns whether the output so far must be multiplied by `factors`.
template <int N>
DEVICE bool raise_overflowed_rows(Softmax<N>& softmax, float (&scores)[N], u32 (&weights)[N / 2], RowPair& factors) {
  if (__builtin_expect(!softmax.overflowed(), 1)) return false;
  factors = raise_maxima(softmax, scores, weights, false);
  return true;
}
