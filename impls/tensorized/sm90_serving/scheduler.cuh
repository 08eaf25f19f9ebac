// One warp of each persistent block draws items of work, and describes each to the other warps as a tile.
#pragma once
#include "sm90_serving/loader.cuh"
#include "sm90_serving/plan.cuh"

// The place of the plan that has this item. Item numbers only grow, so the search starts at the last item's.
DEVICE int find_plan(const Params& p, int queue, u32 item, int place) {
  for (;; place += 32) {
    const u32 found = __ballot_sync(ALL_LANES, item < plans_of(p)[min(place + lane(), p.batch - 1)].end_item[queue]);
    if (found) return place + __ffs(found) - 1;
  }
}

// Sets the tile's part and slots, and returns its number in its sequence.
// Neighbouring items take the same keys, for other heads and rows, since those lie together in memory.
DEVICE u32 place_part(Tile& tile, const Params& p, const SequencePlan& plan, u32 item) {
  const u32 early_items = plan.early_tiles * plan.early_parts;
  const bool late = item >= early_items;
  if (late) item -= early_items;
  const u32 count = late ? plan.sequence.row_tiles(p) * p.kv_heads - plan.early_tiles : plan.early_tiles;
  const u32 number = item % count, skipped = late && plan.early_parts > 1 ? plan.early_tiles : 0;
  tile.part = item / count;
  tile.parts = late ? plan.late_parts : plan.early_parts;
  tile.split_rows = min(plan.sequence.rows(p), TILE_ROWS);
  tile.first_slot = plan.first_slot + (skipped * plan.early_parts + number * tile.parts) * tile.split_rows;
  tile.first_split_row = plan.first_split_row + (skipped + number) * tile.split_rows;
  return late ? plan.early_tiles + number : number;
}

// Tiles are numbered by sections of heads whose keys and values fit in L2, and within a section from the last rows
// to the first, which under a causal mask is longest first. The last section takes the remaining heads too.
// A crowded plan takes one head at a time. Returns the tile's number in a plan that is not crowded.
DEVICE u32 place_rows(Tile& tile, const Params& p, const SequencePlan& plan, u32 number) {
  const Sequence& s = plan.sequence;
  const u32 row_tiles = s.row_tiles(p), heads = p.kv_heads;
  tile.kv_head = number, tile.first_row = 0, tile.rows = s.rows(p);
  if (!TALL_TILES || row_tiles == 1) return number;
  const u32 section = clamp(u32(p.section_keys) / max(s.end_key - s.first_key, 1), 1, heads);
  const u32 place = number / row_tiles, first_head = min(place / section, heads / section - 1) * section;
  const u32 width = heads - first_head < 2 * section ? heads - first_head : section, in_section = number - first_head * row_tiles;
  const u32 from_last = plan.crowded ? number - place * row_tiles : in_section / width;
  tile.kv_head = plan.crowded ? place : first_head + in_section - from_last * width;
  tile.first_row = (row_tiles - 1 - from_last) * TILE_ROWS;
  tile.rows = min(s.rows(p) - tile.first_row, TILE_ROWS);
  return first_head * (row_tiles - 1) + from_last * width + tile.kv_head;
}

// The part is a run of the tile's `segments`, which are counted from the last key.
DEVICE BlockRange place_run(Tile& tile, BlockRange all, u32 segments) {
  const u32 run = run_length(segments, tile.parts), first = tile.part * run;
  const u32 step = (all.count * MOST_SEGMENTS + segments - 1) / segments;
  const int before = first * step / MOST_SEGMENTS, end = min(first + run, segments) * step / MOST_SEGMENTS;
  tile.segment_step = step, tile.segment_start = first * step % MOST_SEGMENTS;
  return {all.first + all.count - end, end - before};
}

