// The first pass of two_pass.cu: the scores and the weights of a run of a segment's blocks.
//
// Weights depend on the row maxima, which the segment's opening blocks set, and later ones raise only where a weight would
// overflow. So each run takes the opening blocks too, and assumes that no earlier run has raised a maximum.
#pragma once
#include "sm90_serving/loader.cuh"
#include "sm90_serving/scores.cuh"
#include "sm90_serving/two_pass_plan.cuh"

constexpr int KEY_PANELS = DIM / PANEL_COLUMNS;
static_assert(K_STAGES == 4 && Q_REGISTER_STEPS == DIM / 16);

struct WeightBuffers {
  char q[KEY_PANELS][Q_PANEL_BYTES];
  char k[K_STAGES][KEY_PANELS][KV_PANEL_BYTES];
};

// A run has a segment's blocks from `begin` to `end`. It first takes the opening blocks that lie before those.
struct Run {
  int begin, end;

  static DEVICE Run of(const TileSegment& segment, u32 index) {
    const EqualParts runs(segment.blocks, segment.runs);
    const int begin = runs.start_of(index), end = runs.start_of(index + 1);
    return begin < end ? Run{begin, end} : Run{};
  }

  DEVICE int blocks(const TileSegment& segment) const { return min(segment.opening, begin) + end - begin; }
  DEVICE int block_after(const TileSegment& segment, int block) const { return block + 1 < segment.opening ? block + 1 : max(block + 1, begin); }
};

// Returns whether the warp may have raised a maximum after the opening blocks.
DEVICE bool compute_weights(const Params& p, WeightBuffers& shared, const TileSegment& segment, Run run, Ring<K_STAGES> ring, int warp) {
  const int index = 16 * warp + lane() % 16;
  const char* own_row = index < segment.rows ? p.q + segment.row(p, index).offset(p.q_strides) : nullptr;
  gather_rows<KEY_PANELS>(shared_address(shared.q) + 16 * warp * ROW_BYTES, Q_PANEL_BYTES, 16, own_row, 2 * DIM);
  const ScoreSteps steps{p, segment, 16 * warp};
  wait_for_gathers();
  __syncwarp();
  ScoreProduct qk;
  qk.use_queries(shared.q, warp);
  // TMA will overwrite the queries. A later fence would wait for the stores below.
  fence_proxy_async();

  Softmax<SCORES> softmax{softmax_scale(p)};
  bool raised = false;
  NO_UNROLL for (int block = 0; block < run.end; block = uniform(run.block_after(segment, block))) {
    float scores[SCORES];
    ring.wait_until_full();
    wgmma_fence();
    qk.start(scores, shared, ring.stage());
    wgmma_wait<0>(scores);
    ring.release();

    steps.apply(scores, segment.key_of(block));
    u32 weights[SCORES / 2];
    RowPair factors{{1, 1}};
    if (block) softmax.exp_block(scores, weights);
    if (!block || softmax.overflowed()) factors = raise_maxima(softmax, scores, weights, !block), raised = block >= segment.opening;
    if (block < run.begin || 16 * warp >= segment.rows) continue;
    WarpWeights& to = segment.weights[block].of[warp];
    UNROLL for (int i = 0; i < SCORES / 8; ++i) to.weights[i][lane()] = reinterpret_cast<const uint4*>(weights)[i];
    to.sums[lane()] = {softmax.latest_sum[0], softmax.latest_sum[1]};
    to.quads[lane() / 4] = {factors, {softmax.row_max[0], softmax.row_max[1]}};
  }
  return raised;
}

// Each of the four loaders has one stage. The mask replaces the scores of unused keys, so every block can come by TMA.
DEVICE void load_keys(const Params& p, WeightBuffers& shared, const TileSegment& segment, Run run, Ring<K_STAGES> ring, int loader) {
  NO_UNROLL for (int block = 0; block < run.end; block = uniform(run.block_after(segment, block)), ring.advance())
    if (ring.stage() == loader) load_by_tma<KEY_PANELS>(p, segment, keys_of(p), segment.key_of(block), shared_address(shared.k[ring.stage()]), ring);
}
