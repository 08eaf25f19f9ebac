// Writes a tile's rows: as results if it had all of their keys, and otherwise as partial results for merge.cuh.
#pragma once
#include "common/sinks.cuh"
#include "sm90_serving/scores.cuh"

struct alignas(16) RowSums {
  float row_max;
  float total;        // of the weights as they were rounded; the output is divided by it
  float exact_total;  // for the LSE
};

// What two partial results of a row are multiplied by, so that they can be added.
struct MergeFactors {
  float own, other;

  DEVICE float add(float own_term, float other_term) const { return fmaf(other_term, other, __fmul_rn(own_term, own)); }
};

// Adds `other` to `sums`. The outputs are to be added with the factors that it returns.
DEVICE MergeFactors merge_sums(const Params& p, RowSums& sums, RowSums other) {
  // Equal infinities differ by NaN, which fails both comparisons.
  const float gap = __fmul_rn(other.row_max - sums.row_max, softmax_scale(p)), factor = rescaling_factor(fabsf(gap));
  const MergeFactors factors{gap > 0 ? factor : 1, gap < 0 ? factor : 1};
  sums = {fmaxf(sums.row_max, other.row_max), factors.add(sums.total, other.total), factors.add(sums.exact_total, other.exact_total)};
  return factors;
}

// Returns what the row's output must be multiplied by.
DEVICE float finish_row(const Params& p, Row row, RowSums sums, float v_descale, bool writes_lse) {
  const float factor = sums.total == 0 ? 0 : reciprocal(sums.total) * (DESCALED ? v_descale : 1);
  if constexpr (!SINKS && !WRITE_LSE) return factor;
  const float lse = Softmax<4>{softmax_scale(p), {sums.row_max}}.log_sum_exp(0, VECTOR_SUM ? sums.exact_total : sums.total);
  const WithSink with_sink = SINKS ? add_sink(lse, p.sinks[row.head]) : WithSink{lse, 1};
  if (WRITE_LSE && writes_lse) p.lse[(i64(row.batch) * p.heads + row.head) * p.seq_q + row.token] = with_sink.lse;
  return factor * with_sink.share;
}

// A warp writes COLUMNS columns of 16 rows.
template <int COLUMNS>
DEVICE void write_rows(const Params& p, const Tile& tile, int first_index, int first_column, const float (&output)[COLUMNS / 2],
                       const RowSums (&sums)[2]) {
  if (first_index >= uniform(tile.rows)) return;
  const bool split = uniform(tile.parts) > 1, writes_sums = lane() % 4 == 0 && first_column == 0;
  UNROLL for (int half = 0; half < 2; ++half) {
    const int index = first_index + thread_row(half);
    const bool exists = index < tile.rows;
    if (split) {
      float* slot = p.slots + i64(tile.slot_of(index)) * SLOT_FLOATS;
      if (exists && writes_sums) *reinterpret_cast<RowSums*>(slot + VALUE_DIM) = sums[half];
      float2* to = reinterpret_cast<float2*>(slot + first_column + thread_column());
      UNROLL for (int i = 2 * half; i < COLUMNS / 2; i += 4)
        if (exists) to[column_of(i) / 2] = {output[i], output[i + 1]};
      continue;
    }
    const Row row = tile.row(p, index);
    const float factor = finish_row(p, row, sums[half], tile.v_descale, exists && writes_sums);
    // Neighbouring lanes trade pairs, so that a quad writes whole sectors.
    const bool odd = lane() % 2;
    const int column = first_column + odd * 8 + lane() % 4 / 2 * 4, columns_left = exists ? p.value_dim - column : 0;
    uint2* to = reinterpret_cast<uint2*>(p.out + row.offset(p.out_strides)) + column / 4;
    UNROLL for (int step = 0; step < COLUMNS / 16; ++step) {
      const int i = 8 * step + 2 * half;
      const u32 low = pack(output[i] * factor, output[i + 1] * factor), high = pack(output[i + 4] * factor, output[i + 5] * factor);
      const u32 traded = __shfl_xor_sync(ALL_LANES, odd ? low : high, 1);
      if (16 * step < columns_left) to[4 * step] = {odd ? traded : low, odd ? high : traded};
    }
  }
}
