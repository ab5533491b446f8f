// The shared memory through which the backward pass's producer feeds the consumer warpgroups.
//
// A stage has both streamed operands of one tile, and describes it. One with LAST_TILE has no
// operands, and names the work that it ends.
#pragma once
#include "arch/copy/tma.h"
#include "arch/mma/wgmma.h"
#include "backward/tiles.h"

namespace sparge {

template <class Config>
struct alignas(1024) BackwardPipeline {
  static constexpr int ROWS = Config::ROWS, STAGES = Config::STAGES;
  static constexpr int WIDTH = Config::QK_DIM + Config::V_DIM;
  static_assert(Config::COLUMNS == SPAN);

  // The two operands lie side by side, as one matrix of WIDTH columns.
  u16 own_data[ROWS * WIDTH];
  u16 stage_data[STAGES][SPAN * WIDTH];
  // The LSE and delta: on the key side for each stage, and otherwise for the own block
  float stats[Config::OWNS_KEYS ? STAGES : 1][2][Config::OWNS_KEYS ? SPAN : ROWS];
  BackwardTile tiles[STAGES];
  BackwardWork ended[STAGES];
  StageBarriers stages[STAGES], own;
  Mbarrier arrived;  // For a tile whose holes the producer must zero first

  DEVICE SwizzledMatrix<ROWS> own_matrix() const { return {shared_address(own_data)}; }
  DEVICE SwizzledMatrix<SPAN> streamed(int stage) const {
    return {shared_address(stage_data[stage])};
  }

  DEVICE void init() {
    constexpr int CONSUMER_WARPS = ROWS / MMA_ROWS * WARPGROUP / WAVE;
    UNROLL_FOR (StageBarriers& stage : stages) stage.init(CONSUMER_WARPS);
    own.init(CONSUMER_WARPS);
    arrived.init(1);
    fence_proxy_async();
  }
};

}  // namespace sparge
