// What a block of threads works on, and its shared memory.
//
// The pairs of a sequence and a head that share a table are its members. A block of threads keeps to one table and
// STRIPS strips of 64 resident rows, so that this part of the table can stay in shared memory. It goes through its
// share of the members in rounds, TEAMS of them at a time. A consumer warpgroup takes one strip of one team's member.
// In the pass for both dQ and the bias's gradient, the teams all take the same member, and share out its keys.
#pragma once
#include "common/pipeline.cuh"
#include "sm90_bias/table.cuh"

enum Pass { FORWARD, DQ, DKV, DBIAS, DQ_DBIAS };
constexpr bool GIVES_DQ = PASS == DQ || PASS == DQ_DBIAS, GIVES_DBIAS = PASS == DBIAS || PASS == DQ_DBIAS;
constexpr int KEY_TEAMS = PASS == DQ_DBIAS ? TEAMS : 1, MEMBERS = TEAMS / KEY_TEAMS;  // in a round
constexpr bool KEYS_RESIDENT = PASS == DKV;

// `s` is an operand of the scores (Q or K), and `dp` is one of dP (dO or V). Checked against variant.py.
struct Params {
  TensorMap resident_s, resident_dp, resident_out, streamed_s, streamed_dp;
  const char* table;
  const KeyBits* key_bits;
  struct Statistics* statistics;
  float* lse;
  const float* dlse;
  unsigned short *result, *dv;  // The result is the output, dQ or dK.
  float* dbias_parts;
  Divider by_sharing_heads;
  int heads, head_dim, value_dim, resident_rows, streamed_rows;
  int diagonal, before, after;  // Resident row r sees the streamed rows from r + diagonal - before to r + diagonal + after.
  int tables, table_heads, sharing_sequences, sharing_heads, key_mask_heads, split_members;
  float scale, inverse_scale;
};

struct Member {
  int batch, head;
  bool exists;  // If not, it repeats the last one, and its results are dropped.

  DEVICE u64 head_index(const Params& p) const { return u64(batch) * p.heads + head; }
};

struct Work {
  int table, first_strip;
  int first_member, end_member;  // Each split takes the next `split_members`, so the last may have fewer.
  u32 part;  // counts the tables of all splits
  int first_block, end_block;
  int pinned;  // how many of the table's first blocks stay in shared memory
  int first_batch, first_head;

  DEVICE explicit Work(const Params& p) {
    const u32 blocks = count_blocks(p.streamed_rows), tiles = (count_blocks(p.resident_rows) + STRIPS - 1) / u32(STRIPS);
    const u32 ranges = PASS == DBIAS ? (blocks + RANGE_BLOCKS - 1) / RANGE_BLOCKS : 1;
    const u32 tile = blockIdx.x / ranges;
    part = tile / tiles;
    first_strip = tile % tiles * STRIPS, table = part % p.tables;
    first_member = part / p.tables * p.split_members, end_member = min(first_member + p.split_members, members(p));
    first_batch = table / p.table_heads * p.sharing_sequences, first_head = table % p.table_heads;
    if constexpr (PASS == DBIAS) {
      first_block = blockIdx.x % ranges * RANGE_BLOCKS, end_block = min(first_block + RANGE_BLOCKS, blocks);
    } else if constexpr (PASS == DQ_DBIAS) {
      first_block = 0, end_block = RANGE_BLOCKS;
    } else {
      // The table hides what is outside the window, so rows that see nothing may run any one block.
      const int centre = first_strip * BLOCK + p.diagonal;
      first_block = min(max(centre - p.before, 0) / u32(BLOCK), blocks - 1);
      end_block = max(count_blocks(min(max(centre + STRIPS * BLOCK + p.after, 0), p.streamed_rows)), first_block + 1);
    }
    pinned = end_block - first_block <= SLOTS ? SLOTS : SLOTS - STREAMED_STAGES;
  }

  // For whole warps. The compiler would otherwise work these out again for every block, to save registers.
  DEVICE Work settled() const {
    Work same = *this;
    same.part = uniform(part), same.first_strip = uniform(first_strip), same.pinned = uniform(pinned);
    same.first_block = uniform(first_block), same.end_block = uniform(end_block);
    return same;
  }

