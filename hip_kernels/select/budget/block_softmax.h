// The softmax within each K block, for a few queries. Mirrors host_ref/budget/blocks.py.
#pragma once
#include "select/budget/arrange.h"

namespace sparge {

constexpr int BLKK = STAGED_ROWS;

// One query against one K block. Logits and logarithms are in base 2.
struct BlockSoftmax {
  float p[LANE_COLUMNS];  // exp2(logit - max), for this lane's columns
  float inverse_sum;      // 1 / sum(p)
  float lse, mean_logit;
  float keys;  // The number of kept keys, and at least 1
};

// A query sees the kept keys from `first` to `last`.
struct KeyRange {
  int first, last;
  int query = -1;  // For the token mask, which hides nothing from a mean query
};

// One workgroup's loop over one split of a head's K blocks, for some of the head's queries.
template <class Config>
class KeyLoop {
 public:
  using Rows = RegisterRows<Config>;

  // The rows are a head's samples, in whole workgroups, and then its mean queries.
  DEVICE KeyLoop(const BudgetParams& p, int samples) : p_(p) {
    const Geometry& g = p.geometry;
    const u32 split_blocks = p.blocks_per_split, splits = ceil_div(g.nk, split_blocks);
    const u32 groups = ceil_div(samples + g.nq, Rows::IN_GROUP);
    first_row_ = group_index() % groups * Rows::IN_GROUP;
    has_samples = first_row_ < samples;
    if (!has_samples) first_row_ -= samples;
    first_block_ = group_index() / groups % splits * split_blocks;
    end_block_ = min(first_block_ + p.blocks_per_split, g.nk);
    batch_head = group_index() / groups / splits;
    head = QBlock::at(g, batch_head * g.nq);
  }

  DEVICE int row(int r) const { return first_row_ + Rows::in_group(r); }
  DEVICE int first_row_of_group() const { return first_row_; }

  // Calls `finish(block, results)` for each K block from the first visible one to the last. Any
  // `others` load and store their own data for a block along with K.
  template <class AddressOf, class RangeOf, class Finish, class... Others>
  DEVICE void run(AddressOf address_of, RangeOf range_of, const BlockInfo& info, Finish finish,
                  Others... others) const {
    const Geometry& g = p_.geometry;
    const int lane_block = first_block_ + lane_index(), dim = p_.sides[1].dim;
    const LaneMask visible = ballot(lane_block < end_block_ && info.is_visible(g, lane_block));
    if (!visible) return;
    const int first = first_block_ + highest_lane(visible & -visible);
    const int end = first_block_ + highest_lane(visible) + 1;
    const ArrangedHead<Config> keys(g, p_.sides[1], head);
    StagedRows<Config::DIM> staged;
    const auto load_keys = [&](int block) {
      // Hoisted offsets would spill on RDNA.
      staged.load(
          [&](int key, int vec) { return keys.load(min(block, end - 1), opaque(key), vec, dim); });
    };
    load_keys(first);
    // Q takes the scale's sign, since a positive factor keeps the order of S and a mask's -inf.
    const Rows rows(dim, p_.scale < 0, address_of);
    const float scale = p_.softcap > 0 ? p_.softcap : fabs(p_.scale);
    const float to_logit = fmax(scale * LOG2_E, 0x1p-126f);
    KeyRange of_all = {0, g.sk};
    UNROLL_FOR (int r = 0; r < Rows::LANE_ROWS; ++r) {
      const KeyRange range = range_of(r);
      of_all = {max(of_all.first, range.first), min(of_all.last, range.last)};
    }
    const KeptTokens visible_to_all = info.kept.between(uniform(reduce<Max>(of_all.first)),
                                                        uniform(reduce<Min>(of_all.last)) + 1);
    staged.publish();
    load_keys(first + 1);
    (others.load(first), ...);

    // The store to shared memory also waits for the previous results' stores, so it comes after QK.
    for (int block = first; block < end; ++block) {
      typename Rows::Scores scores;
      rows.multiply_with_staged(scores);
      staged.store(others...);
      load_keys(block + 2);
      (others.load(min(block + 1, end - 1)), ...);
      group_barrier();  // After the loads, or the compiler would delay them.

      // Masked keys are zeros, so they add nothing to the mean.
      const u64 kept = info.kept.from(block * BLKK);
      const float count = max(popcount(kept), 1);
      float means[Rows::LANE_ROWS];
      UNROLL_FOR (int r = 0; r < Rows::LANE_ROWS; ++r)
        means[r] = combine<Sum>(scores[r]) * fast_reciprocal(count);
      if (p_.softcap > 0) {
        cap(means);
        UNROLL_FOR (auto& of_row : scores) cap(of_row);
      }
      const bool has_token_mask = Config::TOKEN_MASK && range_of(0).query >= 0;
      if (has_token_mask || ~visible_to_all.from(block * BLKK)) {
        UNROLL_FOR (int r = 0; r < Rows::LANE_ROWS; ++r) {
          const KeyRange range = range_of(r);
          const int start = block * BLKK;
          u64 visible = kept & bits_between(range.first - start, range.last + 1 - start);
          if (has_token_mask) visible &= token_mask_word(range.query, block);
          mask(scores[r], visible);
        }
      }
      BlockSoftmax results[Rows::LANE_ROWS];
      UNROLL_FOR (int r = 0; r < Rows::LANE_ROWS; ++r) {
        results[r].keys = count;
        results[r].mean_logit = means[r] * to_logit;
        softmax(results[r], scores[r], to_logit);
      }
      finish(block, results);
    }
  }

