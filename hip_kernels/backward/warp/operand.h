// A streamed operand, as the tiles of the forward pass take it.
#pragma once
#include "backward/tiles.h"

namespace sparge {

template <class Config, int OPERAND>
struct StreamedOperand : Config {
  static constexpr int QK_DIM = OPERAND ? Config::V_DIM : Config::QK_DIM, V_DIM = QK_DIM;
  static constexpr int TILE_KEYS = Config::COLUMNS, WAVE_QUERIES = Config::WAVE_ROWS;

  DEVICE static HeadRows head(const BackwardParams& p, const BackwardTile& tile) {
    constexpr bool OF_KEYS = !Config::OWNS_KEYS;
    const Sequence sequence = sequence_of<Config::MASKED>(p.geometry, tile.batch);
    const Tensor& x = p.streamed[OPERAND];
    return {token_address(x, tile.batch, tile.head<OF_KEYS>(), 0,
                          OF_KEYS ? sequence.k_start : sequence.q_start),
            u32(x.token_stride), p.dims[OPERAND]};
  }

  DEVICE static int first_token(const BackwardTile& tile) {
    return tile.first<!Config::OWNS_KEYS>();
  }
};

}  // namespace sparge
