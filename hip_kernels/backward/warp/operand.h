// A streamed operand, as the tiles of the forward pass take it.
#pragma once
#include "backward/tiles.h"

namespace sparge {

template <class Config, int OPERAND>
struct StreamedOperand : Config {
  static constexpr int QK_DIM = OPERAND ? Config::V_DIM : Config::QK_DIM, V_DIM = QK_DIM;
  static constexpr int TILE_KEYS = Config::COLUMNS, WAVE_QUERIES = Config::WAVE_ROWS;

  // All tiles of a walk lie in one sequence, and on the query side in one head.
  DEVICE StreamedOperand(const BackwardParams& p, const BackwardTile& tile) {
    const Sequence sequence = sequence_of<Config::MASKED>(p.geometry, tile.batch);
    const Tensor& x = p.streamed[OPERAND];
    const u16* const first = Config::OWNS_KEYS
                                 ? token_address(x, tile.batch, 0, 0, sequence.q_start)
                                 : token_address(x, tile.batch, tile.kv_head, 0, sequence.k_start);
    rows_ = {first, u32(x.token_stride), p.dims[OPERAND]};
    head_stride_ = Config::OWNS_KEYS ? x.head_stride : 0;
  }

  DEVICE HeadRows head(const BackwardTile& tile) const {
    return {rows_.first + u32(tile.q_head) * head_stride_, rows_.stride, rows_.columns};
  }

  DEVICE static int first_token(const BackwardTile& tile) {
    return tile.first<!Config::OWNS_KEYS>();
  }

 private:
  HeadRows rows_;
  i64 head_stride_;
};

}  // namespace sparge