  bool has_samples;
  int batch_head;
  QBlock head;  // The head's first Q block

 private:
  DEVICE u64 token_mask_word(int query, int block) const {
    const Geometry& g = p_.geometry;
    const i64 row = mask_row(g, head.batch, head.head, opaque(query));
    return visible_word(g, g.token_mask.blocks[row * g.nk + block], head.batch, query,
                        block * BLKK);
  }

  template <class Op>
  DEVICE static float combine(const float (&row)[LANE_COLUMNS]) {
    float all = row[0];
    UNROLL_FOR (int i = 1; i < LANE_COLUMNS; ++i) all = Op{}(all, row[i]);
    return reduce_quarters<Op>(all);
  }

  template <int N>
  DEVICE void cap(float (&scores)[N]) const {
    const float to_cap = fabs(p_.scale) * fast_reciprocal(p_.softcap);
    UNROLL_FOR (float& x : scores) x = fast_tanh(x * to_cap);
  }

  DEVICE static void mask(float (&scores)[LANE_COLUMNS], u64 visible) {
    UNROLL_FOR (int i = 0; i < LANE_COLUMNS; ++i) {
      const u32 half = visible >> lane_column(0) >> column_offset(i) / 32 * 32;
      if (!(half & 1u << column_offset(i) % 32)) scores[i] = minus_infinity();
    }
  }

  DEVICE static void softmax(BlockSoftmax& result, const float (&scores)[LANE_COLUMNS],
                             float to_logit) {
    const float row_max = fmax(combine<FMax>(scores) * to_logit, LOWEST_FLOAT);
    UNROLL_FOR (int i = 0; i < LANE_COLUMNS; ++i)
      result.p[i] = fast_exp2(fma(scores[i], to_logit, -row_max));
    const float row_sum = combine<Sum>(result.p);
    result.inverse_sum = row_sum == 0 ? 0 : fast_reciprocal(row_sum);
    result.lse = row_max + fast_log2(row_sum);
  }

  const BudgetParams& p_;
  int first_row_, first_block_, end_block_;
};

// One wave finds a query's LSE, from the LSEs of its visible K blocks.
template <class Score>
DEVICE float row_lse(const Geometry& g, const Score* scores, const BlockInfo& info) {
  constexpr int IN_FLIGHT = 8;
  float row_max = LOWEST_FLOAT, row_sum = 0;
  const int first = info.first_block + lane_index();
  for (int start = first; start < info.end_block; start += IN_FLIGHT * WAVE) {
    float lses[IN_FLIGHT], new_max = row_max;
    UNROLL_FOR (int i = 0; i < IN_FLIGHT; ++i)
      lses[i] = scores[min(start + i * WAVE, info.end_block - 1)].lse;
    UNROLL_FOR (int i = 0; i < IN_FLIGHT; ++i) {
      if (!info.is_visible(g, start + i * WAVE)) lses[i] = minus_infinity();
      new_max = fmax(new_max, lses[i]);
    }
    row_sum *= fast_exp2(row_max - new_max);
    UNROLL_FOR (float lse : lses) row_sum += fast_exp2(lse - new_max);
    row_max = new_max;
  }
  const float highest = reduce<Max>(row_max);
  return highest + fast_log2(reduce<Sum>(row_sum * fast_exp2(row_max - highest)));
}

}  // namespace sparge
