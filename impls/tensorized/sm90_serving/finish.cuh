// Ends a launch by merging the rows whose keys were split.
//
// Blocks wait until every part is finished, and then share out the rows, so that the merge takes a few trips to L2
// however the parts fell.
#pragma once
#include "sm90_serving/merge.cuh"

// A merge that is not `real` reads the first slot, and writes nothing.
DEVICE SplitRow split_row_at(const Params& p, int index, int rows, bool real) {
  return real && index < rows ? p.split_rows[index] : SplitRow{{}, 0, !real};
}

// If a few rows have many parts, each warp is cut into teams that take the same columns of different parts, so that
// all parts are loaded at once. The order of the additions then depends on the batch.
constexpr bool TEAMS = !INVARIANT;

// The launch's consumers, counting only one team of each warp.
DEVICE u32 merge_threads(u32 team_size) { return CONSUMER_WARPS * gridDim.x * team_size; }

// Whether all rows are merged at once, if each thread takes QUADS groups of four columns.
template <int QUADS>
DEVICE bool rows_fit(int rows, u32 team_size = 32) { return rows <= merge_threads(team_size) / MergedRow<QUADS>::ROW_THREADS; }

// A consumer's place in the merge.
struct MergeThread {
  u32 log_teams, number;  // it is numbered among merge_threads()

  DEVICE MergeThread(int warp, u32 log_teams) : log_teams(log_teams), number((warp * gridDim.x + blockIdx.x) * team_size() + lane() % team_size()) {}

  DEVICE u32 team_size() const { return 32 >> log_teams; }
  DEVICE int team() const { return lane() >> 5 - log_teams; }
};

// The first team gets the whole sum. All of the warp's lanes must have the same row, unless there is only one team.
template <int BATCH, int QUADS>
DEVICE void sum_in_teams(const Params& p, MergedRow<QUADS>& merged, const float4* slots, int parts, MergeThread thread) {
  const int each = (parts - 1 >> thread.log_teams) + 1, first = min(thread.team() * each, parts - 1);
  merged.template sum_in_order<BATCH>(p, slots + first * SLOT_QUADS, min(each, parts - first));
  NO_UNROLL for (int step = 1; step < 1 << thread.log_teams; step *= 2) {
    const MergedRow<QUADS> other = merged.of_later_lane(step * thread.team_size());
    if ((thread.team() + step) * each < parts) merged.add(p, other);
  }
}

// `next` is the thread's first row, which has this `index`. RUN is as in sum_runs.
template <int QUADS, int BATCH, int RUN = BATCH>
DEVICE void merge_rows(const Params& p, int rows, MergeThread thread, int index, SplitRow next, bool real) {
  constexpr int ROW_THREADS = MergedRow<QUADS>::ROW_THREADS;
  constexpr bool IN_TEAMS = TEAMS && QUADS <= 2;
  const int step = merge_threads(thread.team_size()) / ROW_THREADS;
  if (index >= step) return;
  NO_UNROLL while (index < rows) {
    const SplitRow split = next;
    next = split_row_at(p, index = real ? index + step : rows, rows, real);
    if (!split.parts) continue;
    MergedRow<QUADS> merged{int(thread.number % ROW_THREADS)};
    const float4* slots = slot_at(p, split.first_slot);
    if constexpr (PAIRWISE) merged.template sum_runs<BATCH, RUN>(p, slots, split.parts);
    else if constexpr (IN_TEAMS) sum_in_teams<BATCH>(p, merged, slots, split.parts, thread);
    else merged.template sum_in_order<BATCH>(p, slots, split.parts);
    merged.write_result(p, split.row, split.v_descale, real && !(IN_TEAMS && thread.team()));
  }
}

// As many teams as the parts need, and as there are threads for.
template <int QUADS, int BATCH>
DEVICE u32 choose_log_teams(int rows, int most_parts) {
  u32 chosen = 0;
  UNROLL for (int log_teams = 1; log_teams <= 3; ++log_teams) {
    const int team_size = 32 >> log_teams;
    const bool fits = MergedRow<QUADS>::ROW_THREADS % team_size == 0 && rows_fit<QUADS>(rows, team_size);
    if (fits && most_parts > BATCH << log_teams - 1) chosen = log_teams;
  }
  return chosen;
}

