// Segments: the runs of a head's Q blocks that share a budget. A slab holds whole segments.
#pragma once
#include "attention/block_info.h"
#include "select/keys/chances.h"

namespace sparge {

template <class Config>
DEVICE BlockInfo info_of(const Geometry& g, const QBlock& q_block) {
  return BlockInfo::of<true, Config::TOKEN_MASK>(g, q_block);
}

struct Segment {
  QBlock first;
  int start, size;  // Its Q blocks, counted from the start of the slab

  DEVICE static Segment at(const KeyParams& p, u32 index) {
    const Geometry& g = p.geometry;
    const u32 first = g.first_q_block, nq = g.nq, most = p.segment_q_blocks;
    const u32 in_head = ceil_div(nq, most);
    index += first % nq / most;
    const u32 m_block = index % in_head * most;
    const int start = index / in_head * nq + m_block - first % nq;
    return {QBlock::at(g, start), start, int(min(most, nq - m_block))};
  }

  DEVICE QBlock q_block(int i) const { return {first.batch, first.head, first.m_block + i}; }

  DEVICE Segment part(int offset, int most) const {
    return {q_block(offset), start + offset, min(most, size - offset)};
  }

  template <class Config>
  DEVICE BlockInfo info(const Geometry& g) const {
    return BlockInfo::of_several<Config::TOKEN_MASK>(g, first, size);
  }
};

struct SpanRange {
  int first, end;

  DEVICE bool has(int span) const { return span >= first && span < end; }

  DEVICE SpanRange split(u32 index, u32 count) const {
    const u32 size = ceil_div(end - first, count);
    return {min<int>(first + index * size, end), min<int>(first + (index + 1) * size, end)};
  }
};

// Those whose keys all lie in `sampled`, and need no test of their own.
template <class Config>
DEVICE SpanRange plain_spans(const KeyParams& p, const KeptTokens& kept, KeyInterval sampled) {
  const bool has_holes = Config::TOKEN_MASK || kept.bits || p.dense[1].count;
  return {ceil_div(sampled.first, SPAN), has_holes ? 0 : max(sampled.end, 0) / SPAN};
}

// The work of a workgroup that takes up to Q_BLOCKS of a segment, and a split of their keys.
template <int Q_BLOCKS>
struct SegmentPart : Segment {
  u32 split;

  // The parts of one split come together, since they read the same keys. Later Q blocks go first,
  // as under a causal mask they take longest.
  DEVICE static SegmentPart of_group(const KeyParams& p, u32 splits) {
    const u32 parts = ceil_div(p.segment_q_blocks, Q_BLOCKS);
    const u32 index = p.segments * splits * parts - 1 - uniform(opaque(group_index()));
    const Segment whole = at(p, index / parts / splits);
    return {whole.part(index % parts * Q_BLOCKS, Q_BLOCKS), index / parts % splits};
  }
};

}  // namespace sparge
