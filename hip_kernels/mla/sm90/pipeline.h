// The shared memory through which MLA's warpgroups pass their work on.
//
// A piece's queries, and then its tiles of keys, go round two rings. One has the halves of their
// latents, since three whole ones would not fit. The other has their RoPE and their notes. The
// gatherer fills them. The scorer multiplies a tile, and puts the weights in the place of its RoPE,
// which has then served. Each summer adds one half of the weighted values, and releases it. By the
// time that the gatherer has a tile's first half, both summers have left the tile three before it,
// so the second ring needs no release.
#pragma once
#include "mla/work.h"
#include "arch/sm90/ring.h"
#include "arch/mma/wgmma.h"

namespace sparge::mla {

using Matrix = SharedMatrix<TILE_KEYS>;
constexpr int HALVES = 2, HALF = V_DIM / HALVES, HALF_SLOTS = 5, ROPE_SLOTS = 3;
constexpr int WARPS = WARPGROUP / WAVE, WARP_ROWS = MMA_ROWS / WARPS;
static_assert(GROUP_ROWS == MMA_ROWS && TILE_KEYS == MMA_ROWS);

enum Ending { NOTHING, PIECE, PARTITION };

struct alignas(16) Notes {
  u16 found[WARPS];  // A bit for each key
  int room;          // See KeyList
  Ending ends;
  int sequence, slot;
  // For the two rows of each four lanes: the factor of the output so far, and that of the whole
  Vector<float, 2> corrections[GROUP_ROWS / 2], shares[GROUP_ROWS / 2];
  Barrier weighed[HALVES];

  DEVICE u64 all_found() const { return *reinterpret_cast<const u64*>(found); }
};

struct alignas(1024) Pipeline {
  u16 half_data[HALF_SLOTS][TILE_KEYS * HALF];
  u16 rope_data[ROPE_SLOTS][TILE_KEYS * ROPE_DIM];
  u16 q_data[GROUP_ROWS * (HALF + ROPE_DIM)];  // What the scorer's registers do not hold
  Notes notes[ROPE_SLOTS];
  Handover halves[HALF_SLOTS];
  RowGroup rows;

  DEVICE Matrix half(int slot) const { return {shared_address(half_data[slot])}; }
  DEVICE Matrix rope(int slot) const { return {shared_address(rope_data[slot])}; }
  DEVICE Matrix q() const { return {shared_address(q_data)}; }

  DEVICE void init(const RowGroup& own_rows) {
    UNROLL for (Handover& slot : halves) slot.init(WARPS, WARPGROUP + WARPS);
    UNROLL for (Notes& slot : notes)
      UNROLL for (Barrier& weighed : slot.weighed) weighed.init(WARPS);
    rows = own_rows;
  }
};

// Every warpgroup has the same rows, so each warp counts from its own warpgroup's first.
struct Layout : AccumulatorLayout {
  DEVICE static int first_row() { return thread_index() % WARPGROUP / WAVE * WARP_ROWS; }
  DEVICE static int query(int row) { return first_row() + row * 8 + lane_index() / LANES_IN_ROW; }
  DEVICE static int pair_of_rows() { return thread_index() % WARPGROUP / LANES_IN_ROW; }
};

}  // namespace sparge::mla