// The part is one of equally long ones, or lies in one stretch.
DEVICE BlockRange place_share(const Tile& tile, const SequencePlan& plan, BlockRange all) {
  const u32 each = u32(all.count) / tile.parts, longer = all.count - each * tile.parts;
  const auto start_of = [&](int part) -> int {
    if (!LATENT || INVARIANT || !plan.stretch || part == 0 || part == tile.parts) return part * each + min(u32(part), longer);
    return clamp(int(fmaf(part - 1, plan.stretch, plan.first_cut)), 0, all.count);
  };
  return {all.first + start_of(tile.part), start_of(tile.part + 1) - start_of(tile.part)};
}

// A part without keys still gets one block, wholly masked.
DEVICE void place_keys(Tile& tile, const Params& p, const SequencePlan& plan, u32 number) {
  const Sequence& s = plan.sequence;
  const BlockRange all = s.blocks(p, u32(tile.first_row) / TILE_ROWS);
  const u32 segments = !INVARIANT || !GUIDED ? 1 : number < plan.wave_tiles ? plan.wave_segments : plan.segments;
  if constexpr (INVARIANT) tile.segment_step = 0;
  const auto [first, count] = segments > 1 ? place_run(tile, all, segments) : place_share(tile, plan, all);
  tile.blocks = max(count, 1);
  tile.last_key = count ? (first + count - 1) * BLOCK_KEYS : 0;
  tile.first_key = s.first_key;
  tile.end_key = count ? s.end_key : 0;
}

// An item's number, as the plans count. With stretches that is its stretch, and `sibling` says which tile it takes.
struct Item {
  u32 number, sibling, width;

  DEVICE Item(u32 drawn, u32 stretch_width) : width(max(stretch_width, 1)) { number = drawn / width, sibling = drawn % width; }
  DEVICE u32 index_in(const SequencePlan& plan, int queue) const {
    return number - ((queue ? plan.end_item[1] : plan.end_item[0]) - plan.items);
  }
};

DEVICE void describe(Tile& tile, const Params& p, const SequencePlan& plan, int queue, Item item) {
  const int batch = plan.batch;
  // If a long sequence has two tiles for each head, both take both consumers. The one with fewer rows would otherwise
  // get so far ahead that the keys came from HBM twice.
  const Sequence& s = plan.sequence;
  const bool two_in_step = !LATENT && s.row_tiles(p) == 2 && s.end_key - s.first_key > 2048;
  tile.streams = queue || plan.crowded || two_in_step || (LATENT && (item.width > 1 || s.row_tiles(p) <= 4));
  tile.batch = batch, tile.start_q = s.start_q, tile.diagonal = s.diagonal();
  const u32 number = place_part(tile, p, plan, item.index_in(plan, queue) * item.width + item.sibling);
  place_keys(tile, p, plan, place_rows(tile, p, plan, number));
  if constexpr (TALL_TILES && !LATENT) tile.paired = tile.rows > 64 || two_in_step;
  if constexpr (DESCALED) {
    const auto descale = [&](const float* factors) { return factors ? factors[i64(batch) * p.kv_heads + tile.kv_head] : 1; };
    tile.scale = p.scale * descale(p.k_descale), tile.v_descale = descale(p.v_descale);
  }
}

// Every thread of the block calls one of these two, once.
DEVICE void wait_for_plan() { asm volatile("bar.sync 0, %0;" ::"n"(THREADS) : "memory"); }
DEVICE void skip_plan() { asm volatile("bar.arrive 0, %0;" ::"n"(THREADS) : "memory"); }

