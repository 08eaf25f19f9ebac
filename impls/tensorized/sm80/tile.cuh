// What the host asks for, and the tile that one block of threads works on.
//
// The query heads that share a KV head share a tile: row r is query r / group of the group's head r % group.
#pragma once
#include "common/indexing.cuh"

constexpr int THREADS = 32 * ROW_WARPS * KEY_WARPS;
constexpr int TILE_ROWS = 16 * STRIPS * ROW_WARPS;

// Checked against PARAMS in variant.py. Optional arrays are null where absent.
struct Params {
  const char *q, *k, *v;
  u32* out;
  float* lse;
  const float* alibi_slopes;
  const int *cu_seqlens_q, *cu_seqlens_k;
  const int *cache_seqlens, *block_table, *cache_batch_idx, *cache_leftpad;
  float4* parts;                                   // see merge.cuh
  u32* arrivals;
  Strides q_strides, k_strides, v_strides;
  int batch, kv_heads, group, head_dim, value_dim;
  int seq_q, seq_k;  // of all sequences together, if packed; seq_k is the most that a cache holds
  int left, right;   // the window; an open side is longer than any sequence
  int slopes_per_batch;
  int cache_entries, page_size, table_width;  // entries are pages, or whole sequences
  Divider page_of;                            // divides by page_size
  int appended;                               // keys in the cache that cache_seqlens doesn't count yet
  int section;                                // see forward.cu
  int most_splits, wanted_blocks;             // see splits.cuh
  float scale;                                // for softcap, the factor inside tanh; otherwise in log2 units
  float cap;                                  // in log2 units
  Divider by_group, by_row_tiles, by_tiles, by_splits;  // the last three: see decode.cu
  // Few variants read these. They come last, so that the others miss the constant cache on one line fewer.
  const float* sinks;
  const u64* dropout_seed;
  u32 dropout_threshold;
  float keep_rate;
};

// Offsets, lengths and indices come from device memory, unchecked: clamped, they can never lead outside the tensors.
struct Sequence {
  int batch, start_q, seq_q, start_k, seq_k;
  int later_queries = 0;  // see of_token

  static DEVICE Sequence at(const Params& p, int batch) {
    if constexpr (BY_TOKEN) return of_token(p, batch);
    if constexpr (PACKED) {
      const int start_q = clamp(p.cu_seqlens_q[batch], 0, p.seq_q), start_k = clamp(p.cu_seqlens_k[batch], 0, p.seq_k);
      return {batch, start_q, clamp(p.cu_seqlens_q[batch + 1], start_q, p.seq_q) - start_q,
              start_k, clamp(p.cu_seqlens_k[batch + 1], start_k, p.seq_k) - start_k};
    }
    return in_cache(p, batch);
  }

  static DEVICE Sequence in_cache(const Params& p, int batch) {
    const int end = p.cache_seqlens ? min(clamp(p.cache_seqlens[batch], 0, p.seq_k) + p.appended, p.seq_k) : p.seq_k;
    const int start = p.cache_leftpad ? clamp(p.cache_leftpad[batch], 0, end) : 0;
    return {batch, 0, p.seq_q, start, end - start};
  }

  // One of the packed queries over a cache, as if it were a sequence by itself. A padding token gets no query.
  // There are as many tokens as sequences, so mostly each sequence has the token with its own number.
  static DEVICE Sequence of_token(const Params& p, int token) {
    NO_UNROLL for (int owner = token, low = 0, high = p.batch; low < high; owner = (low + high) / 2) {
      const Sequence s = in_cache(p, owner);
      const int start = p.cu_seqlens_q[owner], end = min(p.cu_seqlens_q[owner + 1], p.seq_q);
      if (token < start) high = owner;
      else if (token >= end) low = owner + 1;
      else return {owner, token, 1, s.start_k, s.seq_k, end - 1 - token};
    }
    return {};
  }

  // Its place on the first axis of the cache, or of the block table.
  DEVICE int entry(const Params& p) const {
    return p.cache_batch_idx ? clamp(p.cache_batch_idx[batch], 0, p.cache_entries - 1) : batch;
  }
};

struct Row {
  int query, head;
};

struct Tile {
  Sequence s;
  int kv_head, first_row, rows;
  int first_key, end_key;  // the keys that any row sees

  DEVICE Tile(const Params& p, Sequence s, int kv_head, int row_tile) : s(s), kv_head(kv_head) {
    first_row = row_tile * TILE_ROWS;
    rows = min(s.seq_q * p.group - first_row, TILE_ROWS);
    first_key = max(diagonal(p, 0) - p.left, 0) & (DROPOUT ? -16 : -1);
    end_key = max(min(diagonal(p, rows - 1) + p.right + 1, s.seq_k), first_key);
  }

  DEVICE int key_blocks() const { return divide_up(end_key - first_key, BLOCK_KEYS); }

  // Rows past the end stand for the last one.
  DEVICE Row row(const Params& p, int index) const {
    const u32 number = first_row + min(index, rows - 1);
    // Tall tiles have no registers to spare, and some spill with the divider.
    if constexpr (KEY_WARPS == 1) return {int(number / p.group), int(kv_head * p.group + number % p.group)};
    const u32 query = p.by_group(number);
    return {int(query), int((kv_head - query) * p.group + number)};
  }

  DEVICE int diagonal(const Params& p, int index) const { return row(p, index).query + s.seq_k - s.seq_q - s.later_queries; }

  // Counted in pairs of elements.
  DEVICE u32* out(const Params& p, int index) const {
    const Row r = row(p, index);
    const i64 token = (PACKED ? s.start_q : i64(s.batch) * p.seq_q) + r.query;
    return p.out + (token * p.kv_heads * p.group + r.head) * (p.value_dim / 2);
  }

  DEVICE float& lse(const Params& p, int index) const {
    const Row r = row(p, index);
    const i64 head = (PACKED ? 0 : i64(s.batch) * p.kv_heads * p.group) + r.head;
    return p.lse[head * p.seq_q + s.start_q + r.query];
  }
};
