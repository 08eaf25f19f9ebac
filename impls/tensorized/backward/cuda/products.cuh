// The three kinds of product, for one warpgroup's 64 held rows. They are only started here: see await().
#pragma once
#include "storage.cuh"

constexpr int SCORES = BLOCK_ROWS / 2;  // per thread
constexpr int STEP_BYTES = 16 * ROW_BYTES;

template <class Buffer, int STAGES>
DEVICE Operand stage_of(const Buffer (&buffers)[STAGES], u32 stage) {
  return {Operand::at(shared_address(buffers)).low + stage * u32(sizeof(Buffer) / 16)};
}

// Held rows times passing rows: the scores, or the weights' gradient. The first REGISTER_STEPS * 16 columns of the held
// rows are kept in registers, which spares shared memory.
template <int REGISTER_STEPS>
struct PairProduct {
  Operand held;
  u32 registers[REGISTER_STEPS ? 4 * REGISTER_STEPS : 1];

  DEVICE void hold(const void* slot, int warp) {
    held = Operand::at(shared_address(slot) + warp / 4 * 64 * ROW_BYTES);
    UNROLL for (int step = 0; step < REGISTER_STEPS; ++step)
      load_matrix(registers + 4 * step, matrix_address(shared_address(slot) + warp * STEP_BYTES, HELD_PANEL_BYTES, step));
  }

  DEVICE void start(float (&result)[SCORES], Operand passing) {
    begin_products();
    UNROLL for (int step = 0; step < DIM / 16; ++step) {
      const Operand b = passing.plus(step / 4 * PASSING_PANEL_BYTES + step % 4 * 32);
      if (step < REGISTER_STEPS) Width<BLOCK_ROWS>::mma_nt(result, registers + 4 * step, b, step > 0);
      else Width<BLOCK_ROWS>::mma_nt(result, held.plus(step / 4 * HELD_PANEL_BYTES + step % 4 * 32), b, step > 0);
    }
    commit_products();
  }
};

// A held row's gradient += its factors times the passing rows.
DEVICE void add_to_gradient(float (&gradient)[DIM / 2], const u32 (&factors)[SCORES / 2], Operand passing, bool add) {
  UNROLL for (int step = 0; step < BLOCK_ROWS / 16; ++step, add = true)
    Width<DIM>::mma_nn(gradient, factors + 4 * step, passing.plus(step * STEP_BYTES).next_panel_after(PASSING_PANEL_BYTES), add);
}

// 64 queries by 64 columns of dQ, over all keys of the tile. Both operands have a row for each key.
DEVICE void start_query_piece(float (&piece)[32], Operand ds, Operand keys) {
  begin_products();
  UNROLL for (int step = 0; step < SLOT_ROWS / 16; ++step)
    Transposed::mma_tn(piece, ds.plus(step * STEP_BYTES), keys.plus(step * STEP_BYTES), step > 0);
  commit_products();
}
