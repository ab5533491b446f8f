// The shared memory through which the producer warp feeds the consumer warpgroups.
//
// K and V tiles share one ring of stages, in the order of their use: K0, K1, V0, K2, V1, and so on,
// across Q blocks. A K stage also describes its tile, so consumers read neither LUT nor queue.
#pragma once
#include "arch/mma/wgmma.h"
#include "arch/sm90.h"
#include "attention/tiles.h"

namespace sparge {

template <class Config>
struct alignas(1024) Pipeline {
  static constexpr bool QUANTIZED = is_byte(Config::QK_ELEMENT);
  static constexpr int KEYS = Config::TILE_KEYS, SPANS = KEYS / SPAN, BYTES = QUANTIZED ? 1 : 2;
  static constexpr int QUERIES = Config::WARPGROUPS * MMA_ROWS;
  static constexpr int STAGE_DIM = max(Config::QK_DIM, Config::V_DIM);

  template <int ROWS>
  using Matrix = conditional_t<QUANTIZED, ByteMatrix<Config::QK_DIM>, SwizzledMatrix<ROWS>>;

  u8 q_data[QUERIES * Config::QK_DIM * BYTES];
  u8 stage_data[Config::STAGES][KEYS * STAGE_DIM * BYTES];
  u16 log_weights[Config::STAGES][Config::BLOCK_MEANS ? KEYS : VEC_ELEMENTS];  // For MEANS_TILE
  float key_scales[Config::STAGES][QUANTIZED ? SPANS * SCALES_IN_SPAN : 4];
  TileOf<Config> tiles[Config::STAGES];
  StageBarriers stages[Config::STAGES], q;
  Mbarrier v_arrived;  // For a V tile whose masked rows the producer must zero first
  Work q_work;         // The owner of q_data

  DEVICE Matrix<QUERIES> q_matrix() const { return {shared_address(q_data)}; }
  DEVICE Matrix<KEYS> matrix(int stage) const { return {shared_address(stage_data[stage])}; }

  DEVICE void init() {
    constexpr int CONSUMER_WARPS = Config::WARPGROUPS * WARPGROUP / WAVE;
    UNROLL_FOR (StageBarriers& stage : stages) stage.init(CONSUMER_WARPS);
    q.init(CONSUMER_WARPS);
    v_arrived.init(1);
    fence_proxy_async();
  }
};

}  // namespace sparge
