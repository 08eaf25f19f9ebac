// Adds up the partial results of a row, in a fixed order.
#pragma once
#include "sm90_serving/results.cuh"

// A thread's share of a slot, as it was loaded: see MergedRow. Numbers in fp16 are widened only when they are added,
// so that more loads can be under way.
template <int QUADS, int ROW_THREADS>
struct SlotShare {
  RowSums sums;
  float4 fp32[QUADS];
  uint2 fp16[QUADS];
  float scales[QUADS];

  DEVICE void load(const float4* slot, int quad) {
    sums = *reinterpret_cast<const RowSums*>(slot + SUMS_QUAD);
    // Either the row's threads start under one scale, or each step skips whole scales.
    const float* first_scale = reinterpret_cast<const float*>(slot + SUMS_QUAD + 1) + 4 * u32(quad) / SCALED_COLUMNS;
    if constexpr (FP16_SLOTS) UNROLL for (int j = 0; j < QUADS; ++j) scales[j] = first_scale[4 * j * ROW_THREADS / SCALED_COLUMNS];
    // Latent slots may be more than L2 holds, and those that are read should not push out those that are still to be.
    UNROLL for (int j = 0; j < QUADS; ++j, quad += ROW_THREADS) {
      if constexpr (FP16_SLOTS) fp16[j] = __ldcs(reinterpret_cast<const uint2*>(slot) + quad);
      else fp32[j] = LATENT ? __ldcs(slot + quad) : slot[quad];
    }
  }

  DEVICE float4 output(int j) const {
    if constexpr (!FP16_SLOTS) return fp32[j];
    const float2 low = unpack<false>(fp16[j].x), high = unpack<false>(fp16[j].y);
    const float scale = scales[j];
    return {__fmul_rn(low.x, scale), __fmul_rn(low.y, scale), __fmul_rn(high.x, scale), __fmul_rn(high.y, scale)};
  }
};

// A thread's share of a row: QUADS groups of four columns, STEP groups apart, starting with group `quad`.
template <int QUADS, int STEP = VALUE_DIM / 4 / QUADS>
struct MergedRow {
  static constexpr int ROW_THREADS = STEP;
  using Share = SlotShare<QUADS, STEP>;
  int quad;
  float4 output[QUADS];
  RowSums sums;

  // Sums the first `count` of these pairwise, as segments.cuh describes.
  template <int BATCH>
  DEVICE void sum_pairwise(const Params& p, MergedRow (&parts)[BATCH], int count = BATCH) {
    UNROLL for (int step = 1; step < BATCH; step *= 2)
      UNROLL for (int i = 0; i + step < BATCH; i += 2 * step)
        if (i + step < count) parts[i].add(p, parts[i + step]);
    *this = parts[0];
  }

  // Sums up to BATCH consecutive slots pairwise. They are loaded together.
  template <int BATCH>
  DEVICE void sum_batch(const Params& p, const float4* slot, int count) {
    MergedRow parts[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) {
      Share share;
      share.load(slot + min(i, count - 1) * SLOT_QUADS, quad), parts[i] = widened(share);
    }
    sum_pairwise(p, parts, count);
  }

  // Sums each RUN of slots pairwise, and adds the runs one after the other. Up to three runs, that is pairwise too.
  template <int BATCH, int RUN>
  DEVICE void sum_runs(const Params& p, const float4* slot, int count) {
    NO_UNROLL for (int first = 0; first < count; first += RUN) {
      MergedRow run{quad};
      if constexpr (RUN == BATCH) run.sum_batch<BATCH>(p, slot + first * SLOT_QUADS, count - first);
      else run.sum_runs<BATCH, RUN / 2>(p, slot + first * SLOT_QUADS, min(count - first, RUN));
      if (first) add(p, run);
      else *this = run;
    }
  }

  // Adds the slots one after the other, so the bits don't depend on how many are loaded together.
  template <int BATCH>
  DEVICE void sum_in_order(const Params& p, const float4* slot, int count) {
    NO_UNROLL for (int first = 0; first < count; first += BATCH) {
      Share parts[BATCH];
      UNROLL for (int i = 0; i < BATCH; ++i) parts[i].load(slot + min(first + i, count - 1) * SLOT_QUADS, quad);
      if (first) add(p, widened(parts[0]));
      else *this = widened(parts[0]);
      UNROLL for (int i = 1; i < BATCH; ++i)
        if (first + i < count) add(p, widened(parts[i]));
    }
  }

  DEVICE void add(const Params& p, const MergedRow& other) {
    const MergeFactors factors = merge_sums(p, sums, other.sums);
    UNROLL for (int j = 0; j < QUADS; ++j) {
      const float4 a = output[j], b = other.output[j];
      output[j] = {factors.add(a.x, b.x), factors.add(a.y, b.y), factors.add(a.z, b.z), factors.add(a.w, b.w)};
    }
  }

  // All lanes of the warp call this.
  DEVICE MergedRow of_later_lane(int distance) const {
    const auto get = [&](float own) { return __shfl_down_sync(ALL_LANES, own, distance); };
    MergedRow row{quad, {}, {get(sums.row_max), get(sums.total), get(sums.exact_total)}};
    UNROLL for (int j = 0; j < QUADS; ++j) row.output[j] = {get(output[j].x), get(output[j].y), get(output[j].z), get(output[j].w)};
    return row;
  }

  DEVICE MergedRow widened(const Share& share) const {
    MergedRow row{quad, {}, share.sums};
    UNROLL for (int j = 0; j < QUADS; ++j) row.output[j] = share.output(j);
    return row;
  }

  DEVICE void write_slot(float4* slot) const {
    if (quad == 0) *reinterpret_cast<RowSums*>(slot + SUMS_QUAD) = sums;
    UNROLL for (int j = 0; j < QUADS; ++j) slot[quad + j * ROW_THREADS] = output[j];
  }

  DEVICE void write_result(const Params& p, Row row, float v_descale, bool real = true) const {
    const float factor = finish_row(p, row, sums, v_descale, real && quad == 0);
    uint2* to = reinterpret_cast<uint2*>(p.out + row.offset(p.out_strides));
    UNROLL for (int j = 0; j < QUADS; ++j) {
      const float4 o = output[j];
      if (4 * (quad + j * ROW_THREADS) < (real ? p.value_dim : 0))
        to[quad + j * ROW_THREADS] = {pack(o.x * factor, o.y * factor), pack(o.z * factor, o.w * factor)};
    }
  }
};
