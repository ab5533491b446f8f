// SpargeAttn's second stage: skip a tile's PV if row_max - tile_max >= pvthreshd for all queries.
#pragma once
#include "attention/block_info.h"
#include "attention/params.h"
#include "attention/softmax.h"

namespace sparge {

template <class Config, class Layout>
class PvSkip {
 public:
  // `scale` is the one that the softmax applies later.
  DEVICE void begin_q_block(const AttentionParams& p, int index, float scale) {
    if constexpr (Config::HAS_PVTHRESHD) {
      const Geometry& g = p.geometry;
      const QBlock q_block = QBlock::at(g, index);
      const int queries = sequence_of<Config::MASKED>(g, q_block.batch).sq - q_block.first_query(g);
      margin_ = float(value_at(p.pvthreshd, q_block.head)) * LN_2 * fast_reciprocal(scale);
      UNROLL_FOR (int r = 0; r < Layout::ROWS; ++r)  // Queries past the end never need PV.
        row_max_[r] = Layout::query(r) < queries ? LOWEST_FLOAT : -minus_infinity();
    }
  }

  // For this thread's queries. An infinite or NaN threshold skips nothing.
  template <int N>
  DEVICE bool needs_pv(const float (&scores)[N]) {
    float tile_max[Layout::ROWS];
    thread_row_max<Layout>(scores, tile_max);
    return max_needs_pv(tile_max);
  }

  DEVICE bool max_needs_pv(const float (&tile_max)[Layout::ROWS]) {
    bool any = false;
    UNROLL_FOR (int r = 0; r < Layout::ROWS; ++r) {
      any |= !(tile_max[r] - row_max_[r] + margin_ <= 0);
      row_max_[r] = Layout::template reduce_row<FMax>(fmax(tile_max[r], row_max_[r]));
    }
    return any;
  }

 private:
  float margin_, row_max_[Layout::ROWS];
};

}  // namespace sparge
