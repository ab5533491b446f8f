// The wgmma that adds a tile's log weights to S. See attention/weight_product.h.
//
// It reads the weights in place, as a transposed b whose core matrices start 16 bytes apart. One
// row of each then has the weights of its own 8 keys. The other rows reach into a neighbouring
// stage's weights, which are finite at all times.
#pragma once
#include "attention/sm90/pipeline.h"
#include "attention/weight_product.h"

namespace sparge {

template <class Config>
class WeightOperands {
 public:
  DEVICE WeightOperands(const Pipeline<Config>& pipeline, int stage, float scale) {
    if constexpr (WEIGHS_BY_PRODUCT<Config>) {
      const u32 row = stage ? CORE_ROWS - 1 : 0;  // So all rows lie within `log_weights`.
      is_weighted_ = any_lane(pipeline.tiles[stage].flags & WEIGHTED_TILE);
      const bool has_row = AccumulatorLayout::first_column() == (row & ~1);
      const u32 factor = has_row ? weight_factor(scale) : 0;
      [[maybe_unused]] const u32 first = (factor & 0xffff) << row % 2 * 16,
                                 second = factor >> 16 << row % 2 * 16;
      a_ = {first, first, second, second};
      UNROLL_FOR (u32& pair : a_.pairs) pair = opaque(pair);
      // With a stride of 0 along the depth, both halves of a meet the same rows.
      b_ = u64(1) << 32 | shared_address(pipeline.log_weights[stage]) / VEC_BYTES - row;
    }
  }

  template <class RawScores>
  DEVICE void issue(RawScores& raw) const {
    if constexpr (WEIGHS_BY_PRODUCT<Config>)
      if (is_weighted_) Wgmma<Element::F16, Config::TILE_KEYS, true, true>::run(raw, a_, b_);
  }

 private:
  Fragment a_;
  u64 b_;
  bool is_weighted_;
};

}  // namespace sparge
