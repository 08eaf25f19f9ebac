// Merges the rows whose keys were split.
//
// The merge comes last. Blocks wait until every part is finished, and then share out the rows, so that it takes a
// few trips to L2 however the parts fell. Parts are added in a fixed order.
#pragma once
#include "sm90_serving/results.cuh"

constexpr int SLOT_QUADS = SLOT_FLOATS / 4;

// A thread's share of a row: QUADS groups of four columns, starting with group `quad`.
template <int QUADS>
struct MergedRow {
  static constexpr int ROW_THREADS = VALUE_DIM / 4 / QUADS;
  int quad;
  float4 output[QUADS];
  RowSums sums;

  // Sums up to BATCH consecutive slots pairwise, as segments.cuh describes. They are loaded together.
  template <int BATCH>
  DEVICE void sum_batch(const Params& p, const float4* slot, int count) {
    MergedRow parts[BATCH];
    UNROLL for (int i = 0; i < BATCH; ++i) parts[i].quad = quad, parts[i].read_slot(slot + min(i, count - 1) * SLOT_QUADS);
    UNROLL for (int step = 1; step < BATCH; step *= 2)
      UNROLL for (int i = 0; i + step < BATCH; i += 2 * step)
        if (i + step < count) parts[i].add(p, parts[i + step]);
    *this = parts[0];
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
      MergedRow parts[BATCH];
      UNROLL for (int i = 0; i < BATCH; ++i) parts[i].quad = quad, parts[i].read_slot(slot + min(first + i, count - 1) * SLOT_QUADS);
      if (first) add(p, parts[0]);
      else *this = parts[0];
      UNROLL for (int i = 1; i < BATCH; ++i)
        if (first + i < count) add(p, parts[i]);
    }
  }

  DEVICE void add(const Params& p, const MergedRow& other) {
    const MergeFactors factors = merge_sums(p, sums, other.sums);
    UNROLL for (int j = 0; j < QUADS; ++j) {
      const float4 a = output[j], b = other.output[j];
      output[j] = {factors.add(a.x, b.x), factors.add(a.y, b.y), factors.add(a.z, b.z), factors.add(a.w, b.w)};
    }
  }

  DEVICE void read_slot(const float4* slot) {
    sums = *reinterpret_cast<const RowSums*>(slot + VALUE_DIM / 4);
    // Latent slots may be more than L2 holds, and those that are read should not push out those that are still to be.
    UNROLL for (int j = 0; j < QUADS; ++j) output[j] = LATENT ? __ldcs(slot + quad + j * ROW_THREADS) : slot[quad + j * ROW_THREADS];
  }

  DEVICE void write_slot(float4* slot) const {
    if (quad == 0) *reinterpret_cast<RowSums*>(slot + VALUE_DIM / 4) = sums;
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

// RUN is as in sum_runs. A merge that is not `real` reads the first slot, and writes nothing.
template <int QUADS, int BATCH, int RUN = BATCH>
DEVICE void merge_rows(const Params& p, int rows, u32 first_thread, u32 threads, bool real) {
  constexpr int ROW_THREADS = MergedRow<QUADS>::ROW_THREADS;
  const auto row_at = [&](int index) { return real && index < rows ? p.split_rows[index] : SplitRow{{}, 0, !real}; };
  const int step = threads / ROW_THREADS;
  int index = first_thread / ROW_THREADS;
  if (index >= step) return;
  SplitRow next = row_at(index);
  NO_UNROLL while (index < rows) {
    const SplitRow split = next;
    next = row_at(index = real ? index + step : rows);
    if (!split.parts) continue;
    MergedRow<QUADS> merged{int(first_thread % ROW_THREADS)};
    const float4* slots = reinterpret_cast<const float4*>(p.slots) + i64(split.first_slot) * SLOT_QUADS;
    if constexpr (PAIRWISE) merged.template sum_runs<BATCH, RUN>(p, slots, split.parts);
    else merged.template sum_in_order<BATCH>(p, slots, split.parts);
    merged.write_result(p, split.row, split.v_descale, real);
  }
}

template <int WARPS>
DEVICE void synchronize_consumers() { asm volatile("bar.sync 3, %0;" ::"n"(32 * WARPS) : "memory"); }

// The WARPS warps that wrote results call this when the block has no more tiles.
template <int WARPS>
DEVICE void finish_block(const Params& p, Schedule& schedule, int warp) {
  const bool leads = warp == 0 && lane() == 0;
  if (const int rows = schedule.all_split_rows) {
    u32* counter = p.counters + PARTS_FINISHED;
    u32 finished;
    synchronize_consumers<WARPS>();
    if (leads) {
      asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(finished) : "l"(counter), "r"(schedule.own_parts) : "memory");
      schedule.rehearses = finished <= schedule.all_parts / 16u && finished + schedule.own_parts < schedule.all_parts;
      finished += schedule.own_parts;
    }
    synchronize_consumers<WARPS>();

    // The merge's instructions would come from HBM, while all blocks wait for them. So the first blocks to get here
    // run through them once beforehand, which brings them to L2.
    NO_UNROLL for (int real = !schedule.rehearses; real < 2; ++real) {
      if (real) {
        while (leads && finished < schedule.all_parts)
          asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(finished) : "l"(counter) : "memory");
        synchronize_consumers<WARPS>();
      }
      const u32 first_thread = real ? 32 * (warp * gridDim.x + blockIdx.x) + lane() : lane(), threads = 32 * WARPS * gridDim.x;
      // Few rows usually have many parts each, and many rows have few. The second way loads two parts at once, or four
      // for stretches, which often have three. It adds pairwise only up to six.
      constexpr int QUADS = TALL_TILES ? 2 : 1, BATCH = 16 / QUADS, FEW_PARTS = STRETCHES && !INVARIANT && !LATENT ? 4 : 2;
      const bool few_rows = rows <= 8 / FEW_PARTS * threads / (VALUE_DIM / 4) || (PAIRWISE && schedule.most_parts > 6);
      if (__builtin_expect(few_rows, 1)) merge_rows<QUADS, BATCH, 16>(p, rows, first_thread, threads, real);
      else merge_rows<8, FEW_PARTS>(p, rows, first_thread, threads, real);
    }
  }
  // The last block to get here leaves the counters at zero for the next launch.
  if (leads && atomicInc(p.counters + BLOCKS_FINISHED, gridDim.x - 1) == gridDim.x - 1)
    p.counters[ITEMS_TAKEN] = p.counters[ITEMS_TAKEN + 1] = p.counters[PARTS_FINISHED] = 0;
}
