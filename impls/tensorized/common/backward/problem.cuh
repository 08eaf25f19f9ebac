// What the host asks of the backward kernels, and the workspace that they share.
//
// Sequences are cut into slots of SLOT_ROWS rows. The workspace is laid out by query head, then by slot. Keys have no
// place in it, so a pass that keeps them resident may cut them into shorter slots, of RESIDENT_ROWS. A unit is one
// KV head of one sequence, or of all sequences if they are packed, with the query heads of its group.
#pragma once
#include "common/hopper.cuh"
#include "common/indexing.cuh"
#include "common/wgmma.cuh"

constexpr int PANELS = (DIM + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
constexpr int VALUE_PANELS = (VALUE_DIM + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
constexpr float LOG2_E = 1.4426950408889634f;

// A strip is the 16 rows of one warp. Its statistics are 16 LSEs in log2 units, then 16 of delta = rowsum(dO * O),
// ordered so that a thread finds the four columns that it holds of a transposed block side by side.
constexpr int STRIP_ROWS = 16;
constexpr int SLOT_STRIPS = SLOT_ROWS / STRIP_ROWS;
constexpr int STRIP_STATISTICS = 2 * STRIP_ROWS;
DEVICE int statistic_at(int row) { return row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }

// A strip of an fp32 gradient in the workspace is ordered as its warp holds it: by four registers, then by lane.
constexpr int PANEL_FLOATS = STRIP_ROWS * PANEL_COLUMNS;
constexpr int STRIP_FLOATS = STRIP_ROWS * DIM;

// A tile whose blocks are split into parts leaves one fp32 result for each part: for each strip dQ or dK, then dV.
constexpr int PART_STRIP_FLOATS = STRIP_ROWS * (DIM + VALUE_DIM);
struct alignas(16) SplitTile {
  i64 grad_row;
  int rows;
  int parts;  // with fewer than two, there is nothing to add up
};

constexpr u32 NO_UNIT = ~0u;

// How far a unit has come. See sm90_backward/background.cuh.
struct Progress {
  u32 prepared_blocks, retired_strips;
};

// One side of attention: the queries or the keys.
struct SeqInfo {
  const int* cu_seqlens;  // if packed
  int length, slots;      // of all sequences together; in a dense batch, `length` is that of one
};

// The order of a pass's tiles, and which are split. See scheduler.cuh.
struct Schedule {
  u32 blocks;  // gridDim.x, which the compiler would keep in a register
  u32 numbers;
  u32 paired;                       // 0 or 1
  u32 section_heads, last_section;  // the width of a section, and the first head of the last one
  u32 first_split, most_parts;
  u32 part_by_head;  // 0 or 1
  Divider by_section_pieces, by_most_parts, by_least_part_blocks;
};

// Checked against PARAMS in variant.py.
struct Params {
  // One side's rows are resident and the other's are streamed. `s` are the operands of the scores, Q and K, and `dp`
  // are the operands of dP, dO and V.
  TensorMap resident_s, resident_dp, streamed_s, streamed_dp, grad_s_map, dv_map, out_map;
  u32 *grad_s, *dv, *dq;  // grad_s is the pass's dQ or dK
  const u32 *out, *dout;
  const u32 *q_data, *k_data, *v_data;  // with their strides below, for the kernels that have no tensor maps
  const float *lse, *dlse, *alibi_slopes, *sinks;
  const u64* dropout_seed;
  float* dsinks;  // each row's share, laid out like the LSE
  float *statistics, *dq_accum, *parts;
  SplitTile* split_tiles;
  u32* counters;   // of tiles for each of three passes, then of prepared blocks
  u32* converted;  // for each strip, whether its dQ has been written
  Progress* progress;
  SeqInfo q, k;
  i64 dout_batch_step, dout_row_step, dout_head_step;  // in elements
  Strides q_strides, k_strides, v_strides;
  int batch, heads, group, head_dim, value_dim;
  int left, right;  // the window; an open side is longer than any sequence
  int slopes_per_batch;
  int grad_heads;  // of the pass's gradients
  Schedule schedule;
  u32 units, prepared_units, background_units, lookahead_units;  // see sm90_backward/background.cuh
  Divider by_unit_strips, by_head_strips, by_heads;
  u32 dropout_threshold;
  float keep_rate;
  float scale;                   // for softcap, the factor inside tanh; otherwise in log2 units
  float cap;                     // in log2 units
  float grad_s_scale, dv_scale;  // the softmax's scale and 1, each divided by keep_rate
#if FLEX
  FlexParams flex;
#endif
};

struct Sequence {
  int start, length;  // `start` is 0 unless packed
  int first_slot;
};

// How many slots one head has in one unit.
template <int ROWS = SLOT_ROWS>
DEVICE u32 unit_slots(const SeqInfo& side) { return PACKED ? side.slots : (side.length + ROWS - 1) / ROWS; }

// Offsets come from device memory, unchecked: clamped, they can never lead outside the tensors.
DEVICE int packed_start(const SeqInfo& side, int index) { return clamp(side.cu_seqlens[index], 0, side.length); }

// Each packed sequence gets one slot more than its offsets account for, so no running sum is needed.
template <int ROWS = SLOT_ROWS>
DEVICE Sequence sequence_of(const SeqInfo& side, int index) {
  if constexpr (!PACKED) return {0, side.length, int(index * unit_slots<ROWS>(side))};
  const int start = packed_start(side, index);
  return {start, max(packed_start(side, index + 1) - start, 0), start / ROWS + index};
}

// The last packed sequence that starts at or before this slot, or else the first.
template <int ROWS = SLOT_ROWS>
DEVICE int owner_of(const SeqInfo& side, int batch, int slot) {
  int low = 0;
  for (int high = batch; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    if (packed_start(side, middle) / ROWS + middle <= slot) low = middle;
    else high = middle;
  }
  return low;
}

// Where a sequence's row lies in a contiguous tensor, in rows of all heads.
DEVICE i64 token_of(const SeqInfo& side, int index, Sequence s, int row) {
  return (PACKED ? s.start : i64(index) * side.length) + row;
}

DEVICE u32 first_strip(const Params& p, int head, int slot) { return (u32(head) * p.q.slots + slot) * SLOT_STRIPS; }
