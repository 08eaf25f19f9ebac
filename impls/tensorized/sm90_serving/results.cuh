// Writes a tile's rows: as results if it had all of their keys, and otherwise as partial results for finish.cuh.
#pragma once
#include "common/sinks.cuh"
#include "sm90_serving/scores.cuh"

struct alignas(16) RowSums {
  float row_max;
  float total;        // of the weights as they were rounded; the output is divided by it
  float exact_total;  // for the LSE
};

// `product_sum` is the row's total as the tensor cores summed it, if they did.
template <int N>
DEVICE RowSums row_sums_of(const Softmax<N>& softmax, int half, float product_sum) {
  const float vector_sum = VECTOR_SUM ? quad_sum(softmax.sum[half]) : 0;
  return {softmax.row_max[half], ROW_SUM ? product_sum : vector_sum, vector_sum};
}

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

DEVICE float4* slot_at(const Params& p, int slot) { return p.slots + i64(slot) * SLOT_QUADS; }

// With FP16_SLOTS, a partial output is kept in fp16, which halves the traffic. Its rounding is an eighth of that of the
// bf16 result. Each SCALED_COLUMNS columns share a power of two, and these are kept after the RowSums.
// Returns the power that brings the largest of a row's outputs near the end of fp16.
DEVICE float scale_for_fp16(const float* output, int half) {
  float even = 0x1p-100f, odd = 0;
  UNROLL for (int i = 2 * half; i < SCALED_COLUMNS / 2; i += 4) even = fmaxf(even, fabsf(output[i])), odd = fmaxf(odd, fabsf(output[i + 1]));
  return __uint_as_float((2u * 127 + 14 << 23) - (__float_as_uint(quad_max(fmaxf(even, odd))) & 0x7f800000));
}

// A warp writes COLUMNS columns of 16 rows.
template <int COLUMNS>
DEVICE void write_rows(const Params& p, const Tile& tile, int first_index, int first_column, const float (&output)[COLUMNS / 2],
                       const RowSums (&sums)[2]) {
  if (first_index >= uniform(tile.rows)) return;
  // In two_pass.cu, a slice's merge doesn't wait for the first slice, so each writes the sums.
  const bool split = uniform(tile.parts) > 1, writes_sums = lane() % 4 == 0 && (first_column == 0 || (TWO_PASS && split));
  UNROLL for (int half = 0; half < 2; ++half) {
    const int index = first_index + thread_row(half);
    const bool exists = index < tile.rows;
    void* place;
    float factors[COLUMNS / SCALED_COLUMNS];
    if (split) {
      float4* slot = slot_at(p, tile.slot_of(index));
      if (exists && writes_sums) *reinterpret_cast<RowSums*>(slot + SUMS_QUAD) = sums[half];
      if constexpr (!FP16_SLOTS) {
        float2* to = reinterpret_cast<float2*>(slot) + (first_column + thread_column()) / 2;
        UNROLL for (int i = 2 * half; i < COLUMNS / 2; i += 4)
          if (exists) to[column_of(i) / 2] = {output[i], output[i + 1]};
        continue;
      }
      place = slot;
      float own = 0;
      UNROLL for (int i = 0; i < COLUMNS / SCALED_COLUMNS; ++i) {
        factors[i] = scale_for_fp16(output + i * SCALED_COLUMNS / 2, half);
        if (i == 0 || lane() % 4 == i) own = factors[i];
      }
      // Each lane of a quad writes one of the scales.
      const int scale = COLUMNS > SCALED_COLUMNS ? lane() % 4 : 0;
      if (exists && lane() % 4 < COLUMNS / SCALED_COLUMNS) reinterpret_cast<float*>(slot + SUMS_QUAD + 1)[first_column / SCALED_COLUMNS + scale] = reciprocal(own);
    } else {
      const Row row = tile.row(p, index);
      place = p.out + row.offset(p.out_strides);
      const float factor = finish_row(p, row, sums[half], tile.v_descale, exists && writes_sums);
      UNROLL for (float& each : factors) each = factor;
    }
    // A row that gets here split has FP16_SLOTS.
    const auto round = [&](int i) {
      const float factor = factors[2 * i / SCALED_COLUMNS], low = output[i] * factor, high = output[i + 1] * factor;
      return split ? pack<false>(low, high) : pack(low, high);
    };
    // Neighbouring lanes trade pairs, so that a quad writes whole sectors.
    const bool odd = lane() % 2;
    const int column = first_column + odd * 8 + lane() % 4 / 2 * 4, columns_left = exists ? (split ? VALUE_DIM : p.value_dim) - column : 0;
    uint2* to = static_cast<uint2*>(place) + column / 4;
    UNROLL for (int step = 0; step < COLUMNS / 16; ++step) {
      const u32 low = round(8 * step + 2 * half), high = round(8 * step + 2 * half + 4);
      const u32 traded = __shfl_xor_sync(ALL_LANES, odd ? low : high, 1);
      if (16 * step < columns_left) to[4 * step] = {odd ? traded : low, odd ? high : traded};
    }
  }
}
