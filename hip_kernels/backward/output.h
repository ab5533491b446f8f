// Where the sums of an own block go: to the caller, or to the slots that `combine_gradients` reads.
#pragma once
#include "attention/epilogue.h"
#include "backward/own_block.h"

namespace sparge {

// One row of the gradient of own operand 0 or 1, which is `factor` times the row's sums.
struct GradientRow {
  Output to;
  float factor;

  // With MASKED, the rows of tokens that are not kept have been cleared, and do not exist here.
  template <bool MASKED, bool OWNS_KEYS>
  DEVICE static GradientRow of(const BackwardParams& p, const OwnBlock<OWNS_KEYS>& own, int operand,
                               int row) {
    const Geometry& g = p.geometry;
    const int position = own.first + row;
    if (!own.template kept<MASKED>(p).has(position)) return {};
    const float factor = operand == 0 ? p.scale : 1;
    if (own.holds_means(g)) {
      const int block = position - KvLayout::first_mean(g);
      const int keys = KeptTokens::keys<MASKED>(g, own.batch, own.head).count_in_block(block, SPAN);
      return {{true, false, token_address(p.mean_gradients[operand], own.batch, own.head, block)},
              factor / max(keys, 1)};
    }
    const int tokens = OWNS_KEYS ? g.sk : g.sq;
    const i64 head_start = i64(own.batch * own.heads(g) + own.head) * tokens;
    const Sequence sequence = sequence_of<MASKED>(g, own.batch);
    const int token = token_at(p.order ? p.order + head_start : nullptr, position,
                               OWNS_KEYS ? sequence.end_key : sequence.sq);
    const int start = OWNS_KEYS ? sequence.k_start : sequence.q_start;
    return {{true, false, token_address(p.gradients[operand], own.batch, own.head, token, start)},
            factor};
  }

  template <class Config>
  DEVICE static GradientRow of_work(const BackwardParams& p, const BackwardWork& work, int operand,
                                    int row) {
    if (work.slot >= 0) return {{true, true, partial_sums(p, work.slot, operand, row)}, 1};
    return of<Config::MASKED>(p, OwnBlock<Config::OWNS_KEYS>::at(p, work.block), operand, row);
  }

  DEVICE static float* partial_sums(const BackwardParams& p, int slot, int operand, int row) {
    return p.queue.partial_sums + (i64(slot) * p.rows + row) * (p.dims[0] + p.dims[1]) +
           operand * p.dims[0];
  }
};

constexpr int GRADIENT_THREADS = 256, COMBINED_ROWS = 16;

// One workgroup adds up COMBINED_ROWS rows of a split block, in the order of its splits.
template <Element ELEMENT, bool OWNS_KEYS>
DEVICE void combine_rows(const BackwardParams& p, int slot, int first_row) {
  if (slot >= *p.queue.slot_count) return;
  const SplitBlock split = p.queue.slots[slot];
  if (!split.splits) return;
  const auto own = OwnBlock<OWNS_KEYS>::at(p, split.block);
  UNROLL_FOR (int operand = 0; operand <= OWNS_KEYS; ++operand) {
    const u32 vecs = p.dims[operand] / VEC_ELEMENTS;
    for (u32 at = thread_index(); at < COMBINED_ROWS * vecs; at += GRADIENT_THREADS) {
      const int row = first_row + at / vecs, vec = at % vecs;
      const GradientRow result = GradientRow::of<true>(p, own, operand, row);
      if (!result.to.exists) continue;
      Float8 total = {};
      UNROLL_4_FOR (int i = 0; i < split.splits; ++i) {
        const float* const sums = GradientRow::partial_sums(p, slot + i, operand, row);
        const Float8 terms = reinterpret_cast<const Float8*>(sums)[vec];
        UNROLL_FOR (int j = 0; j < VEC_ELEMENTS; ++j) total[j] += terms[j];
      }
      UNROLL_FOR (float& x : total.items) x *= result.factor;
      static_cast<Vec128*>(result.to.out)[vec] = pack<ELEMENT>(total);
    }
  }
}

// One workgroup adds the gradient of a K block's means to those of its keys and values.
template <Element ELEMENT>
DEVICE void add_mean_gradients(const BackwardParams& p, u32 index) {
  const Geometry& g = p.geometry;
  const u32 batch_head = index / g.nk, block = index % g.nk;
  const OwnBlock<true> own = {int(batch_head / g.kv_heads), int(batch_head % g.kv_heads),
                              int(block * SPAN)};
  UNROLL_FOR (int operand = 0; operand < 2; ++operand) {
    const u16* const shares = token_address(p.mean_gradients[operand], own.batch, own.head, block);
    const u32 vecs = p.dims[operand] / VEC_ELEMENTS;
    for (u32 at = thread_index(); at < SPAN * vecs; at += GRADIENT_THREADS) {
      const GradientRow row = GradientRow::of<true>(p, own, operand, at / vecs);
      if (!row.to.exists) continue;
      Vec128& words = static_cast<Vec128*>(row.to.out)[at % vecs];
      const Vec128 before = words, added = reinterpret_cast<const Vec128*>(shares)[at % vecs];
      Float8 total;
      UNROLL_FOR (int i = 0; i < VEC_ELEMENTS; ++i)
        total[i] = unpack<ELEMENT>(before[i / 2])[i % 2] + unpack<ELEMENT>(added[i / 2])[i % 2];
      words = pack<ELEMENT>(total);
    }
  }
}

}  // namespace sparge
