// A tile of up to 16 rows, such as a decode, on mma.sync.
//
// wgmma would spend the time of 64 rows on it, and hold the buffers meanwhile. Here each warp takes its own 16 keys of
// every block, and the warps' results are merged through shared memory when the tile ends.
#pragma once
#include "sm80/ampere.cuh"
#include "sm90_serving/dequantize.cuh"
#include "sm90_serving/merge.cuh"

constexpr int KEY_WARPS = BLOCK_KEYS / 16;

// The warps' results for one row, in shared memory. Those of eight rows fill a stage of values exactly, so there is no
// room for padding. A swizzle puts neighbouring rows in different banks instead.
struct WarpOutputs {
  float4 of[KEY_WARPS][VALUE_DIM / 4];

  static DEVICE u32 swizzle(u32 row) { return row % 2 * 4 + (row & 2); }
};

// An e4m3 cache is widened in registers. ldmatrix moves pairs of bytes, so a thread then gets four neighbouring columns
// where mma.sync expects two pairs that are eight apart. The order within a sum is free, so Q is read in the same
// order, and the output comes out in it too.
struct ShortTile {
  static constexpr int SCORES = 8, PANEL_BYTES = BLOCK_KEYS * ROW_BYTES;

  const Params& p;
  const Tile& tile;
  const int warp;

  Softmax<SCORES> softmax{softmax_scale(p)};
  u32 queries[DIM / 16][4];
  float output[VALUE_DIM / 16][2][4];  // for each 16 columns: the first eight and the rest, or over e4m3 the even and the odd
  float row_sums[4];                   // the product of the weights with ones

  static DEVICE void synchronize() { asm volatile("bar.sync 3, %0;" ::"n"(32 * KEY_WARPS) : "memory"); }

  template <class Panel>
  DEVICE void take_queries(const Panel* panels, Ring<1>& ring) {
    ring.wait_until_full();
    UNROLL for (int step = 0; step < DIM / 16; ++step) {
      if constexpr (!FP8_CACHE) ldmatrix(queries[step], matrix_address(shared_address(panels), sizeof(Panel), step));
      else UNROLL for (int half = 0; half < 2; ++half) {
        const int row = thread_row(half), column = step % 4 * 32 + lane() % 4 * 8;
        const uint2 four = *reinterpret_cast<const uint2*>(panels[step / 4] + row * ROW_BYTES + (column ^ row % 8 * 16));
        queries[step][half] = four.x, queries[step][2 + half] = four.y;
      }
    }
    release_after_loads(ring);
  }

  // The last block's values are not released, so that the caller can lend their buffer to the merge.
  template <class Storage, class KeyRing, class ValueRing>
  DEVICE void attend(const Storage& shared, KeyRing& k_ring, ValueRing& v_ring) {
    const ScoreSteps steps{p, tile, 0};
    const int last_key = uniform(tile.last_key), first_key = last_key - (uniform(tile.blocks) - 1) * BLOCK_KEYS;
    start_without_maxima(softmax);
    for_each_output([](float& each, int) { each = 0; });

    NO_UNROLL for (int key = last_key;; key -= BLOCK_KEYS) {
      float scores[SCORES] = {};
      k_ring.wait_until_full();
      multiply_keys(scores, own_rows(shared.k[k_ring.stage()]));
      release_after_loads(k_ring);
      steps.apply(scores, key + 16 * warp);

      u32 weights[SCORES / 2];
      RowPair factors;
      softmax.exp_block(scores, weights);
      if (raise_overflowed_rows(softmax, scores, weights, factors))
        for_each_output([&](float& each, int half) { each *= factors.of[half]; });
      softmax.accept_block();

      v_ring.wait_until_full();
      multiply_values(weights, own_rows(shared.v[v_ring.stage()]));
      if (key == first_key) break;
      release_after_loads(v_ring);
    }
  }