// The scheduler counts the finished parts for the consumers, and meets them at these barriers, in this order.
// Only a block that rehearses has the third.
enum Meeting { RESULTS_WRITTEN = 6, OWN_PARTS_COUNTED, REHEARSED, ALL_PARTS_FINISHED };

template <Meeting MEETING>
DEVICE void meet() { asm volatile("bar.sync %0, %1;" ::"n"(int(MEETING)), "n"(32 * CONSUMER_WARPS + 32) : "memory"); }

// The scheduler calls this when the block has no more tiles.
DEVICE void count_finished(const Params& p, Schedule& schedule) {
  if (schedule.all_split_rows) {
    const u64 own = pair_of(0, schedule.own_parts), all = pair_of(schedule.all_split_rows, schedule.all_parts);
    u64 progress = all;
    meet<RESULTS_WRITTEN>();
    if (lane() == 0) {
      asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;" : "=l"(progress) : "l"(merge_progress(p)), "l"(own) : "memory");
      schedule.rehearses = progress >> 32 <= schedule.all_parts / 16u && progress + own != all;
      progress += own;
    }
    meet<OWN_PARTS_COUNTED>();
    // A rehearsal leaves old slots in L1, so the acquiring load must come after it.
    if (schedule.rehearses) meet<REHEARSED>();
    while (progress != all) progress = load_acquire(merge_progress(p));
    meet<ALL_PARTS_FINISHED>();
  }
  // The last block to get here leaves the counters at zero for the next launch.
  if (lane() == 0 && atomicInc(p.counters + BLOCKS_FINISHED, gridDim.x - 1) == gridDim.x - 1)
    p.counters[ITEMS_TAKEN] = p.counters[ITEMS_TAKEN + 1] = p.counters[STRETCHES_TAKEN] = *merge_progress(p) = 0;
}

// The consumers call this when the block has no more tiles.
DEVICE void finish_block(const Params& p, Schedule& schedule, int warp) {
  const int rows = schedule.all_split_rows;
  if (!rows) return;
  meet<RESULTS_WRITTEN>();
  // Few rows usually have many parts each, and many rows have few, so threads share them out in three ways. That for
  // many rows adds pairwise only up to six parts, and is left out for small batches to keep their kernel short.
  constexpr int QUADS = TALL_TILES ? 2 : 1, FEW_PARTS = FP16_SLOTS ? 3 : 2;
  const bool few_rows = SMALL_BATCH || rows_fit<4>(rows) || (PAIRWISE && schedule.most_parts > 6);
  const bool medium_rows = TALL_TILES && !INVARIANT && !LATENT && few_rows && !rows_fit<2>(rows);
  const MergeThread thread(warp, TEAMS ? choose_log_teams<QUADS, 16 / QUADS>(rows, schedule.most_parts) : 0);
  const int index = thread.number * (medium_rows ? 4 : few_rows ? QUADS : 8) / (VALUE_DIM / 4);
  // The rows are mostly listed long before their parts end, so a thread's first one can be read during the wait.
  bool has_row = u32(load_acquire(merge_progress(p))) == rows;
  SplitRow row = split_row_at(p, index, has_row ? rows : 0, true);
  meet<OWN_PARTS_COUNTED>();

  // The merge's instructions would come from HBM, while all blocks wait for them. So the first blocks to get here
  // run through them once beforehand, which brings them to L2.
  NO_UNROLL for (bool real = !schedule.rehearses;; real = true, has_row = false, row = {}) {
    if (real) meet<ALL_PARTS_FINISHED>();
    if (!real || !has_row) row = split_row_at(p, index, rows, real);
    if (medium_rows) merge_rows<4, 4>(p, rows, thread, real ? index : 0, row, real);
    else if (__builtin_expect(few_rows, 1)) merge_rows<QUADS, 16 / QUADS, 16>(p, rows, thread, real ? index : 0, row, real);
    else merge_rows<8, FEW_PARTS>(p, rows, thread, real ? index : 0, row, real);
    if (real) return;
    meet<REHEARSED>();
  }
}
