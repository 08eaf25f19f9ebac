// The bias as the kernels read it. pack.cu merges it with the masks into tables, in the order of the accumulators.
//
// A table is cut into tiles of 64 resident rows by 64 streamed ones. A tile is a few chunks, and a chunk has 16 bytes
// for each thread of a warpgroup: its next scores' biases.
#pragma once
#include "common/indexing.cuh"

constexpr int BLOCK = 64;
enum Format { NONE, BF16_FORMAT, FP16_FORMAT, FP32_FORMAT };
// What is divided by the scale is clamped to this, so that a finite number doesn't come to hide its score.
constexpr float HUGE = 0x1p126f;
constexpr int CHUNK_SCORES = TABLE == FP32_FORMAT ? 4 : 8;
constexpr int CHUNK_BYTES = 128 * 16;
constexpr int TABLE_TILE_BYTES = BLOCK / 2 / CHUNK_SCORES * CHUNK_BYTES;

// A bit for each key of a block, which is set if the key is visible. The TMA unit copies no less than 16 bytes.
struct alignas(16) KeyBits {
  u64 visible;
};

DEVICE int count_blocks(int rows) { return (rows + BLOCK - 1) / u32(BLOCK); }