  // Both arrays have room for ROWS rows, which is 8 or 16. They are written only when all warps have come here.
  template <int ROWS>
  DEVICE void write_results(WarpOutputs* outputs, RowSums* warp_sums) {
    const int rows = uniform(tile.rows);
    RowSums sums[2];
    UNROLL for (int half = 0; half < 2; ++half) sums[half] = row_sums_of(softmax, half, row_sums[2 * half]);

    NO_UNROLL for (int first = 0; first < rows; first += ROWS) {
      const u32 count = min(rows - first, ROWS);
      synchronize();
      UNROLL for (int half = 0; half < 2; ++half)
        if (const u32 row = thread_row(half) - first; row < count) {
          store_output(outputs[row].of[warp], half, WarpOutputs::swizzle(row));
          warp_sums[warp * ROWS + row] = sums[half];
        }
      synchronize();
      NO_UNROLL for (u32 task = 32 * warp + lane(); task < count * (VALUE_DIM / 4); task += 32 * KEY_WARPS) {
        const int row = task / (VALUE_DIM / 4), quad = task % (VALUE_DIM / 4);
        MergedRow<1> parts[KEY_WARPS], merged;
        UNROLL for (int i = 0; i < KEY_WARPS; ++i) parts[i] = {quad, {outputs[row].of[i][quad ^ WarpOutputs::swizzle(row)]}, warp_sums[i * ROWS + row]};
        merged.sum_pairwise(p, parts);
        if (tile.parts == 1) merged.write_result(p, tile.row(p, first + row), tile.v_descale);
        else merged.write_slot(slot_at(p, tile.slot_of(first + row)));
      }
      if (ROWS >= SHORT_ROWS) break;
    }
  }

  template <class Change>
  DEVICE void for_each_output(Change change) {
    UNROLL for (auto& step : output) UNROLL for (auto& eight : step) UNROLL for (int i = 0; i < 4; ++i) change(eight[i], half_of(i));
    UNROLL for (int i = 0; i < 4; ++i) change(row_sums[i], half_of(i));
  }

  DEVICE u32 own_rows(const void* stage) const { return shared_address(stage) + 16 * warp * ROW_BYTES; }

  DEVICE void multiply_keys(float (&scores)[SCORES], u32 rows) const {
    UNROLL for (int step = 0; step < DIM / (FP8_CACHE ? 32 : 16); ++step) {
      u32 words[4];
      ldmatrix(words, matrix_address(rows, PANEL_BYTES, step));
      UNROLL for (int i = 0; i < (FP8_CACHE ? 4 : 2); ++i) {
        const u32 keys[2] = {FP8_CACHE ? widen_pair<0, 1>(words[i]) : words[i], FP8_CACHE ? widen_pair<2, 3>(words[i]) : words[i | 2]};
        mma_sync(scores + 4 * (i % 2), queries[FP8_CACHE ? 2 * step + i / 2 : step], keys);
      }
    }
  }

  DEVICE void multiply_values(const u32 (&weights)[SCORES / 2], u32 rows) {
    constexpr u32 TWO_ONES = BF16 ? 0x3f803f80 : 0x3c003c00;
    const u32 ones[2] = {TWO_ONES, TWO_ONES};
    if constexpr (ROW_SUM) mma_sync(row_sums, weights, ones);
    UNROLL for (int step = 0; step < VALUE_DIM / (FP8_CACHE ? 32 : 16); ++step) {
      u32 words[4];
      ldmatrix_trans(words, matrix_address(rows, PANEL_BYTES, step));
      UNROLL for (int i = 0; i < 4; i += 2) {
        if constexpr (FP8_CACHE) {
          // Each word holds two columns of one key, and then of the next.
          const u32 even[2] = {widen_pair<0, 2>(words[i]), widen_pair<0, 2>(words[i + 1])};
          const u32 odd[2] = {widen_pair<1, 3>(words[i]), widen_pair<1, 3>(words[i + 1])};
          mma_sync(output[2 * step + i / 2][0], weights, even);
          mma_sync(output[2 * step + i / 2][1], weights, odd);
        } else {
          mma_sync(output[step][i / 2], weights, words + i);
        }
      }
    }
  }

  DEVICE void store_output(float4* quads, int half, u32 swizzle) const {
    UNROLL for (int step = 0; step < VALUE_DIM / 16; ++step) {
      const float *first = output[step][0] + 2 * half, *second = output[step][1] + 2 * half;
      // The swizzle stays within eight quads, so the steps share a few addresses.
      float4* eight = quads + step / 2 * 8;
      const auto pair = [&](int quad) -> float2& { return reinterpret_cast<float2*>(eight + (quad ^ swizzle))[lane() % 4]; };
      if constexpr (FP8_CACHE) eight[step % 2 * 4 + lane() % 4 ^ swizzle] = {first[0], second[0], first[1], second[1]};
      else pair(step % 2 * 4) = {first[0], first[1]}, pair(step % 2 * 4 + 2) = {second[0], second[1]};
    }
  }
};