DEVICE void schedule_tiles(const Params& p, Schedule& schedule) {
  wait_for_plan();
  Ring<Schedule::STAGES> ring(schedule.ring);
  const auto wait_until_wanted = [&] {
    if (lane() == 0) schedule.own_parts += schedule.tiles[ring.stage()].parts > 1;
    __syncwarp();
    barrier_wait(shared_address(&schedule.wanted), ring.count % 2);
    ring.advance();
  };
  // The planners have described the first tile, if there is one.
  int described = uniform(schedule.tiles[0].blocks ? schedule.tiles[0].batch : -1);
  if (described >= 0 && lane() == 0) barrier_arrive(ring.full());

  NO_UNROLL for (int turn = 0; turn < 2; ++turn) {
    const int queue = uniform(turn ^ schedule.first_queue);
    const u32 width = LATENT ? uniform(schedule.width) : 0, items = uniform(plans_of(p)[p.batch - 1].end_item[queue] * max(width, 1));
    const auto draw = [&] { return uniform(schedule.draws.of_first_block(lane() == 0 && items ? draw_item(p, queue) : 0)); };
    int first_place = 0;
    if (described >= 0) wait_until_wanted();
    if (!width) described = -1;
    for (u32 drawn = width && !turn ? uniform(schedule.first_item) : draw(); drawn < items; drawn = draw(), described = -1) {
      const Item item(drawn, width);
      first_place = uniform(find_plan(p, queue, item.number, first_place));
      NO_UNROLL for (int place = first_place; place < (width ? p.batch : first_place + 1); ++place) {
        const SequencePlan& plan = plans_of(p)[place];
        if (uniform(item.index_in(plan, queue) >= plan.items)) break;
        if (uniform(!plan.sequence.seq_q || plan.batch == described)) continue;
        ring.wait_until_empty();
        if (lane() == 0) describe(schedule.tiles[ring.stage()], p, plan, queue, item), barrier_arrive(ring.full());
        wait_until_wanted();
      }
    }
  }
  ring.wait_until_empty();
  if (lane() == 0) schedule.tiles[ring.stage()].blocks = 0, barrier_arrive(ring.full());
}

// The first warpgroup makes the plan, and describes the first tile straight from a planner's registers.
DEVICE void plan_first_tile(const Params& p, Schedule& schedule, PlanScratch& scratch) {
  if (threadIdx.x == 0) {
    schedule.all_parts = schedule.all_split_rows = schedule.most_parts = 0;
    schedule.tiles[0].blocks = 0, schedule.first_batch = p.batch;
  }
  cluster_arrive();
  plan_sequences(p, schedule, scratch, [&](const SequencePlan& plan, int queue, u32 width) {
    const Item item(schedule.first_item, width);
    const bool has_it = plan.sequence.seq_q && item.index_in(plan, queue) < plan.items && (width || (plan.sequence.row_tiles(p) == 1) == queue);
    if constexpr (LATENT) {
      // A stretch may have several sequences, and both blocks of a cluster must start with the same.
      if (has_it) atomicMin(&schedule.first_batch, plan.batch);
      synchronize_planners();
    }
    if (has_it && (!LATENT || schedule.first_batch == plan.batch)) describe(schedule.tiles[0], p, plan, queue, item);
  });
  wait_for_plan();
}

// All threads of the block call this first. Only the planners stay until the plan is made: the other warps go on to
// wait for the first tile, so that their instructions have arrived when it does. Warp SCHEDULER must schedule_tiles.
// The plan borrows `unused`, a buffer that TMA never writes.
template <int SCHEDULER, class Storage, class Buffer>
DEVICE void start_block(const Params& p, Storage& shared, Buffer& unused, int reader_warps) {
  static_assert(sizeof(unused) >= sizeof(PlanScratch));
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) return plan_first_tile(p, shared.schedule, reinterpret_cast<PlanScratch&>(unused));

  if (threadIdx.x == 160) prefetch_l2(p.counters);
  // The block table travels to L2 while the plan is made.
  const i64 entry = 32 * (i64(threadIdx.x % 64) * gridDim.x + blockIdx.x);
  if (warp / 2 == 3 && entry < i64(p.batch) * p.table_width) prefetch_l2(p.block_table + entry);
  if (threadIdx.x == 128) shared.schedule.init(reader_warps);
  shared.init();
  cluster_arrive();
  cluster_wait();
  if constexpr (CLUSTER == 1) asm volatile("bar.sync 5, %0;" ::"n"(THREADS - 128) : "memory");
  if (warp != SCHEDULER) skip_plan();
  prefetch_cache(p, warp - 4);
}
