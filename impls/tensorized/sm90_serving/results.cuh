// Writes finished rows, and merges the rows whose keys were split.
//
// The merge comes last. Blocks wait until every part is finished, and then share out the rows, so that it takes a
// few trips to L2 however the parts fell. Parts are added in a fixed order.
#pragma once
#include "common/sinks.cuh"
#include "sm90_serving/scores.cuh"

struct alignas(16) RowSums {
  float row_max;
  float total;        // of the weights as they were rounded; the output is divided by it
  float exact_total;  // for the LSE
};

// Returns what the row's output must be multiplied by.
DEVICE float finish_row(const Params& p, Row row, RowSums sums, bool writes_lse) {
  const float factor = sums.total == 0 ? 0 : reciprocal(sums.total);
  if constexpr (!SINKS && !WRITE_LSE) return factor;
  const float lse = Softmax<4>{softmax_scale(p), {sums.row_max}}.log_sum_exp(0, VECTOR_SUM ? sums.exact_total : sums.total);
  const WithSink with_sink = SINKS ? add_sink(lse, p.sinks[row.head]) : WithSink{lse, 1};
  if (WRITE_LSE && writes_lse) p.lse[(i64(row.batch) * p.heads + row.head) * p.seq_q + row.token] = with_sink.lse;
  return factor * with_sink.share;
}

// A warp writes COLUMNS columns of 16 rows. `output(i)` is element i of the thread's accumulator.
template <int COLUMNS, class Output>
DEVICE void write_rows(const Params& p, const Tile& tile, int first_index, int first_column, Output output, const RowSums (&sums)[2]) {
  if (first_index >= uniform(tile.rows)) return;
  const bool split = uniform(tile.parts) > 1, writes_sums = lane() % 4 == 0 && first_column == 0;
  const float descale = DESCALED ? tile.v_descale : 1;
  UNROLL for (int half = 0; half < 2; ++half) {
    const int index = first_index + thread_row(half);
    const bool exists = index < tile.rows;
    if (split) {
      float* slot = p.slots + i64(tile.slot_of(index)) * SLOT_FLOATS;
      if (exists && writes_sums) *reinterpret_cast<RowSums*>(slot + VALUE_DIM) = sums[half];
      float2* to = reinterpret_cast<float2*>(slot + first_column + thread_column());
      UNROLL for (int i = 2 * half; i < COLUMNS / 2; i += 4)
        if (exists) to[column_of(i) / 2] = {output(i) * descale, output(i + 1) * descale};
      continue;
    }
    const Row row = tile.row(p, index);
    const float factor = finish_row(p, row, sums[half], exists && writes_sums) * descale;
    // Neighbouring lanes trade pairs, so that a quad writes whole sectors.
    const bool odd = lane() % 2;
    const int column = first_column + odd * 8 + lane() % 4 / 2 * 4, columns_left = exists ? p.value_dim - column : 0;
    uint2* to = reinterpret_cast<uint2*>(p.out + row.offset(p.out_strides)) + column / 4;
    UNROLL for (int step = 0; step < COLUMNS / 16; ++step) {
      const int i = 8 * step + 2 * half;
      const u32 low = pack(output(i) * factor, output(i + 1) * factor), high = pack(output(i + 4) * factor, output(i + 5) * factor);
      const u32 traded = __shfl_xor_sync(ALL_LANES, odd ? low : high, 1);
      if (16 * step < columns_left) to[4 * step] = {odd ? traded : low, odd ? high : traded};
    }
  }
}

constexpr int SLOT_QUADS = SLOT_FLOATS / 4;

// A thread's share of a row: QUADS groups of four columns, starting with group `quad`.
template <int QUADS>
struct MergedRow {
  static constexpr int ROW_THREADS = VALUE_DIM / 4 / QUADS;
  int quad;
  float4 output[QUADS] = {};
  RowSums sums{-INF};

  // Adds consecutive slots, and loads BATCH of them at a time. They are added one by one, so that the result has the
  // same bits for any QUADS and BATCH.
  template <int BATCH>
  DEVICE void add(const Params& p, const float4* slot, int parts) {
    NO_UNROLL for (int left = parts; left > 0; left -= BATCH, slot += BATCH * SLOT_QUADS) {
      float4 part_sums[BATCH], part_output[BATCH][QUADS];
      UNROLL for (int i = 0; i < BATCH; ++i) {
        const float4* from = slot + min(i, left - 1) * SLOT_QUADS;
        part_sums[i] = from[VALUE_DIM / 4];
        UNROLL for (int j = 0; j < QUADS; ++j) part_output[i][j] = from[quad + j * ROW_THREADS];
      }
      UNROLL for (int i = 0; i < BATCH; ++i) if (i < left) add_part(p, part_sums[i], part_output[i]);
    }
  }

  DEVICE void add_part(const Params& p, float4 part_sums, const float4 (&part)[QUADS]) {
    // Equal infinities differ by NaN, which fmaxf drops.
    const float gap = (part_sums.x - sums.row_max) * softmax_scale(p);
    const float old_factor = rescaling_factor(fmaxf(gap, 0)), new_factor = rescaling_factor(fmaxf(-gap, 0));
    const auto add = [&](float& sum, float term) { sum = fmaf(term, new_factor, __fmul_rn(sum, old_factor)); };
    sums.row_max = fmaxf(sums.row_max, part_sums.x);
    add(sums.total, part_sums.y), add(sums.exact_total, part_sums.z);
    UNROLL for (int j = 0; j < QUADS; ++j)
      add(output[j].x, part[j].x), add(output[j].y, part[j].y), add(output[j].z, part[j].z), add(output[j].w, part[j].w);
  }

  DEVICE void write_slot(float4* slot) const {
    if (quad == 0) *reinterpret_cast<RowSums*>(slot + VALUE_DIM / 4) = sums;
    UNROLL for (int j = 0; j < QUADS; ++j) slot[quad + j * ROW_THREADS] = output[j];
  }

  DEVICE void write_result(const Params& p, Row row, bool real = true) const {
    const float factor = finish_row(p, row, sums, real && quad == 0);
    uint2* to = reinterpret_cast<uint2*>(p.out + row.offset(p.out_strides));
    UNROLL for (int j = 0; j < QUADS; ++j) {
      const float4 o = output[j];
      if (4 * (quad + j * ROW_THREADS) < (real ? p.value_dim : 0))
        to[quad + j * ROW_THREADS] = {pack(o.x * factor, o.y * factor), pack(o.z * factor, o.w * factor)};
    }
  }
};

// A merge that is not `real` reads the first slot, and writes nothing.
template <int QUADS, int BATCH>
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
    merged.template add<BATCH>(p, reinterpret_cast<const float4*>(p.slots) + i64(split.first_slot) * SLOT_QUADS, split.parts);
    merged.write_result(p, split.row, real);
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
      // Few rows usually have many parts each, and many rows have few.
      if (__builtin_expect(rows <= 2 * threads / (VALUE_DIM / 4), 1)) merge_rows<1, 12>(p, rows, first_thread, threads, real);
      else merge_rows<8, 2>(p, rows, first_thread, threads, real);
    }
  }
  // The last block to get here leaves the counters at zero for the next launch.
  if (leads && atomicInc(p.counters + BLOCKS_FINISHED, gridDim.x - 1) == gridDim.x - 1)
    p.counters[ITEMS_TAKEN] = p.counters[ITEMS_TAKEN + 1] = p.counters[PARTS_FINISHED] = 0;
}
