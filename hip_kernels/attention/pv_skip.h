// SpargeAttn's second stage: a tile whose scores all lie far below the running maximum is dropped.
#pragma once
#include "attention/block_info.h"
#include "attention/softmax.h"

namespace sparge {

template <class Config, class Layout>
class TileJudge {
 public:
  // The softmax has yet to apply `scale`.
  DEVICE void open_row(const AttentionParams& p, int index, float scale) {
    if constexpr (Config::HAS_PVTHRESHD) {
      const Geometry& g = p.geometry;
      const Row row = Row::at(g, index);
      const int queries = sequence_of<Config::MASKED>(g, row.batch).sq - row.first_query(g);
      margin_ = float(value_at(p.pvthreshd, row.head)) * LN_2 * fast_reciprocal(scale);
      UNROLL for (int r = 0; r < Layout::ROWS; ++r)  // Nothing matters to a query past the end.
        peak_[r] = Layout::query(r) < queries ? LOWEST_FLOAT : -minus_infinity();
    }
  }

  // For this thread's queries. A threshold that is infinite or NaN drops nothing.
  template <int N>
  DEVICE bool matters(const float (&scores)[N]) {
    float top[Layout::ROWS];
    find_own_maxima<Layout>(scores, top);
    return maxima_matter(top);
  }

  DEVICE bool maxima_matter(const float (&top)[Layout::ROWS]) {
    bool any = false;
    UNROLL for (int r = 0; r < Layout::ROWS; ++r) {
      any |= !(top[r] - peak_[r] + margin_ <= 0);
      peak_[r] = Layout::template across_row<Top>(max_number(top[r], peak_[r]));
    }
    return any;
  }

 private:
  float margin_, peak_[Layout::ROWS];
};

}  // namespace sparge
