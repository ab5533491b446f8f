// A few rows against every key: the softmax within each K block. Mirrors host_ref/budget/blocks.py.
#pragma once
#include "select/budget/products.h"
#include "attention/block_info.h"

namespace sparge {

constexpr int BLKK = STAGED_ROWS;

// One row against one K block. Logits and logarithms are in base 2.
struct BlockWeights {
  float weights[OWN_COLUMNS];  // This lane's share. The block's greatest is 1.
  float inverse_mass;          // Of the weights
  float log_mass, mean_logit;
  float keys;  // Those that are kept, and at least 1
};

// A row sees the kept keys from `first` to `last`.
struct KeyRange {
  int first, last;
};

// A workgroup's share of a sweep: some of one head's rows, and some of its K blocks.
template <class Config>
class Sweep {
 public:
  using Rows = HeldRows<Config>;
  using Results = BlockWeights[Rows::OWN];

  // The rows are a head's samples, in whole workgroups, and then its mean queries.
  DEVICE Sweep(const BudgetParams& p, int samples) : p_(p) {
    const Geometry& g = p.geometry;
    const u32 blocks_in_part = p.blocks_per_split, parts = ceil_div(g.nk, blocks_in_part);
    const u32 groups = ceil_div(samples + g.nq, Rows::IN_GROUP);
    first_row_ = group_index() % groups * Rows::IN_GROUP;
    has_samples = first_row_ < samples;
    if (!has_samples) first_row_ -= samples;
    first_block_ = group_index() / groups % parts * blocks_in_part;
    end_block_ = lesser(first_block_ + p.blocks_per_split, g.nk);
    batch_head = group_index() / groups / parts;
    head = Row::at(g, batch_head * g.nq);
  }

  DEVICE int row(int own) const { return first_row_ + Rows::in_group(own); }
  DEVICE int first_row_of_group() const { return first_row_; }

  // Calls `finish(block, results)` for the blocks in `sight`, and for any holes between them. Any
  // `others` load and store their part of a block in time for that.
  template <class AddressOf, class RangeOf, class Finish, class... Others>
  DEVICE void run(AddressOf address_of_own, RangeOf range_of_own, const BlockInfo& sight, Finish finish,
                  Others... others) const {
    const Geometry& g = p_.geometry;
    const int own_block = first_block_ + lane_index(), dim = p_.sides[1].dim;
    const LaneMask visible = ballot(own_block < end_block_ && sight.sees(g, own_block));
    if (!visible) return;
    const int first = first_block_ + highest_lane(visible & -visible);
    const int end = first_block_ + highest_lane(visible) + 1;
    const u16* const keys = token_address(p_.sides[1].copy, head.batch, head.kv_head(g), 0);
    StagedRows<Config::DIM> staged;
    const auto load_keys = [&](int block) {
      const u16* const start = keys + i64(lesser(block, end - 1)) * BLKK * dim;
      // Offsets that were kept between blocks would spill on RDNA.
      staged.load([&](int key) { return start + opaque(key) * dim; }, dim);
    };
    load_keys(first);
    // A positive factor keeps the order of the products, and a mask's minus infinity.
    const Rows rows(address_of_own, dim, p_.scale < 0);
    const float scale = p_.softcap > 0 ? p_.softcap : magnitude(p_.scale);
    const float to_logit = max_number(scale * LOG2_E, 0x1p-126f);
    KeyRange of_all = {0, g.sk};
    UNROLL for (int own = 0; own < Rows::OWN; ++own) {
      const KeyRange range = range_of_own(own);
      of_all = {greater(of_all.first, range.first), lesser(of_all.last, range.last)};
    }
    const KeptTokens seen_by_all = sight.kept.between(uniform(reduce<Max>(of_all.first)),
                                                      uniform(reduce<Min>(of_all.last)) + 1);
    staged.publish();
    load_keys(first + 1);
    (others.load(first), ...);

    // Storing waits for all earlier results to land, so it comes as long after them as it can.
    for (int block = first; block < end; ++block) {
      typename Rows::Products products;
      rows.multiply_with_staged(products);
      staged.store(others...);
      load_keys(block + 2);
      (others.load(lesser(block + 1, end - 1)), ...);
      group_barrier();  // After the loads, or the compiler would put them off.

      // Hidden keys are zeros, so they add nothing to the mean.
      const u64 kept = sight.kept.from(block * BLKK);
      const float count = greater(count_bits(kept), 1);
      float means[Rows::OWN];
      UNROLL for (int own = 0; own < Rows::OWN; ++own)
        means[own] = combine<Sum>(products[own]) * fast_reciprocal(count);
      if (p_.softcap > 0) {
        cap(means);
        UNROLL for (auto& of_row : products) cap(of_row);
      }
      if (~seen_by_all.from(block * BLKK)) {
        UNROLL for (int own = 0; own < Rows::OWN; ++own) {
          const KeyRange range = range_of_own(own);
          const int start = block * BLKK;
          mask(products[own], kept & bits_between(range.first - start, range.last + 1 - start));
        }
      }
      Results results;
      UNROLL for (int own = 0; own < Rows::OWN; ++own) {
        results[own].keys = count;
        results[own].mean_logit = means[own] * to_logit;
        weigh(results[own], products[own], to_logit);
      }
      finish(block, results);
    }
  }

