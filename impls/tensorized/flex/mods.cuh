// What the Hopper kernels call for a traced mask or score function, and what the traced code calls in turn.
#pragma once
#include "flex/arithmetic.cuh"
#include "flex/gradients.cuh"

// For each tile of 128 rows, the list of the tiles that it sees on the other side: their count, then an entry for
// each. An entry is 4 times the tile's first row, plus its state. See blocks.py.
enum TileState { HIDDEN, PARTIAL, FULL };
struct TileLists {
  const int* lists;
  i64 batch_step, head_step, tile_step;  // 0 where the mask is the same for all

  DEVICE const int* of(int batch, int head, int row) const { return lists + batch * batch_step + head * head_step + u32(row) / 128 * tile_step; }
};

// The kernels walk a list as if its tiles were consecutive rows. This gives the entry for a block of those rows.
DEVICE int entry_at(const int* list, int listed_row) {
  return SPARSE ? __ldg(list + 1 + u32(listed_row) / 128) + 4 * (u32(listed_row) % 128) : 4 * listed_row + (MASK_MOD ? PARTIAL : FULL);
}
DEVICE int listed_rows(const int* list) { return 128 * __ldg(list); }

// Where a list's last block really lies, if it is a sliding window's: its tiles are consecutive, and as many as those of
// the list `step` before it. Other lists are taken to reach to the sequence's `end`.
DEVICE int last_row_in_window(const int* list, i64 step, int last, int end) {
  const int row = entry_at(list, last) >> 2;
  return row - (entry_at(list, 0) >> 2) == last && listed_rows(list - step) == listed_rows(list) ? row : end;
}

// Checked against kernels.py, which also lists the pointers.
struct FlexParams {
  TileLists tiles;
#include "generated/pointers.cuh"
  i64 integers[MOST_INTEGERS];
  float floats[MOST_FLOATS];
  float scale;
  int fraction_bits;
};

struct Position {
  int batch, head, query, key;

  // Divisions and indexing are shorter where the compiler knows that no position is negative. Saying so of the sums
  // would keep it from sharing work along a diagonal.
  DEVICE Position plus(int queries, int keys) const {
    __builtin_assume(u32(query) < 1u << 30), __builtin_assume(u32(key) < 1u << 30), __builtin_assume(batch >= 0), __builtin_assume(head >= 0);
    return {batch, head, query + queries, key + keys};
  }
};

struct Half {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};

template <class T>
DEVICE T load(const T* from) { return __ldg(from); }
DEVICE bool load(const bool* from) { return __ldg(reinterpret_cast<const unsigned char*>(from)); }
DEVICE float load(const BFloat16* from) { return __uint_as_float(u32(__ldg(&from->bits)) << 16); }
DEVICE float load(const Half* from) {
  float number;
  asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(__ldg(&from->bits)));
  return number;
}

// Negative indices count from the end. Functions also run on the positions that pad a tile, so indices are clamped.
template <class T>
DEVICE int wrap(T index, int size) { return min(max(index < 0 ? index + size : index, T(0)), T(size - 1)); }

#include "generated/mods.cuh"

DEVICE bool is_hidden(const FlexParams& f, int state, Position at) {
#if MASK_MOD
  return (state != FULL) & !((state == PARTIAL) & mask_mod(f, at));
#else
  return false;
#endif
}

// For the forward pass. `first()` is the position of the thread's first score.
template <int N, class First>
DEVICE void modify_scores(const FlexParams& f, float (&scores)[N], First first, int state) {
#if SCORE_MOD
  const Position origin = first();
  UNROLL for (int i = 0; i < N; ++i)
    score_mod<false>(f, scores[i] * f.scale, origin.plus(8 * half_of(i), column_of(i)), [&](float modified) { return scores[i] = modified; });
#endif
  if (MASK_MOD && __builtin_expect(state != FULL, !SPARSE)) {
    const Position origin = first();
    UNROLL for (int i = 0; i < N; ++i) if (is_hidden(f, state, origin.plus(8 * half_of(i), column_of(i)))) scores[i] = -INF;
  }
}
