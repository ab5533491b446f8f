// A few rows against every key: the softmax within each K block. Mirrors host_ref/budget/blocks.py.
#pragma once
#include "common/budget/products.h"
#include "common/geometry.h"

namespace sparge {

constexpr int BLKK = STAGED_ROWS;

DEVICE int keys_in_block(const Geometry& g, int block) { return lesser(BLKK, g.sk - block * BLKK); }

// One row against one K block. Logits and logarithms are in base 2.
struct BlockWeights {
  float weights[OWN_COLUMNS];  // This lane's share. The block's greatest is 1.
  float inverse_mass;          // Of the weights
  float log_mass, mean_logit;
};

// A workgroup's share of a sweep: some of one head's rows, and some of its K blocks.
template <class Config>
class Sweep {
 public:
  using Rows = HeldRows<Config>;
  using Results = BlockWeights[Rows::OWN];

  DEVICE Sweep(const BudgetParams& p, int rows, int blocks_in_part) : p_(p) {
    const Geometry& g = p.geometry;
    const u32 groups = ceil_div(rows, Rows::IN_GROUP), parts = ceil_div(g.nk, blocks_in_part);
    first_row_ = group_index() % groups * Rows::IN_GROUP;
    first_block_ = group_index() / groups % parts * blocks_in_part;
    end_block_ = lesser(first_block_ + blocks_in_part, g.nk);
    batch_head = group_index() / groups / parts;
    head = Row::at(g, batch_head * g.nq);
  }

  DEVICE int row(int own) const { return first_row_ + Rows::in_group(own); }
  DEVICE int last_row_of_group() const { return first_row_ + Rows::IN_GROUP - 1; }

  // Calls `prepare(block)` before each of the `visible` blocks, and `finish(block, results)` after.
  template <class AddressOf, class LastKey, class Prepare, class Finish>
  DEVICE void run(AddressOf address_of_own, LastKey last_key_of_own, int visible, Prepare prepare,
                  Finish finish) const {
    const int end = lesser(end_block_, visible), dim = p_.sides[1].dim;
    if (first_block_ >= end) return;
    const u16* const keys = token_address(p_.sides[1].copy, head.batch, head.kv_head(p_.geometry), 0);
    StagedRows<Config::DIM> staged;
    const auto load = [&](int block) {
      const u16* const first = keys + i64(block) * BLKK * dim;
      staged.load([&](int key) { return first + key * dim; }, dim);
    };
    load(first_block_);
    const Rows rows(address_of_own, dim);

    for (int block = first_block_; block < end; ++block) {
      staged.publish();
      prepare(block);
      if (block + 1 < end) load(block + 1);
      typename Rows::Products products;
      rows.multiply_with_staged(products);
      const float share = fast_reciprocal(keys_in_block(p_.geometry, block));
      Results results;
      UNROLL for (int own = 0; own < Rows::OWN; ++own)
        results[own] = weigh(products[own], last_key_of_own(own) - block * BLKK, share);
      finish(block, results);
    }
  }

  int batch_head;
  Row head;  // Its first row

 private:
  // Keys past the end are zeros, so they add nothing to the mean.
  DEVICE BlockWeights weigh(float (&logits)[OWN_COLUMNS], int last_key, float share) const {
    float sum = 0, top = -0x1.fffffep127f, mass = 0;
    UNROLL for (float& logit : logits) sum += logit *= p_.scale * LOG2_E;
    if (any_lane(last_key < BLKK - 1)) {
      UNROLL for (int i = 0; i < OWN_COLUMNS; ++i)
        if (own_column(i) > last_key) logits[i] = minus_infinity();
    }
    UNROLL for (float logit : logits) top = max_number(top, logit);
    top = across_quarters<Max>(top);
    BlockWeights result;
    UNROLL for (int i = 0; i < OWN_COLUMNS; ++i) mass += result.weights[i] = fast_exp2(logits[i] - top);
    mass = across_quarters<Sum>(mass);
    result.inverse_mass = fast_reciprocal(max_number(mass, 1));
    result.log_mass = top + fast_log2(mass);
    result.mean_logit = across_quarters<Sum>(sum) * share;
    return result;
  }

  const BudgetParams& p_;
  int first_row_, first_block_, end_block_;
};

// One wave finds the logarithm of the whole mass of `count` blocks.
template <class Score>
DEVICE float log_total(const Score* scores, int count) {
  float top = -0x1.fffffep127f, mass = 0;
  UNROLL_BY(4) for (int block = lane_index(); block < count; block += WAVE) {
    const float log_mass = scores[block].log_mass, new_top = max_number(top, log_mass);
    mass = mass * fast_exp2(top - new_top) + fast_exp2(log_mass - new_top);
    top = new_top;
  }
  const float highest = reduce<Max>(top);
  return highest + fast_log2(reduce<Sum>(mass * fast_exp2(top - highest)));
}

}  // namespace sparge
