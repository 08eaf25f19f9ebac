// One thread of each block draws tiles and feeds the consumers, in the order in which they free buffers.
#pragma once
#include "bulk.cuh"
#include "scheduler.cuh"

template <bool HELD, int STAGES, int PANEL_BYTES>
DEVICE void load_rows(Ring<STAGES>& ring, char (&buffers)[STAGES][PANELS][PANEL_BYTES], const TensorMap& map, Origin at,
                      int other_bytes = 0) {
  const u32 to = shared_address(buffers) + ring.stage() * sizeof(buffers[0]);
  ring.wait_until_empty();
  barrier_expect(ring.full(), sizeof(buffers[0]) + other_bytes);
  UNROLL for (int panel = 0; panel < PANELS; ++panel) {
    if constexpr (HELD) load_private_box(to + panel * PANEL_BYTES, map, panel * PANEL_COLUMNS, at, ring.full());
    else load_shared_box(to + panel * PANEL_BYTES, map, panel * PANEL_COLUMNS, at, ring.full());
  }
}

DEVICE void load_block(const Params& p, Storage& shared, Rings& rings, const Tile& tile, Place place) {
  const Origin at{tile.passing.row + place.row, tile.passing.head + place.head, tile.passing.batch};
  load_rows<false>(rings.passing_s, shared.passing_s, p.passing_s, at, HOLDS_KEYS ? 4 * BLOCK_STATISTICS : 0);
  if constexpr (HOLDS_KEYS)
    load_bytes(shared_address(shared.statistics[rings.passing_s.stage()]),
               p.statistics + u64(place.strip(p, tile)) * STRIP_STATISTICS, 4 * BLOCK_STATISTICS, rings.passing_s.full());
  rings.passing_s.advance();
  load_rows<false>(rings.passing_p, shared.passing_p, p.passing_p, at);
  rings.passing_p.advance();
}

DEVICE void load_held(const Params& p, Storage& shared, Rings& rings, const Tile& tile) {
#if DQ || DK
  load_rows<true>(rings.held_p, shared.held_p, p.held_p, tile.held);
  rings.held_p.advance();
#endif
  load_rows<true>(rings.held_s, shared.held_s, p.held_s, tile.held);
  rings.held_s.advance();
}

DEVICE void load_tiles(const Params& p, Storage& shared) {
  Rings rings(shared);
  for (u32 number = blockIdx.x;; number = draw(p)) {
    Tile& tile = shared.tiles[rings.tile.stage()];
    rings.tile.wait_until_empty();
    if (number >= tile_count(p)) return tile.blocks = 0, barrier_arrive(rings.tile.full());
    if (!describe(tile, p, number)) continue;
    barrier_arrive(rings.tile.full());
    rings.tile.advance();

    // The last tile still occupies the held rows' buffers, so they come as far as L2 for now.
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      prefetch_box(p.held_s, panel * PANEL_COLUMNS, tile.held);
      if constexpr (NEEDS_DS) prefetch_box(p.held_p, panel * PANEL_COLUMNS, tile.held);
    }
    Place place{tile.begin};
    NO_UNROLL for (int block = 0; block < tile.blocks; ++block, place.advance(tile)) {
      load_block(p, shared, rings, tile, place);
      if (block == 0) load_held(p, shared, rings, tile);
    }
  }
}
