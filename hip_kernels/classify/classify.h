// Classes the blocks of any mask. Mirrors host_ref/token_mask.py.
//
// The last query and the last key fill their short blocks.
#pragma once
#include "attention/lut.h"
#include "attention/token_mask.h"
#include "classify/params.h"

namespace sparge {

struct ScoreMod;  // With Config::HAS_FUNCTION, sparge/_score_mod generates it. 0 hides a key.

constexpr int EVALUATED_BLOCKS = 4;  // By one wave, which shares each query's work among them

// One wave takes a few blocks of a row. Lanes take keys, so that they read a tensor's row together.
template <class Config, class Function = ScoreMod>
class RowPart {
  static constexpr int LANE_QUERIES = MASK_ROWS / WAVE;

 public:
  DEVICE explicit RowPart(const ClassifyParams& p) : p_(p), spans_(ceil_div(p.sk, SPAN)) {
    const u32 parts = ceil_div(spans_, p.blocks_in_group), nq = ceil_div(p.sq, MASK_ROWS);
    row_ = group_index() / parts;
    first_ = group_index() % parts * p.blocks_in_group;
    end_ = min(first_ + p.blocks_in_group, spans_);
    first_query_ = row_ % nq * MASK_ROWS;
    head_ = row_ / nq % p.heads, batch_ = row_ / nq / p.heads;
    entries_ = p.blocks + i64(row_) * spans_;
  }

  // Each block that needs bits gets FIRST_STORED.
  DEVICE void classify() const {
    const int own = first_ + lane_index();
    int entry = EMPTY_BLOCK;
    UNROLL_1_FOR (int span = first_; span < end_; ++span)
      if (const int found = by_ranges(span); span == own) entry = found;
    if constexpr (Config::HAS_FUNCTION || Config::MASK_DTYPE != NO_MASK_TENSOR) {
      const int known =
          p_.known && own < end_ ? p_.known[i64(row_) * spans_ + own] : int(PARTIAL_BLOCK);
      const bool is_open = entry != EMPTY_BLOCK && known == PARTIAL_BLOCK;
      if (known == EMPTY_BLOCK) entry = EMPTY_BLOCK;
      if (any_lane(is_open))
        if (const int found = evaluate(); is_open && found != FULL_BLOCK) entry = found;
    }
    if (own < end_) entries_[own] = entry;
  }

  // Numbers those blocks in memory order. Meanwhile other waves number theirs, which stay stored.
  DEVICE void store_bits() const {
    const int own = first_ + lane_index();
    const LaneMask stored = ballot(own < end_ && entries_[own] >= FIRST_STORED);
    if (!stored) return;
    int before = 0;
    UNROLL_4_FOR (u32 i = lane_index(); i < row_; i += WAVE) before += p_.stored_counts[i];
    UNROLL_4_FOR (int i = lane_index(); i < first_; i += WAVE)
      before += entries_[i] >= FIRST_STORED;
    int index = sum_lanes(before);
    UNROLL_1_FOR (int span = first_; span < end_; ++span) {
      if (!(stored >> (span - first_) & 1)) continue;
      UNROLL_1_FOR (int first = 0; first < MASK_ROWS; first += WAVE)
        p_.bits[i64(index) * MASK_ROWS + first + lane_index()] = word_of_lane(span, first);
      if (lane_index() == 0) entries_[span] = FIRST_STORED + index;
      ++index;
    }
  }

 private:
  DEVICE int query(int i) const { return min(first_query_ + i, p_.sq - 1); }
  DEVICE int key(int span, int first) const {
    return min(span * SPAN + first + lane_index(), p_.sk - 1);
  }
  DEVICE const int* range(int query) const {
    return p_.key_ranges + 2 * (batch_ * p_.range_stride + query);
  }

  DEVICE int by_ranges(int span) const {
    if (!p_.key_ranges) return FULL_BLOCK;
    bool is_seen = false, is_cut = false;
    UNROLL_FOR (int i = 0; i < LANE_QUERIES; ++i) {
      const u64 word = range_word(range(query(i * WAVE + lane_index())), span * SPAN);
      is_seen |= word != 0, is_cut |= word != bits_below(p_.sk - span * SPAN);
    }
    return !any_lane(is_seen) ? EMPTY_BLOCK : any_lane(is_cut) ? PARTIAL_BLOCK : FULL_BLOCK;
  }

