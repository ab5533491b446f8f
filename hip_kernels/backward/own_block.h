// The block of queries or keys whose gradient a worker sums, and the blocks that it meets.
#pragma once
#include "attention/kv.h"
#include "backward/params.h"

namespace sparge {

// `count` entries of a LUT row, or without one the blocks from `first` on. None is past `end`.
struct BlockRun {
  const int* lut;
  int first, count, end;
};

DEVICE i64 first_query_stat(const BackwardParams& p, int batch, int q_head) {
  return i64(batch * p.geometry.q_heads + q_head) * p.stats.pitch;
}

// The queries of a head that have a key. Without bits, all count as such.
template <bool MASKED>
DEVICE KeptTokens kept_queries(const BackwardParams& p, int batch, int q_head) {
  const bool has_bits = MASKED && p.stats.bits;
  return {has_bits ? p.stats.bits + first_query_stat(p, batch, q_head) / SPAN : nullptr, 0,
          p.geometry.sq};
}

template <bool OWNS_KEYS>
struct OwnBlock {
  int batch, head, first;  // `first` is the position of its first token.

  DEVICE static OwnBlock at(const BackwardParams& p, u32 index) {
    const u32 batch_head = index / u32(p.blocks_in_head), batch = batch_head / heads(p.geometry);
    return {int(batch), int(batch_head - batch * heads(p.geometry)),
            int((index - batch_head * p.blocks_in_head) * p.rows)};
  }

  DEVICE static u32 heads(const Geometry& g) { return OWNS_KEYS ? g.kv_heads : g.q_heads; }
  DEVICE static int group(const Geometry& g) { return u32(g.q_heads) / g.kv_heads; }

  DEVICE int kv_head(const Geometry& g) const { return OWNS_KEYS ? head : u32(head) / group(g); }
  DEVICE int q_head(const Geometry& g, int run) const {
    return OWNS_KEYS ? head * group(g) + run : head;
  }

  DEVICE bool holds_means(const Geometry& g) const {
    return OWNS_KEYS && first >= KvLayout::first_mean(g);
  }

  // As a range of positions. A block that has none of them needs no work.
  template <bool MASKED = true>
  DEVICE KeptTokens kept(const BackwardParams& p) const {
    const Geometry& g = p.geometry;
    if (!OWNS_KEYS) return kept_queries<MASKED>(p, batch, head);
    if (holds_means(g)) return {nullptr, 0, KvLayout::first_mean(g) + g.nk};
    return KeptTokens::keys<MASKED>(g, batch, head);
  }

  DEVICE bool exists(const BackwardParams& p) const {
    const KeptTokens tokens = kept(p);
    return tokens.from(first) || (p.rows > SPAN && tokens.from(first + SPAN));
  }

  // Keys meet a run of Q blocks in each query head of their group. Queries meet a run of K blocks,
  // and then one of block means, where the span of means number i counts as K block nk + i.
  DEVICE int count_runs(const BackwardParams& p) const {
    return OWNS_KEYS ? group(p.geometry) : 1 + bool(p.block_means.pitch);
  }

  DEVICE BlockRun run(const BackwardParams& p, int number) const {
    if constexpr (OWNS_KEYS) return q_blocks(p, q_head(p.geometry, number));
    else return k_blocks(p, number);
  }

 private:
  DEVICE BlockRun listed(const BackwardParams& p, int q_head, int block, int row_length,
                         int first_block, int end_block) const {
    if (!p.lut) return {nullptr, first_block, end_block - first_block, end_block};
    const int row = batch * p.map_batch_stride + q_head * p.map_head_stride + block;
    return {p.lut + i64(row) * row_length, 0,
            clamp(load_constant(p.valid_block_num + row), 0, end_block), end_block};
  }

  DEVICE BlockRun k_blocks(const BackwardParams& p, bool of_means) const {
    const Geometry& g = p.geometry;
    const int m_block = u32(first) / g.blkq;
    const BlockInfo info = BlockInfo::of(g, {batch, head, m_block});
    const BlockRun kept = listed(p, head, m_block, g.nk, info.first_block, info.end_block);
    if (!of_means) return kept;
    const int start = g.nk + info.first_block / SPAN, end = g.nk + ceil_div(info.end_block, SPAN);
    return {nullptr, start, kept.count < info.end_block - info.first_block ? end - start : 0, end};
  }

  DEVICE BlockRun q_blocks(const BackwardParams& p, int q_head) const {
    const Geometry& g = p.geometry;
    const int sq = sequence_of(g, batch).sq;
    if (holds_means(g)) return {nullptr, 0, ceil_div(sq, g.blkq), g.nq};
    const BlockInfo band = BlockInfo::of<true, false>(g, {batch, q_head, 0});
    const int start = max(first - band.diagonal, 0);
    const int end = min<i64>(i64(first) + p.rows - band.window_start, sq);
    if (start >= end) return {};
    return listed(p, q_head, u32(first) / g.blkk, g.nq, u32(start) / g.blkq, ceil_div(end, g.blkq));
  }
};

}  // namespace sparge
