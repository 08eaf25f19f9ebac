// A pass keeps one slot of one side resident, and streams the other side through in blocks. The macros DQ, DK and DV
// say which gradients it gives. Keys are resident for dK and dV, and queries for dQ alone.
#pragma once
#include "common/backward/problem.cuh"
#include "common/dropout.cuh"

constexpr bool KEYS_RESIDENT = DK || DV;
constexpr bool NEEDS_DS = DQ || DK;  // dV needs only the weights
constexpr bool FUSED = DQ && DK;     // dQ is summed over tiles, in the workspace

constexpr int SCORES = BLOCK_ROWS / 2;  // per thread
constexpr int BLOCK_STATISTICS = BLOCK_ROWS / STRIP_ROWS * STRIP_STATISTICS;
static_assert(!KEYS_RESIDENT || SLOT_ROWS % BLOCK_ROWS == 0, "a block's statistics must lie in one slot");
static_assert(RESIDENT_ROWS == SLOT_ROWS || !(DQ || BACKGROUND));

// A streamed block.
struct Cursor {
  int row;
  int head;  // within the group
};

// One slot of the resident side, and the streamed blocks in its window. Resident keys stream each block of queries for
// all heads of their group before they go on.
struct alignas(16) Tile {
  int blocks;    // 0: no more tiles
  int diagonal;  // the streamed row on the first resident row's diagonal
  int rows;      // from the first resident row to its sequence's end
  int streamed_rows;
  Cursor first, step;
  int row_step;     // from the group's last head to its first
  int begin, span;  // the streamed rows that its blocks cover
  Origin resident;
  int part;         // its place in the workspace, or negative if the tile isn't split
  Origin streamed;  // of row 0, in the first head
  u32 strip;        // of the first resident query, or of streamed query 0
  i64 grad_row;     // in rows of one head
  i64 slope_at;
  u64 dropout_seed;
  u32 dropout_head;
  int row;                 // the first resident one's place in its sequence
  u32 unit, earlier_unit;  // of this tile, and of the one that this block took before it

  DEVICE int wrapped(int row) const { return KEYS_RESIDENT && row < begin ? row + span : row; }
  DEVICE void advance(const Params& p, Cursor& cursor) const {
    if (KEYS_RESIDENT && (cursor.head += step.head) >= p.group) cursor.head -= p.group, cursor.row += row_step;
    cursor.row = wrapped(cursor.row + step.row);
  }
  DEVICE DropoutMask dropout_at(Cursor cursor) const { return DropoutMask::of(dropout_seed, dropout_head + cursor.head); }
  DEVICE u32 strip_at(const Params& p, Cursor cursor) const {
    return strip + first_strip(p, cursor.head, 0) + u32(cursor.row) / STRIP_ROWS;
  }
};
