// One thread of each block feeds the consumers, in the order in which they free buffers: keys run one block ahead
// of values, from one tile into the next.
#pragma once
#include "sm90_forward/storage.cuh"

template <int COUNT, int STAGES, class Buffer>
DEVICE void load_block(Ring<STAGES>& ring, Buffer (&buffers)[STAGES], const TensorMap& map, Origin at) {
  const u32 to = shared_address(buffers) + ring.stage() * sizeof(buffers[0]);
  ring.wait_until_empty();
  barrier_expect(ring.full(), COUNT * KV_PANEL_BYTES);
  UNROLL for (int panel = 0; panel < COUNT; ++panel)
    tma_load(to + panel * KV_PANEL_BYTES, map, panel * PANEL_COLUMNS, at, ring.full());
  ring.advance();
}

DEVICE void load_queries(const Params& p, Storage& shared, Origin at, u32 tile_number) {
  NO_UNROLL for (int warpgroup = 0; warpgroup < WARPGROUPS; ++warpgroup, at.row += 64) {
    Ring<Q_STAGES> ring(shared.q_ring[warpgroup]);
    ring.count = tile_number % (2 * Q_STAGES);
    const u32 to = shared_address(shared.q[warpgroup][ring.stage()]);
    ring.wait_until_empty();
    barrier_expect(ring.full(), PANELS * Q_PANEL_BYTES);
    UNROLL for (int panel = 0; panel < PANELS; ++panel)
      tma_load_evict_first(to + panel * Q_PANEL_BYTES, p.q, panel * PANEL_COLUMNS, at, ring.full());
  }
}

DEVICE void prefetch_queries(const Params& p, Origin at) {
  NO_UNROLL for (int warpgroup = 0; warpgroup < WARPGROUPS; ++warpgroup, at.row += 64)
    UNROLL for (int panel = 0; panel < PANELS; ++panel) tma_prefetch(p.q, panel * PANEL_COLUMNS, at);
}

DEVICE void load_tiles(const Params& p, Storage& shared) {
  Ring<K_STAGES> k_ring(shared.k_ring);
  Ring<V_STAGES> v_ring(shared.v_ring);
  Origin values{-1};
  for (u32 number = 0;; ++number) {
    const Tile& tile = shared.tiles.wait_for(number);
    const int blocks = tile.blocks;
    if (!blocks) break;
    const bool queries_first = Q_LOADS_AHEAD || number == 0;
    if (queries_first) load_queries(p, shared, tile.q, number);
    else prefetch_queries(p, tile.q);
    Origin keys{tile.kv.row + tile.last_key, tile.kv.head, tile.kv.batch};
    NO_UNROLL for (int block = 0; block < blocks; ++block, keys.row -= BLOCK_KEYS) {
      Origin at = keys;
#if FLEX
      const int entry = entry_at(p.flex.tiles.of(tile.q.batch, tile.q.head, tile.q.row), keys.row);
      k_ring.wait_until_empty();
      shared.entries[k_ring.stage()] = entry, at.row = entry >> 2;
#endif
      load_block<PANELS>(k_ring, shared.k, p.k, at);
      if (values.row >= 0) load_block<VALUE_PANELS>(v_ring, shared.v, p.v, values);
      values = at;
      if (block == 0 && !queries_first) load_queries(p, shared, tile.q, number);
      if (block == max(blocks - TileQueue::NOTICE, 0)) shared.tiles.ask_for_next();
    }
  }
  if (values.row >= 0) load_block<VALUE_PANELS>(v_ring, shared.v, p.v, values);
}
