// The shared memory through which the producer warp feeds the consumer warpgroups.
//
// K and V tiles share one ring of slots, in the order of their use: K0, K1, V0, K2, V1, and so on,
// straight across the ends of rows. A K slot also says what its tile is, so the consumers know
// nothing of the LUT or the queue.
#pragma once
#include "attention/tiles.h"
#include "arch/sm90/ring.h"
#include "arch/mma/wgmma.h"

namespace sparge {

template <class Config>
struct alignas(1024) Pipeline {
  static constexpr bool QUANTIZED = is_byte(Config::QK_ELEMENT);
  static constexpr int KEYS = Config::TILE_KEYS, SPANS = KEYS / SPAN, BYTES = QUANTIZED ? 1 : 2;
  static constexpr int QUERIES = Config::WARPGROUPS * MMA_ROWS;
  static constexpr int SLOT_DIM = Config::QK_DIM > Config::V_DIM ? Config::QK_DIM : Config::V_DIM;

  template <int ROWS>
  using Matrix = Either<QUANTIZED, CellMatrix<Config::QK_DIM>, SharedMatrix<ROWS>>;

  u8 q_data[QUERIES * Config::QK_DIM * BYTES];
  u8 slot_data[Config::STAGES][KEYS * SLOT_DIM * BYTES];
  u16 log_weights[Config::STAGES][Config::BLOCK_MEANS ? KEYS : VEC_ELEMENTS];  // For OF_MEANS
  float key_scales[Config::STAGES][QUANTIZED ? SPANS * SCALES_IN_SPAN : 4];
  TileOf<Config> tiles[Config::STAGES];
  Handover slots[Config::STAGES], q;
  Barrier to_scrub;  // For a V that the producer must see first
  Work q_work;       // What q_data belongs to

  DEVICE Matrix<QUERIES> q_matrix() const { return {shared_address(q_data)}; }
  DEVICE Matrix<KEYS> matrix(int slot) const { return {shared_address(slot_data[slot])}; }

  DEVICE void init() {
    constexpr int CONSUMER_WARPS = Config::WARPGROUPS * WARPGROUP / WAVE;
    UNROLL for (Handover& slot : slots) slot.init(CONSUMER_WARPS);
    q.init(CONSUMER_WARPS);
    to_scrub.init(1);
    fence_for_async_reads();
  }
};

}  // namespace sparge