  // Lane i gets the entry of block `first_ + i`, by the function and the tensor alone.
  DEVICE int evaluate() const {
    bool is_seen[EVALUATED_BLOCKS] = {}, has_gap[EVALUATED_BLOCKS] = {};
    UNROLL_4_FOR (int i = 0; i < MASK_ROWS; ++i)
      UNROLL_FOR (int block = 0; block < EVALUATED_BLOCKS; ++block)
        UNROLL_FOR (int first = 0; first < SPAN; first += WAVE) {
          const float x = bias(query(i), key(first_ + block, first));
          is_seen[block] |= x != minus_infinity(), has_gap[block] |= x != 0;
        }
    int entry = EMPTY_BLOCK;
    UNROLL_FOR (int block = 0; block < EVALUATED_BLOCKS; ++block) {
      const int found = any_lane(has_gap[block]) ? FIRST_STORED : FULL_BLOCK;
      if (any_lane(is_seen[block]) && block == lane_index()) entry = found;
    }
    return entry;
  }

  // For the row's query `first_query + lane_index()`.
  DEVICE u64 word_of_lane(int span, int first_query) const {
    u64 own = 0;
    UNROLL_8_FOR (int lane = 0; lane < WAVE; ++lane) {
      u64 word = 0;
      UNROLL_FOR (int first = 0; first < SPAN; first += WAVE)
        word |= u64(ballot(bias(query(first_query + lane), key(span, first)) == 0)) << first;
      own = lane == lane_index() ? word : own;
    }
    return own;
  }

  DEVICE float bias(int query, int key) const {
    float x = 0;
    if constexpr (Config::MASK_DTYPE != NO_MASK_TENSOR)
      x = TensorRow<Config::MASK_DTYPE>(p_.attn_mask, p_.row_offsets, batch_, head_, query, p_.sk)
              .bias(key);
    if constexpr (Config::HAS_FUNCTION)
      if (Function::apply(p_.tables, 0, batch_, head_, query, key, 0) == 0) return minus_infinity();
    return x;
  }

  const ClassifyParams& p_;
  const int spans_;
  u32 row_;
  int first_, end_, first_query_, batch_, head_;
  int* entries_;
};

// One wave finds the largest value in a row of an additive mask.
template <class Config>
DEVICE void write_row_offset(const ClassifyParams& p, int row) {
  const MaskTensor rows = {p.attn_mask.data,
                           {0, 0, p.attn_mask.strides[3] ? p.sk : 1, p.attn_mask.strides[3]}};
  const TensorRow<Config::MASK_DTYPE> values(rows, nullptr, 0, 0, row, p.sk);
  const int keys = max(values.length, 1);
  float highest = minus_infinity();
  UNROLL_8_FOR (int key = lane_index(); key < keys; key += WAVE)
    highest = fmax(highest, values.value(key));
  highest = reduce<FMax>(highest);
  const bool is_usable = highest > HIDING_BIAS && highest < -minus_infinity();
  if (lane_index() == 0) p.row_offsets[row] = is_usable ? highest : 0;
}

// One wave writes a row's LUT, its extent and its counts.
DEVICE void list_row(const ClassifyParams& p, int row) {
  const int spans = ceil_div(p.sk, SPAN);
  int first = spans, end = 0, stored = 0;
  const int count = write_lut_row(p.lut + i64(row) * spans, spans, [&](int start) {
    const int span = start + lane_index();
    const int entry = span < spans ? p.blocks[i64(row) * spans + span] : int(EMPTY_BLOCK);
    if (entry != EMPTY_BLOCK) first = min(first, span), end = span + 1;
    stored += entry >= FIRST_STORED;
    return entry != EMPTY_BLOCK;
  });
  end = reduce<Max>(end), first = min(reduce<Min>(first), end), stored = sum_lanes(stored);
  if (lane_index() != 0) return;
  p.extents[2 * i64(row)] = first * SPAN, p.extents[2 * i64(row) + 1] = end * SPAN;
  p.counts[row] = count, p.stored_counts[row] = stored;
}

}  // namespace sparge
