// The Hopper backward kernel, with the parts that it keeps under FLEX.
#include "flex/mods.cuh"
#include "common/backward/softmax.cuh"

// A warp's 16 resident rows against one streamed block.
struct TracedBlock {
  const Params& p;
  const Tile& tile;
  int warp;
  Cursor cursor;
  int state;

  DEVICE Position first(int lane) const {
    const int resident = tile.row + STRIP_ROWS * warp + lane / 4, streamed = cursor.row + lane % 4 * 2;
    if constexpr (KEYS_RESIDENT) return {tile.resident.batch, tile.streamed.head + cursor.head, streamed, resident};
    return {tile.resident.batch, tile.resident.head, resident, streamed};
  }

  static DEVICE Position element_at(Position first, int row, int column) { return KEYS_RESIDENT ? first.plus(column, row) : first.plus(row, column); }

  // A bit for each of a thread's elements.
  struct Bits {
    u32 words[SCORES / 32] = {};
    DEVICE bool operator[](int i) const { return words[i / 32] >> i % 32 & 1; }
  };

  // The loop stays rolled, or the compiler would start all of a mask function's loads at once, and spill registers.
  DEVICE Bits hidden_elements(const TileMask& mask) const {
    constexpr int AT_ONCE = 16;
    const int lane = fresh_lane();
    const int2 spans[2] = {mask.span(p, 0, lane), mask.span(p, 1, lane)};
    const Position origin = first(lane);
    Bits hidden;
    UNROLL for (int word = 0; word < SCORES / 32; ++word)
      NO_UNROLL for (int start = 0; start < 32; start += AT_ONCE) {
        u32 bits = 0;
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
          const int half = half_of(i), column = column_of(i) + 2 * (32 * word + start);
          const bool outside = (column < spans[half].x) | (column >= spans[half].y);
          if (outside | is_hidden(p.flex, state, element_at(origin, 8 * half, column))) bits |= 1 << i;
        }
        hidden.words[word] |= bits << start;
      }
    return hidden;
  }

#if SCORE_MOD
  DEVICE void weigh_modified(Bits masked, const Statistics& statistics, float (&scores)[SCORES], float (&dp)[SCORES]) const {
    const Position origin = first(fresh_lane());
    UNROLL for (int i = 0; i < SCORES; ++i) {
      bool hidden = masked[i];
      const Position at = element_at(origin, 8 * half_of(i), column_of(i));
      const float ds = score_mod<NEEDS_DS>(p.flex, scores[i] * p.flex.scale, at, [&](float modified) {
        hidden |= modified == -INF;
        scores[i] = recomputed_weight(hidden ? INF : fmaf(modified, LOG2_E, -statistics.lse(i)));
        return NEEDS_DS ? scores[i] * (dp[i] - statistics.delta(i)) : 0;
      });
      // The slope of a hidden score may be infinite or NaN.
      if constexpr (NEEDS_DS) dp[i] = hidden ? 0 : ds;
    }
  }
#endif

  // Like recompute_weights. With a score function, dP must have arrived, and it becomes dS.
  DEVICE void recompute_weights(bool unmasked, const TileMask& mask, const Statistics& statistics, float (&scores)[SCORES],
                                float (&dp)[SCORES]) const {
    const bool plain = __builtin_expect(unmasked && state == FULL, 1);
#if SCORE_MOD
    if (plain) weigh_modified({}, statistics, scores, dp);
    else weigh_modified(hidden_elements(mask), statistics, scores, dp);
#else
    UNROLL for (int i = 0; i < SCORES; ++i) scores[i] = recomputed_weight(fmaf(scores[i], p.scale, -statistics.lse(i)));
    fence_registers(scores);
    if (plain) return;
    const Bits hidden = hidden_elements(mask);
    UNROLL for (int i = 0; i < SCORES; ++i) if (hidden[i]) scores[i] = 0;
#endif
  }
};

#include "sm90_backward/backward.cu"
