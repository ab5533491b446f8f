// The shared memory through which the GEMM's producer feeds its two consumer warpgroups.
//
// A stage holds STEP_BYTES of the depth of x and of the weights. A tile's first stage also
// describes the tile. A tile with no weight, and the end of the work, take one stage with no data.
#pragma once
#include "arch/mma/wgmma.h"
#include "arch/sm90.h"
#include "gemm/staging.h"

namespace sparge::gemm {

constexpr int CONSUMERS = 2, TILE_ROWS = CONSUMERS * MMA_ROWS, TILE_COLUMNS = 256, STAGES = 4;

template <class Config>
struct alignas(1024) Pipeline {
  // wgmma takes 16-bit weights with either axis contiguous. Threads copy all other layouts.
  static constexpr bool WEIGHTS_ARE_TRANSPOSED =
      Config::WEIGHT_ACCESS == ALONG_ROWS && !is_byte(Config::INPUT);
  static constexpr bool X_BY_TMA = Config::X_ACCESS == ALONG_DEPTH;
  static constexpr bool WEIGHTS_BY_TMA =
      Config::WEIGHT_ACCESS == ALONG_DEPTH || WEIGHTS_ARE_TRANSPOSED;
  static constexpr int PRODUCER_WARPS = X_BY_TMA && WEIGHTS_BY_TMA ? 1 : WARPGROUP / WAVE;
  static_assert(Config::CLUSTER == 1 || PRODUCER_WARPS == 1);

  Vec128 x[STAGES][TILE_ROWS * ROW_VECS], weights[STAGES][TILE_COLUMNS * ROW_VECS];
  Tile tiles[STAGES];
  StageBarriers stages[STAGES];

  DEVICE void init() {
    UNROLL_FOR (StageBarriers& stage : stages)
      stage.init(Config::CLUSTER * CONSUMERS * WARPGROUP / WAVE, PRODUCER_WARPS);
    fence_proxy_async();
  }

  // Each producer of a cluster writes into both workgroups' stages, so both must be told.
  DEVICE void release(int stage) {
    if constexpr (Config::CLUSTER == 1) return stages[stage].release();
    __syncwarp();
    if (lane_index() < Config::CLUSTER) stages[stage].empty.arrive_remote(lane_index());
  }
};

}  // namespace sparge::gemm
