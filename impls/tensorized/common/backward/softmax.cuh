// Recomputes a block's weights P from its scores, and gives dS = P (dP - delta), where delta = rowsum(dO * O).
#pragma once
#include "common/backward/scheduler.cuh"
#include "common/tanh.cuh"

// Whether a function of the score comes before the softmax. dP is then multiplied by its slope, as soon as it arrives.
#if FLEX
constexpr bool HAS_SLOPE = SCORE_MOD;
#else
constexpr bool HAS_SLOPE = SOFTCAP;
#endif

// A query's LSE and its delta, rowsum(dO * O). Streamed queries are a thread's columns, and resident ones its two rows.
struct Statistics {
  const float4* streamed;
  float resident[2][2];

  DEVICE void load(const Params& p, u32 strip) {
    const float* from = p.statistics + u64(strip) * STRIP_STATISTICS;
    UNROLL for (int i = 0; i < 4; ++i) resident[i / 2][i % 2] = from[i / 2 * STRIP_ROWS + statistic_at(thread_row(i % 2))];
  }
  DEVICE void point_at(const float* block) { streamed = reinterpret_cast<const float4*>(block) + (SOFTCAP ? fresh_lane() : lane()) % 4; }

  DEVICE float lse(int element) const { return get(0, element); }
  DEVICE float delta(int element) const { return get(1, element); }
  DEVICE float get(int which, int element) const {
    if constexpr (!KEYS_RESIDENT) return resident[which][half_of(element)];
    const float4 four = streamed[(element / 8 * STRIP_STATISTICS + which * STRIP_ROWS) / 4];
    return element % 8 < 4 ? (element % 2 ? four.y : four.x) : (element % 2 ? four.w : four.z);
  }
};

// The mask between a warp's 16 rows and one streamed block. Columns count from the block's start.
struct TileMask {
  int diagonal;  // the column on the first row's diagonal
  int rows, columns;
  float slope;

  static DEVICE TileMask of(const Params& p, const Tile& tile, int warp, Cursor cursor) {
    return {tile.diagonal + STRIP_ROWS * warp - cursor.row, tile.rows - STRIP_ROWS * warp, tile.streamed_rows - cursor.row,
            ALIBI ? p.alibi_slopes[tile.slope_at + cursor.head] * LOG2_E : 0};
  }

  DEVICE bool is_unmasked(const Params& p) const {
    return rows >= STRIP_ROWS && diagonal + STRIP_ROWS - 1 <= window_before(p) &&
           min(diagonal + window_after(p) + 1, columns) >= BLOCK_ROWS;
  }

  // The unmasked columns of one of a thread's rows, counted from the thread's first.
  DEVICE int2 span(const Params& p, int half, int lane) const {
    const int row = lane / 4 + 8 * half, column = lane % 4 * 2, on_diagonal = diagonal + row;
    const int end = row < rows ? min(on_diagonal + window_after(p) + 1, columns) : 0;
    return {on_diagonal - window_before(p) - column, end - column};
  }

  DEVICE float distance(int element, int lane) const {
    return fabsf(float(diagonal + lane / 4 - lane % 4 * 2) + (8 * half_of(element) - column_of(element)));
  }
};

// Wide blocks have no registers to take all of tanh first, or for a second path without the mask.
constexpr bool LATE_TANH = SOFTCAP && (SCORES > 32 || ALIBI);

DEVICE float tanh_slope(float tanh) { return fmaf(-tanh, tanh, 1); }

// A thread's weights in one block. Those that dropout drops are marked by a negative sign.
template <bool MASKED>
struct BlockWeights {
  const Params& p;
  const TileMask& mask;
  const Statistics& statistics;
  const KeptBits<SCORES>& kept;
  const int lane = MASKED || ALIBI ? fresh_lane() : 0;
  const int2 spans[2] = {mask.span(p, 0, lane), mask.span(p, 1, lane)};

  // Under a softcap, the scores have been through tanh already unless that is late.
  DEVICE float capped(float score) const { return LATE_TANH ? tanhf(score * p.scale) : score; }

  DEVICE float weight(int i, float capped_score) const {
    float exponent = fmaf(capped_score, SOFTCAP ? p.cap : p.scale, -statistics.lse(i));
    if constexpr (ALIBI) exponent = fmaf(-mask.slope, mask.distance(i, lane), exponent);
    if (MASKED && (column_of(i) < spans[half_of(i)].x) | (column_of(i) >= spans[half_of(i)].y)) exponent = INF;
    const float weight = recomputed_weight(exponent);
    return kept[i] ? weight : -weight;
  }
};

// Turns scores into weights. Under a softcap, dP must have arrived, and becomes (dP - delta) times the slope of tanh.
template <bool MASKED>
DEVICE void recompute_weights(const Params& p, const TileMask& mask, const Statistics& statistics,
                              const KeptBits<SCORES>& kept, float (&scores)[SCORES], float (&dp)[SCORES]) {
  const BlockWeights<MASKED> block{p, mask, statistics, kept};
  UNROLL for (int i = 0; i < SCORES; ++i) {
    const float score = block.capped(scores[i]);
    if constexpr (SOFTCAP && NEEDS_DS) dp[i] = ((kept[i] ? dp[i] : 0) - statistics.delta(i)) * tanh_slope(score);
    scores[i] = block.weight(i, score);
  }
}

// Dropout's factor 1 / keep_rate is left to the epilogue, and so delta has been multiplied by keep_rate.
DEVICE float ds_of(float weight, float dp, float delta) {
  return DROPOUT ? fmaf(fmaxf(weight, 0), dp, -fabsf(weight) * delta) : weight * (dp - delta);
}

DEVICE u32 pack_weights(float low, float high) { return DROPOUT ? pack_positive(low, high) : pack(low, high); }

// Rounds the weights and dS for the products.
DEVICE void round_factors(const Statistics& statistics, const float (&exact)[SCORES], const float (&dp)[SCORES],
                          u32 (&weights)[SCORES / 2], u32 (&ds)[SCORES / 2]) {
  const auto gradient = [&](int i) {
    if constexpr (HAS_SLOPE && !SOFTCAP) return dp[i];  // A traced score function gives dS itself.
    else if constexpr (SOFTCAP) return (DROPOUT ? fabsf(exact[i]) : exact[i]) * dp[i];
    else return ds_of(exact[i], dp[i], statistics.delta(i));
  };
  UNROLL for (int i = 0; i < SCORES; i += 2) {
    if constexpr (NEEDS_DS) ds[i / 2] = pack(gradient(i), gradient(i + 1));
    if constexpr (DV) weights[i / 2] = pack_weights(exact[i], exact[i + 1]);
  }
}