  static DEVICE int members(const Params& p) { return p.sharing_sequences * p.sharing_heads; }
  DEVICE int rounds() const { return uniform(u32(end_member - first_member + MEMBERS - 1) / MEMBERS); }  // for whole warps

  DEVICE Member member(const Params& p, int index) const {
    const int last = members(p) - 1, own = min(index, last), sequence = p.by_sharing_heads(own);
    return {first_batch + sequence, first_head + own - sequence * p.sharing_heads, index <= last};
  }

  // Which of the streamed side's blocks a team gets, when the block of threads is at `block`.
  static DEVICE int team_block(int block, int team) { return block * KEY_TEAMS + team % KEY_TEAMS; }

  // The blocks that aren't pinned pass through the last slots, together with their stages.
  DEVICE int slot(int block, int stage) const { return GIVES_DBIAS || block - first_block < pinned ? block - first_block : pinned + stage; }
};

constexpr int OPERAND_ROW_BYTES = 2 * DIM;
constexpr int OPERAND_BYTES = BLOCK * OPERAND_ROW_BYTES;
constexpr int RESIDENT_OPERANDS = PASS == FORWARD ? 1 : GIVES_DQ ? 3 : 2;

// For each of a block's queries, eight bf16 terms. The first four add up to -LSE / scale, and the others to -delta.
// One more step of a product then subtracts them on the tensor cores.
struct Statistics {
  uint4 terms[BLOCK];
};

// Where a member's results go, from the first resident row on. The loader works these out for the consumers.
struct alignas(16) Targets {
  unsigned short *result, *dv;
  void* per_query;  // the forward's LSE, or the statistics
  int rows;         // how many of the resident rows exist
};
// Consumers read them at the end of a round, when they have long released its resident stage.
constexpr int TARGET_STAGES = 4;
static_assert(RESIDENT_STAGES < TARGET_STAGES || PASS == DBIAS);
constexpr bool LOADS_LSE = GIVES_DQ || GIVES_DBIAS;

// What teams that share a member hand to one another: see dq_dbias.cu.
template <int SHARING>
struct Handovers {
  float4 dq_sums[2][DIM / 8][128];
  u64 dq_added[2][SHARING], statistics_made[RESIDENT_STAGES];

  DEVICE void init() {
    UNROLL for (auto& stage : dq_added) UNROLL for (u64& barrier : stage) barrier_init(shared_address(&barrier), 4);
    UNROLL for (u64& barrier : statistics_made) barrier_init(shared_address(&barrier), 4);
  }
};

template <>
struct Handovers<1> {
  DEVICE void init() {}
};

struct Storage {
  char resident[RESIDENT_STAGES][MEMBERS][RESIDENT_OPERANDS][STRIPS][OPERAND_BYTES];
  char streamed[STREAMED_STAGES][TEAMS][2][OPERAND_BYTES];
  u32 constants[PASS == FORWARD ? 4 * OPERAND_ROW_BYTES : PASS == DKV ? 256 + 64 : 32];  // see init() in loader.cuh
  char slots[TABLE ? SLOTS : 1][STRIPS * KEY_TEAMS][TABLE ? TABLE_TILE_BYTES : 128];
  // These belong to the side that has the queries, and the bits to the side that has the keys.
  Statistics statistics[PASS == DKV ? STREAMED_STAGES * TEAMS : GIVES_DBIAS ? RESIDENT_STAGES * MEMBERS * STRIPS : 1];
  u32 last_zeros[PASS == DKV ? 256 : 4];
  float2 lse[LOADS_LSE ? RESIDENT_STAGES * MEMBERS * STRIPS * BLOCK : 2];  // each with its gradient
  Targets targets[TARGET_STAGES][MEMBERS];
  KeyBits key_bits[KEYS_RESIDENT ? RESIDENT_STAGES * TEAMS * STRIPS : STREAMED_STAGES * TEAMS];
  Handovers<KEY_TEAMS> handovers;
  RingBarriers<RESIDENT_STAGES> resident_barriers;
  RingBarriers<STREAMED_STAGES> streamed_barriers;
};
static_assert(sizeof(Storage) <= SHARED_BYTES);
