// Latent attention for a small batch in batch-invariant mode, with the bits that latent.cu gives.
//
// A segment's products must be added in order, so in latent.cu one block takes a whole segment, and a small batch leaves
// most blocks idle. Here a first pass shares out the keys among all blocks, and writes their weights to global memory.
// In the second pass, a block multiplies a segment's weights by a slice of the values' columns. The last of a slice's
// segments to end merges them all.
#include "sm90_serving/merge.cuh"
#include "sm90_serving/two_pass_values.cuh"
#include "sm90_serving/two_pass_weights.cuh"

// A block works on one item at a time, so the passes share their buffers.
struct Storage {
  union {
    WeightBuffers weight_buffers;
    ValueStage value_stages[V_STAGES];
  };
  RingBarriers<K_STAGES> k_ring;
  RingBarriers<V_STAGES> v_ring;
  u32 drawn[2];  // they alternate, so that one barrier for each item is enough
  u32 run_counts;
};
static_assert(sizeof(Storage) <= SHARED_BYTES);

// All of the block's threads call this after they have written a slice's part.
DEVICE void merge_if_last(const Params& p, const TileSegment& segment, Slice slice) {
  __syncthreads();
  // The counter goes back to zero with the last part.
  u32 ended = 0, *counter = segment.counters->parts + slice.first_panel;
  if (threadIdx.x == 0) asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(ended) : "l"(counter), "r"(segment.parts - 1) : "memory");
  if (!uniform(__syncthreads_or(ended == segment.parts - 1))) return;
  // Four threads share a panel of a row.
  NO_UNROLL for (u32 task = threadIdx.x / 4; task < segment.rows * slice.panels; task += THREADS / 4) {
    const int index = slice.panels == 1 ? task : task / 2, panel = slice.first_panel + task - index * slice.panels;
    MergedRow<4, 4> merged{panel * PANEL_COLUMNS / 4 + lane() % 4};
    merged.sum_in_order<4>(p, slot_at(p, segment.slot_of(index) - segment.part), segment.parts);
    merged.write_result(p, segment.row(p, index), segment.v_descale);
  }
  __syncwarp();
}

// Items are drawn in order, and wait only for earlier ones. Those all belong to blocks that are running.
struct Block {
  static constexpr int DRAWER = 128;  // the thread that draws items, and keeps the counts of runs

  const Params& p;
  Storage& shared;
  const TwoPassPlan plan;
  const int warp;
  u32 turn = 0;
  u32 keys_loaded = 0, values_loaded = 0;  // the rings' counts

  DEVICE void run() {
    NO_UNROLL for (u32 item = next_item(); item < plan.items();) {
      u32 index;
      const TileSegment segment = plan.describe(item, index);
      const bool is_run = item < plan.all_runs;
      // The segment's first slice makes stale weights again, all in one run, and then comes back here. The others wait.
      const u32 counts = is_run ? 0 : wait_for_runs(segment, index == 0);
      if (is_run || counts >= STALE) {
        const Run run = is_run ? Run::of(segment, index) : Run{0, segment.blocks};
        const bool raised = take_run(segment, run, is_run);
        const u32 if_raised = run.end < segment.blocks ? OTHER_RAISED + STALE : LAST_RAISED;
        const i64 change = is_run ? ENDED + raised * if_raised : i64(counts % STALE) - counts;
        if (threadIdx.x == DRAWER) add_release(segment.run_counts(), change);
        __syncwarp();
        if (is_run) item = drawn_item();
      } else {
        const Slice slice{int(index << plan.log_panels()), 1 << plan.log_panels()};
        take_slice(segment, slice, counts);
        if (segment.parts > 1) merge_if_last(p, segment, slice);
        item = next_item();
      }
    }
  }

  // A loader draws when it has issued its last copy, which is early enough to hide the latency.
  DEVICE void draw() const {
    if (warp == DRAWER / 32) announce(lane() == 0 ? draw_item(p, ITEMS_TAKEN) : 0);
  }

  // The drawer's warp calls this. The last block to run out of items leaves the counters at zero for the next launch.
  // By then every run has been counted, since its slices have waited for that.
  DEVICE void announce(u32 item) const {
    if (lane() == 0) shared.drawn[turn] = item;
    if (!uniform(lane() == 0 && item >= plan.items() && atomicInc(p.counters + BLOCKS_FINISHED, gridDim.x - 1) == gridDim.x - 1)) return;
    p.counters[ITEMS_TAKEN] = 0;
    NO_UNROLL for (u32 i = lane(); i < plan.all_segments; i += 32) TwoPassPlan::counters_of(p)[i].runs = 0;
    __syncwarp();
  }

  // A barrier must come between the draw and this.
  DEVICE u32 drawn_item() { return uniform(shared.drawn[(turn ^= 1) ^ 1]); }
  DEVICE u32 next_item() { return __syncthreads(), drawn_item(); }

  DEVICE u32 wait_for_runs(const TileSegment& segment, bool accepts_stale) const {
    if (threadIdx.x == DRAWER) {
      u32 counts;
      do counts = load_acquire(segment.run_counts());
      while (counts % LAST_RAISED != segment.runs || (counts >= STALE && !accepts_stale));
      shared.run_counts = counts;
    }
    __syncthreads();
    return uniform(shared.run_counts);
  }

  // Returns whether any maximum may have been raised.
  DEVICE bool take_run(const TileSegment& segment, Run run, bool draws) {
    Ring<K_STAGES> ring(shared.k_ring);
    ring.count = uniform(keys_loaded);
    keys_loaded += run.blocks(segment);
    bool raised = false;
    if (warp < 4) raised = compute_weights(p, shared.weight_buffers, segment, run, ring, warp);
    else load_keys(p, shared.weight_buffers, segment, run, ring, warp - 4);
    if (draws) draw();
    return uniform(__syncthreads_or(raised));
  }

  DEVICE void take_slice(const TileSegment& segment, Slice slice, u32 counts) {
    const int longest_run = small_quotient(segment.blocks + segment.runs - 1, segment.runs);
    const int raising = counts >= OTHER_RAISED ? segment.blocks : counts >= LAST_RAISED ? longest_run : 0;
    Ring<V_STAGES> ring(shared.v_ring);
    ring.count = uniform(values_loaded);
    values_loaded += segment.blocks;
    if (warp < 4) SliceProduct{p, segment, shared.value_stages, ring, warp}.run(slice, raising);
    else load_slice(p, segment, slice, shared.value_stages, ring, warp - 4), draw();
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) tensorized_two_pass(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Storage& shared = *reinterpret_cast<Storage*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  const u32 first_item = threadIdx.x == Block::DRAWER ? draw_item(p, ITEMS_TAKEN) : 0;
  prefetch_table(p, warp < 2);
  if (threadIdx.x == 32) prefetch_map(p.k_map), shared.k_ring.init(4), shared.v_ring.init(4, 2), fence_proxy_async();

  Block block{p, shared, TwoPassPlan(p), warp};
  if (p.took_two_passes && blockIdx.x == 0 && threadIdx.x == 0) *p.took_two_passes = block.plan.takes_batch;
  if (!block.plan.takes_batch) {
    // The first draw was made before this was known, since its answer is slow to come.
    if (threadIdx.x == Block::DRAWER) atomicSub(p.counters + ITEMS_TAKEN, 1);
    return;
  }
  if (warp == Block::DRAWER / 32) block.announce(first_item);
  block.run();
}
