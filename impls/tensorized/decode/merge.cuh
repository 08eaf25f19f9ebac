// Joins what several warps, or several blocks, found for the same rows over different keys.
//
// A row's part is stored as its output before the division, and then {row_max, total, exact total}.
#pragma once
#include "common/sinks.cuh"
#include "sm80/mainloop.cuh"

constexpr int QUADS = DIM / 4;
constexpr int PART_QUADS = QUADS + 2;  // the spare one spreads rows over the banks; decode.py counts the same

// Four columns of a row's part.
struct Part {
  float4 output;
  float row_max, total, exact_total;

  static DEVICE Part load(const float4* row, u32 quad) {
    const float4 sums = row[QUADS];
    return {row[quad], sums.x, sums.y, sums.z};
  }

  DEVICE void store(float4* row, int quad) const {
    row[quad] = output;
    if (quad == 0) row[QUADS] = {row_max, total, exact_total, 0};
  }

  // The other's row maximum must be no higher. Equal infinities differ by NaN, which fmaxf drops.
  DEVICE void add(const Part& other, float scale) {
    const float factor = rescaling_factor(fmaxf((row_max - other.row_max) * scale, 0));
    output.x += other.output.x * factor, output.y += other.output.y * factor;
    output.z += other.output.z * factor, output.w += other.output.w * factor;
    total += other.total * factor, exact_total += other.exact_total * factor;
  }
};

// Joins `count` parts that lie STRIDE apart, in a fixed order. BATCH of them are loaded at a time.
template <int BATCH, int STRIDE>
DEVICE Part merge(const float4* row, u32 quad, int count, float scale) {
  Part merged{{}, -INF};
  NO_UNROLL for (int left = count; left > 0; left -= BATCH, row += BATCH * STRIDE) {
    Part parts[BATCH], next{{}, merged.row_max};
    UNROLL for (int i = 0; i < BATCH; ++i) parts[i] = i < left ? Part::load(row + i * STRIDE, quad) : Part{{}, -INF};
    UNROLL for (int i = 0; i < BATCH; ++i) next.row_max = fmaxf(next.row_max, parts[i].row_max);
    next.add(merged, scale);
    UNROLL for (int i = 0; i < BATCH; ++i) next.add(parts[i], scale);
    merged = next;
  }
  return merged;
}

DEVICE void store_parts(const Warp& warp, float4* parts) {
  UNROLL for (int strip = 0; strip < STRIPS; ++strip)
    UNROLL for (int half = 0; half < 2; ++half) {
      const int index = warp.row_index(strip, half);
      const float4 sums{warp.softmax[strip].row_max[half], warp.total(strip, half), warp.exact_total(strip, half), 0};
      if (index >= warp.tile.rows) continue;
      float4* row = parts + (warp.key_warp * TILE_ROWS + index) * PART_QUADS;
      UNROLL for (int i = 2 * half; i < DIM / 2; i += 4)
        reinterpret_cast<float2*>(row)[(column_of(i) + thread_column()) / 2] = {warp.output[strip][i], warp.output[strip][i + 1]};
      if (lane() % 4 == 0) row[QUADS] = sums;
    }
}

DEVICE void write_result(const Params& p, const Tile& tile, int index, int quad, const Part& part) {
  float factor = part.total == 0 ? 0 : reciprocal(part.total);
  if (SINKS || (WRITE_LSE && quad == 0)) {
    Softmax<SCORES> softmax;
    softmax.scale = softmax_scale(p), softmax.row_max[0] = part.row_max;
    const float lse = softmax.log_sum_exp(0, VECTOR_SUM ? part.exact_total : part.total);
    const WithSink with_sink = SINKS ? add_sink(lse, p.sinks[tile.row(p, index).head]) : WithSink{lse, 1};
    factor *= with_sink.share;
    if (WRITE_LSE && quad == 0) tile.lse(p, index) = with_sink.lse;
  }
  const float4 o = part.output;
  if (4 * quad < p.value_dim)
    reinterpret_cast<uint2*>(tile.out(p, index))[quad] = {pack(o.x * factor, o.y * factor), pack(o.z * factor, o.w * factor)};
}
