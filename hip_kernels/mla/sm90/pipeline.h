// The shared memory through which MLA's warpgroups communicate.
//
// The producer sends a split's queries, and then its key tiles, through two rings. One holds halves
// of the first V_DIM columns, since three whole tiles would not fit. The other holds a TileInfo and
// any further columns, which are RoPE. With an FP8 cache, each PV warpgroup first dequantizes one
// half. The QK warpgroup computes P and stores it in the place of the RoPE. Each PV warpgroup
// multiplies P by its half, and releases that half. When the producer acquires a tile's first half,
// both have finished the third tile before it, so the RoPE ring needs no empty barriers.
#pragma once
#include "arch/mma/wgmma.h"
#include "arch/sm90.h"
#include "mla/scheduler.h"

namespace sparge::mla {

using Matrix = SwizzledMatrix<TILE_KEYS>;
constexpr int HALVES = 2, HALF = V_DIM / HALVES, ROPE_DIM = 64, HALF_STAGES = 5, ROPE_STAGES = 3;
constexpr int WARPS = WARPGROUP / WAVE, WARP_ROWS = MMA_ROWS / WARPS;
static_assert(GROUP_ROWS == MMA_ROWS && TILE_KEYS == MMA_ROWS);

enum TileEnd { NOT_LAST, ENDS_SPLIT, ENDS_PARTITION };

struct alignas(16) TilePlace {
  int causal_end;  // See KeyList
  TileEnd ends;
  int sequence, slot;
};

struct TileInfo {
  TilePlace place;
  Vec128 scales[TILE_KEYS];  // Those of each FP8 token
  u16 valid[WARPS];          // A bit for each key
  // For each pair of rows: the rescaling of the output for this tile, and its final factor
  Float2 corrections[GROUP_ROWS / 2], out_scales[GROUP_ROWS / 2];
  Float2 stats[HALVES][GROUP_ROWS / 2];  // The LSE and the largest logit, after a split's last tile
  Mbarrier dequantized[HALVES], p_ready[HALVES];

  DEVICE u64 valid_bits() const { return *reinterpret_cast<const u64*>(valid); }
};

struct alignas(1024) Pipeline {
  u16 half_data[HALF_STAGES][TILE_KEYS * HALF];
  u16 rope_data[ROPE_STAGES][TILE_KEYS * ROPE_DIM];
  u16 q_data[GROUP_ROWS * HALF];  // The columns of Q that are not in registers
  TileInfo info[ROPE_STAGES];
  StageBarriers halves[HALF_STAGES];
  RowGroup rows;

  DEVICE Matrix half(int stage) const { return {shared_address(half_data[stage])}; }
  DEVICE Matrix rope(int stage) const { return {shared_address(rope_data[stage])}; }
  DEVICE Matrix q() const { return {shared_address(q_data)}; }

  DEVICE void init(const RowGroup& row_group) {
    UNROLL_FOR (StageBarriers& stage : halves) stage.init(WARPS, WARPGROUP + WARPS);
    UNROLL_FOR (TileInfo& stage : info) {
      UNROLL_FOR (Mbarrier& dequantized : stage.dequantized) dequantized.init(WARPGROUP);
      UNROLL_FOR (Mbarrier& p_ready : stage.p_ready) p_ready.init(WARPS);
    }
    rows = row_group;
  }
};

// All warpgroups hold the same rows, so rows are counted within the warpgroup.
struct Layout : AccumulatorLayout {
  DEVICE static int first_row() { return thread_index() % WARPGROUP / WAVE * WARP_ROWS; }
  DEVICE static int query(int row) { return first_row() + row * 8 + lane_index() / LANES_IN_ROW; }
  DEVICE static int pair_of_rows() { return thread_index() % WARPGROUP / LANES_IN_ROW; }
};

}  // namespace sparge::mla