  bool has_samples;
  int batch_head;
  Row head;  // Its first row

 private:
  template <class Op>
  DEVICE static float combine(const float (&row)[OWN_COLUMNS]) {
    float all = row[0];
    UNROLL for (int i = 1; i < OWN_COLUMNS; ++i) all = Op{}(all, row[i]);
    return across_quarters<Op>(all);
  }

  template <int N>
  DEVICE void cap(float (&products)[N]) const {
    const float to_cap = magnitude(p_.scale) * fast_reciprocal(p_.softcap);
    UNROLL for (float& x : products) x = fast_tanh(x * to_cap);
  }

  DEVICE static void mask(float (&products)[OWN_COLUMNS], u64 seen) {
    UNROLL for (int i = 0; i < OWN_COLUMNS; ++i) {
      const u32 half = seen >> own_column(0) >> column_offset(i) / 32 * 32;
      if (!(half & 1u << column_offset(i) % 32)) products[i] = minus_infinity();
    }
  }

  DEVICE static void weigh(BlockWeights& result, const float (&products)[OWN_COLUMNS],
                           float to_logit) {
    const float top = max_number(combine<Top>(products) * to_logit, LOWEST_FLOAT);
    UNROLL for (int i = 0; i < OWN_COLUMNS; ++i)
      result.weights[i] = fast_exp2(fused_multiply_add(products[i], to_logit, -top));
    const float mass = combine<Sum>(result.weights);
    result.inverse_mass = mass == 0 ? 0 : fast_reciprocal(mass);
    result.log_mass = top + fast_log2(mass);
  }

  const BudgetParams& p_;
  int first_row_, first_block_, end_block_;
};

// One wave finds the logarithm of the whole mass of the blocks in `sight`.
template <class Score>
DEVICE float log_total(const Geometry& g, const Score* scores, const BlockInfo& sight) {
  constexpr int IN_FLIGHT = 8;
  float top = LOWEST_FLOAT, mass = 0;
  const int first = sight.first_block + lane_index();
  for (int start = first; start < sight.end_block; start += IN_FLIGHT * WAVE) {
    float log_masses[IN_FLIGHT], new_top = top;
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
      log_masses[i] = scores[lesser(start + i * WAVE, sight.end_block - 1)].log_mass;
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      if (!sight.sees(g, start + i * WAVE)) log_masses[i] = minus_infinity();
      new_top = max_number(new_top, log_masses[i]);
    }
    mass *= fast_exp2(top - new_top);
    UNROLL for (float log_mass : log_masses) mass += fast_exp2(log_mass - new_top);
    top = new_top;
  }
  const float highest = reduce<Max>(top);
  return highest + fast_log2(reduce<Sum>(mass * fast_exp2(top - highest)));
}

}  // namespace sparge
