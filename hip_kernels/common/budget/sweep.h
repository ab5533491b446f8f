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

  // Calls `finish(block, results)` for each of the `visible` blocks. Any `others` load and store
  // their part of a block together with its keys.
  template <class AddressOf, class LastKey, class Finish, class... Others>
  DEVICE void run(AddressOf address_of_own, LastKey last_key_of_own, int visible, Finish finish,
                  Others... others) const {
    const int end = lesser(end_block_, visible), dim = p_.sides[1].dim;
    if (first_block_ >= end) return;
    const u16* const keys =
        token_address(p_.sides[1].copy, head.batch, head.kv_head(p_.geometry), 0);
    StagedRows<Config::DIM> staged;
    const auto load = [&](int block) {
      const u16* const first = keys + i64(block) * BLKK * dim;
      staged.load([&](int key) { return first + key * dim; }, dim);
      (others.load(block), ...);
    };
    load(first_block_);
    // A positive factor keeps the order of the products, and a mask's minus infinity.
    const Rows rows(address_of_own, dim, p_.scale < 0);
    const float to_logit = max_number(magnitude(p_.scale) * LOG2_E, 0x1p-126f);
    int last_keys[Rows::OWN], seen_by_all = p_.geometry.sk;
    UNROLL for (int own = 0; own < Rows::OWN; ++own) {
      last_keys[own] = last_key_of_own(own);
      seen_by_all = lesser(seen_by_all, last_keys[own] + 1);
    }
    seen_by_all = uniform(reduce<Min>(seen_by_all));

    for (int block = first_block_; block < end; ++block) {
      staged.publish(others...);
      if (block + 1 < end) load(block + 1);
      typename Rows::Products products;
      rows.multiply_with_staged(products);

      // Keys past the end are zeros, so they add nothing to the mean.
      const float to_mean = to_logit * fast_reciprocal(keys_in_block(p_.geometry, block));
      Results results;
      UNROLL for (int own = 0; own < Rows::OWN; ++own)
        results[own].mean_logit = combine<Sum>(products[own]) * to_mean;
      if ((block + 1) * BLKK > seen_by_all) {
        UNROLL for (int own = 0; own < Rows::OWN; ++own)
          mask(products[own], last_keys[own] - block * BLKK);
      }
      UNROLL for (int own = 0; own < Rows::OWN; ++own) weigh(results[own], products[own], to_logit);
      finish(block, results);
    }
  }

  int batch_head;
  Row head;  // Its first row

 private:
  struct Top {
    DEVICE float operator()(float a, float b) const { return max_number(a, b); }
  };

  template <class Op>
  DEVICE static float combine(const float (&row)[OWN_COLUMNS]) {
    float all = row[0];
    UNROLL for (int i = 1; i < OWN_COLUMNS; ++i) all = Op{}(all, row[i]);
    return across_quarters<Op>(all);
  }

  // Only the constant part of a column stays on the left, so each test is one instruction.
  DEVICE static void mask(float (&products)[OWN_COLUMNS], int last_column) {
    UNROLL for (int i = 0; i < OWN_COLUMNS; ++i)
      if (column_offset(i) > last_column - own_column(0)) products[i] = minus_infinity();
  }

  DEVICE static void weigh(BlockWeights& result, const float (&products)[OWN_COLUMNS],
                           float to_logit) {
    const float top = max_number(combine<Top>(products) * to_logit, -0x1.fffffep127f);
    UNROLL for (int i = 0; i < OWN_COLUMNS; ++i)
      result.weights[i] = fast_exp2(fused_multiply_add(products[i], to_logit, -top));
    const float mass = combine<Sum>(result.weights);
    result.inverse_mass = mass == 0 ? 0 : fast_reciprocal(mass);
    result.log_mass = top + fast_log2(mass);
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
