// The ring through which a segment GEMM's producer feeds its two consumer warpgroups.
//
// A slot has one step of the depth of x and of the weights. A tile's first slot also says what the
// tile is. A tile with no weight, and the end of the work, take one slot with no data.
#pragma once
#include "gemm/staging.h"
#include "arch/sm90/ring.h"
#include "arch/mma/wgmma.h"

namespace sparge::gemm {

constexpr int CONSUMERS = 2, TILE_ROWS = CONSUMERS * MMA_ROWS, TILE_COLUMNS = 256, SLOTS = 4;

template <class Config>
struct alignas(1024) Pipeline {
  // wgmma takes 16-bit weights with either axis contiguous. The rest must pass through threads.
  static constexpr bool WEIGHTS_ARE_TRANSPOSED =
      Config::WEIGHT_ACCESS == ALONG_ROWS && !is_byte(Config::INPUT);
  static constexpr bool X_BY_TMA = Config::X_ACCESS == ALONG_DEPTH;
  static constexpr bool WEIGHTS_BY_TMA =
      Config::WEIGHT_ACCESS == ALONG_DEPTH || WEIGHTS_ARE_TRANSPOSED;
  static constexpr int PRODUCER_WARPS = X_BY_TMA && WEIGHTS_BY_TMA ? 1 : WARPGROUP / WAVE;
  static_assert(Config::CLUSTER == 1 || PRODUCER_WARPS == 1);

  Vec128 x[SLOTS][TILE_ROWS * ROW_CHUNKS], weights[SLOTS][TILE_COLUMNS * ROW_CHUNKS];
  Tile tiles[SLOTS];
  Handover slots[SLOTS];

  DEVICE void init() {
    UNROLL for (Handover& slot : slots)
      slot.init(Config::CLUSTER * CONSUMERS * WARPGROUP / WAVE, PRODUCER_WARPS);
    fence_for_async_reads();
  }

  // Each producer of a cluster writes into both workgroups' slots.
  DEVICE void release(int slot) {
    if constexpr (Config::CLUSTER == 1) return slots[slot].release();
    __syncwarp();
    if (lane_index() < Config::CLUSTER) slots[slot].released.arrive_in(lane_index());
  }
};

}  // namespace sparge::gemm
