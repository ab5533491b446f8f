// Turns a Q block's scores into its K blocks: steps 4 to 6 of the block-map rule.
#pragma once
#include "attention/lut.h"
#include "select/meansim/cutoff.h"
#include "select/meansim/score.h"
#include "select/ranges.h"

namespace sparge {

// Whether a block before `end_block` may be hidden, or cut by the token mask.
DEVICE bool has_holes(const BlockInfo& info) {
  return info.first_block || info.visible.bits || info.entries;
}

// Counts the visible blocks. The others, and those that the token mask cuts, become no candidates.
DEVICE int clear_masked(const Geometry& g, const BlockInfo& info, float* scores) {
  if (!has_holes(info)) return info.end_block;
  int visible = 0;
  UNROLL_1_FOR (int block = lane_index(); block < info.end_block; block += WAVE) {
    const bool is_visible = info.is_visible(g, block);
    visible += is_visible;
    if (!is_visible || info.is_cut_by_token_mask(g, block)) scores[block] = no_candidate();
  }
  return sum_lanes(visible);
}

// One wave writes a Q block's map row, LUT row and count. `dense` is a separate argument, or
// LLVM 18 would copy all parameters to scratch memory in order to index it.
template <class Config, bool CACHED>
DEVICE void select_q_block(const BlockMapParams p, const Ranges (&dense)[2], int index) {
  const Geometry& g = p.geometry;
  const QBlock q_block = QBlock::at(g, index);
  const BlockInfo info = BlockInfo::of<true, Config::TOKEN_MASK>(g, q_block);
  float* const scores = scores_of(p, index);
  const int visible = clear_masked(g, info, scores);
  const int ranked = p.as_spargeattn ? g.nk : visible;
  // To SpargeAttn, a short block is never similar.
  const bool is_short = p.as_spargeattn && q_block.first_query(g) + g.blkq > g.sq;
  const int end = p.as_spargeattn ? min(info.end_block, g.sk / g.blkk) : info.end_block;

  const double topk = value_at(p.topk, q_block.head), cdf = value_at(p.cdfthreshd, q_block.head);
  const bool by_cdf = !(topk > 0);
  const KeptTokens queries = {nullptr, 0, q_block.first_query(g) + info.queries};
  // A Q block without candidates keeps every visible block.
  const bool selects = p.pooled_q.similarity[index] > simthreshd1_of(p, q_block.head) &&
                       (!by_cdf || cdf < 1) && !is_short &&
                       !holds_dense(dense[0], queries, q_block.m_block, g.blkq);
  const ScoreRow<CACHED> row(scores, uniform(end));
  const double amount = by_cdf ? cdf : floor(float(min(topk, 1.)) * float(ranked));
  const CutoffRule rule = {by_cdf, by_cdf && p.as_spargeattn, amount};
  const float cutoff = any_lane(selects) ? CutoffSearch<ScoreRow<CACHED>>(row, rule).run() : 0;

  // Forced and hidden blocks get scores that fall on their side of any cutoff.
  const int forced_from = min(g.is_causal ? info.first_diagonal_block(g) : g.nk, selects ? end : 0);
  const int sink = p.attention_sink ? info.sink_block(g) : -1;
  if (lane_index() == 0 && u32(sink) < u32(row.count)) row[sink] = no_candidate();
  group_barrier();
  const int start = has_holes(info) || dense[1].count ? 0 : forced_from;
  UNROLL_1_FOR (int block = start + lane_index(); block < info.end_block; block += WAVE) {
    if (!info.is_visible(g, block)) row[block] = minus_infinity();
    else if (block >= forced_from || holds_dense(dense[1], info.kept, block, g.blkk))
      row[block] = no_candidate();
  }
  UNROLL_1_FOR (int block = info.end_block + lane_index(); block < row.padded(g.nk); block += WAVE)
    row[block] = minus_infinity();
  group_barrier();

  u8* const block_map = p.block_map + i64(index) * g.nk + lane_index();
  const int left = g.nk - lane_index();
  const int kept_blocks = write_lut_row(p.lut + i64(index) * g.nk, g.nk, [&](int first) {
    const bool kept = (CACHED || first < left) && !(row[first + lane_index()] < cutoff);
    if (first < left) block_map[first] = kept;
    return kept;
  });
  if (lane_index() == 0) p.valid_block_num[index] = kept_blocks;
}

}  // namespace sparge
