// Chooses a Q block's K blocks. host_ref/selection.py gets the same result by sorting. This
// searches for the threshold score instead, so there may be any number of K blocks.
#pragma once
#include "attention/lut.h"
#include "select/meansim/score.h"
#include "select/ranges.h"

namespace sparge {

constexpr float CDF_SIMILARITY = 0.6f;  // What simthreshd1=None means with a CDF

// exp(score - row_max) in fixed point, so that sums do not depend on their order. It is monotonic
// in the score, which find_cut relies on.
DEVICE u32 fixed_point_exp(float score, float row_max) {
  constexpr int EXP_BITS = 31;
  constexpr float EXP2_POLYNOMIAL[] = {0.0018671183f, 0.009017055f, 0.055799894f,
                                       0.24016446f,   0.6931513f,   1.f};
  const float exponent = max((score - row_max) * 1.442695f, float(-EXP_BITS - 1));
  const float whole = floor(exponent), fraction = exponent - whole;
  float power = 0;
  UNROLL_FOR (float coefficient : EXP2_POLYNOMIAL) power = power * fraction + coefficient;
  return u32(power * bits_to_float(u32(int(whole) + EXP_BITS + 127) << 23));
}

struct alignas(8) Candidate {
  u32 key;  // The sort key; 0 for a block that is not a candidate
  u32 weight;
};

// The self-similar, visible K blocks of one Q block. Lane l owns blocks l, l + WAVE, and so on. The
// first `cached` stay in shared memory. Any others are recomputed on each pass.
struct Candidates {
  // The cache is padded to whole strides.
  static constexpr int WAVES_IN_STRIDE = 4, STRIDE = WAVES_IN_STRIDE * WAVE;
  const int* keys;
  const float* similarity;
  float simthreshd1;
  Candidate* cache;
  int cached, count;
  bool by_cdf;  // Then weight = fixed_point_exp(score). For top-k, weight = 1.
  u32 lowest = ~0u, highest = 0;
  u64 total_weight = 0;

  // Reads the key of block `first + lane`.
  DEVICE u32 read_key(int first) const {
    const bool exists = first < count - lane_index();
    const u32 key = exists ? (keys + lane_index())[first] : 0;
    return (exists ? (similarity + lane_index())[first] : 0) > simthreshd1 ? key : 0;
  }

  DEVICE u32 weight_of(u32 key) const {
    const u32 weight =
        by_cdf ? fixed_point_exp(key_to_score(key ? key : highest), key_to_score(highest)) : 1;
    return key ? weight : 0;
  }

  DEVICE u32 key_at(int first) const {
    return first < cached ? cache[first + lane_index()].key : read_key(first);
  }

  template <class Visit>
  DEVICE void for_each_cached(Visit visit) const {
    UNROLL_2_FOR (int first = 0; first < cached; first += STRIDE)
      UNROLL_FOR (int i = 0; i < STRIDE; i += WAVE) visit(cache[first + i + lane_index()]);
  }

  DEVICE void load() {
    constexpr int IN_FLIGHT = 16;
    for (int first = 0; first < count; first += IN_FLIGHT * WAVE) {
      u32 batch[IN_FLIGHT];
      UNROLL_FOR (int i = 0; i < IN_FLIGHT; ++i) batch[i] = read_key(first + i * WAVE);
      UNROLL_FOR (int i = 0; i < IN_FLIGHT; ++i) {
        if (first + i * WAVE < cached)
          cache[first + i * WAVE + lane_index()] = {batch[i], batch[i] != 0};
        lowest = min(lowest, batch[i] ? batch[i] : ~0u);
        highest = max(highest, batch[i]);
      }
    }
    lowest = reduce<Min>(lowest);
    highest = reduce<Max>(highest);
    if (by_cdf) for_each_cached([&](Candidate& c) { c.weight = weight_of(c.key); });
    total_weight = weight_from(1);
  }

  // The weight of the candidates whose key is at least `pivot`.
  DEVICE u64 weight_from(u32 pivot) const {
    u64 sum = 0;
    for_each_cached([&](Candidate c) { sum += c.key >= pivot ? c.weight : 0; });
    UNROLL_2_FOR (int first = cached; first < count; first += WAVE) {
      const u32 key = read_key(first);
      sum += key >= pivot ? weight_of(key) : 0;
    }
    return wave_sum(sum);
  }

  // The end of the first candidates with this key whose weight reaches `needed`.
  DEVICE int end_of_ties(u32 key, u64 needed) const {
    const u64 weight = weight_of(key);
    int end = 0, ties_seen = 0;
    for (int first = 0; first < count; first += WAVE) {
      const bool tie = key_at(first) == key;
      const LaneMask ties = ballot(tie);
      if (tie && (ties_seen + popcount(ties & lower_lanes())) * weight < needed)
        end = first + lane_index() + 1;
      ties_seen += popcount(ties);
    }
    return reduce<Max>(end);
  }
};

// Keys above `key` are chosen, and those equal to it in the blocks before `end_of_ties`.
struct Cut {
  u32 key;
  int end_of_ties;

  DEVICE bool chooses(u32 candidate, int block) const {
    return candidate > (block < end_of_ties ? key - 1 : key);
  }
};

// A key in (low, high], about `fraction` of the way in score. The choice affects how soon a search
// ends, but never its result.
DEVICE u32 key_between(u32 low, u32 high, float fraction) {
  fraction = clamp(fraction, 0.25f, 0.75f);
  const float score = key_to_score(low) * (1 - fraction) + key_to_score(high) * fraction;
  return clamp(score_to_key(score), low + 1, high);
}

// Finds the fewest best candidates whose weight is at least `target`. Interpolation ends most
// searches in a few passes, and bisection any other in 32 more.
DEVICE Cut find_cut(const Candidates& candidates, u64 target) {
  u32 low = candidates.lowest, high = candidates.highest, low_weight = candidates.weight_of(low);
  u64 from_low = candidates.total_weight, above_high = 0;
  // Done once the excess over `target` is less than the least weight among the chosen.
  for (int pass = 0; any_lane(from_low >= target + low_weight); ++pass) {
    if (any_lane(low == high)) return {low, candidates.end_of_ties(low, target - above_high)};
    constexpr int INTERPOLATED_PASSES = 16;
    const float excess = float(from_low - target) * fast_reciprocal(float(from_low - above_high));
    const u32 pivot =
        pass < INTERPOLATED_PASSES ? key_between(low, high, excess) : high - (high - low) / 2;
    const u64 from_pivot = candidates.weight_from(pivot);
    if (from_pivot >= target) {
      low = pivot;
      low_weight = candidates.weight_of(pivot);
      from_low = from_pivot;
    } else {
      high = pivot - 1;
      above_high = from_pivot;
    }
  }
  return {low, candidates.count};
}

// The same cut less the last candidate that it chooses, unless that is the only one.
DEVICE Cut without_last(const Candidates& candidates, Cut cut) {
  u64 last = ~u64(0);  // The lowest key, and then the highest block
  int chosen = 0;
  UNROLL_1_FOR (int first = 0; first < candidates.count; first += WAVE) {
    const u32 key = candidates.key_at(first), block = first + lane_index();
    if (!cut.chooses(key, block)) continue;
    last = min(last, u64(key) << 32 | ~block);
    ++chosen;
  }
  last = reduce<Min>(last);
  return sum_lanes(chosen) > 1 ? Cut{u32(last >> 32), int(~u32(last))} : cut;
}

// Counts the visible blocks. Before `end_block`, it zeros the sort keys of the others, and of those
// that the token mask cuts, so that they are no candidates.
DEVICE int clear_masked(const Geometry& g, const BlockInfo& info, int* keys) {
  if (info.first_block == 0 && !info.visible.bits && !info.entries) return info.end_block;
  int visible = 0;
  UNROLL_1_FOR (int block = lane_index(); block < info.end_block; block += WAVE) {
    const bool is_visible = info.is_visible(g, block);
    visible += is_visible;
    if (!is_visible || info.is_cut_by_token_mask(g, block)) keys[block] = 0;
  }
  return sum_lanes(visible);
}

// One wave turns a Q block's sort keys into its map row, LUT row and count. `dense` is a separate
// argument, or LLVM 18 would copy all parameters to scratch memory in order to index it.
template <class Config, bool AS_SPARGEATTN>
DEVICE void select_q_block(const BlockMapParams p, const Ranges (&dense)[2], int index) {
  extern SHARED Candidate cache[];
  const Geometry& g = p.geometry;
  const QBlock q_block = QBlock::at(g, index);
  const BlockInfo info = BlockInfo::of<true, Config::TOKEN_MASK>(g, q_block);
  const int diagonal = g.is_causal ? info.first_diagonal_block(g) : g.nk;
  int* lut = p.lut + i64(index) * g.nk;
  const int visible = clear_masked(g, info, lut);
  const int ranked = AS_SPARGEATTN ? g.nk : visible;
  // To SpargeAttn, a short block is never similar.
  const bool is_short = AS_SPARGEATTN && q_block.first_query(g) + g.blkq > g.sq;
  const int end = AS_SPARGEATTN ? min(info.end_block, g.sk / g.blkk) : info.end_block;

  const double topk = value_at(p.topk, q_block.head), cdf = value_at(p.cdfthreshd, q_block.head);
  float simthreshd1 = value_at(p.simthreshd1, q_block.head);
  if (simthreshd1 != simthreshd1) simthreshd1 = topk > 0 ? minus_infinity() : CDF_SIMILARITY;

  const KeptTokens queries = {nullptr, 0, q_block.first_query(g) + info.queries};
  // A Q block without candidates keeps every visible block.
  const bool selects = p.pooled_q.similarity[index] > simthreshd1 && (topk > 0 || cdf < 1) &&
                       !is_short && !holds_dense(dense[0], queries, q_block.m_block, g.blkq);
  const int count = selects ? end : 0;
  const float* similarity = p.pooled_k.similarity + q_block.batch_kv_head(g) * g.nk;
  const int strides = ceil_div(count, Candidates::STRIDE);
  const int cached = min(strides * Candidates::STRIDE, p.cached_blocks);
  Candidates candidates{lut, similarity, simthreshd1, cache, cached, count, !(topk > 0)};
  candidates.load();
  const double total = double(candidates.total_weight);
  const double target = topk > 0        ? floor(float(min(topk, 1.)) * float(ranked))
                        : AS_SPARGEATTN ? min(double(u64(max(0., cdf * total)) + 1), total)
                                        : ceil(cdf * total);
  Cut cut = find_cut(candidates, u64(max(1., target)));
  if (AS_SPARGEATTN && candidates.by_cdf) cut = without_last(candidates, cut);

  u8* block_map = p.block_map + i64(index) * g.nk;
  const int sink = p.attention_sink ? info.sink_block(g) : -1;
  const int kept_blocks = write_lut_row(lut, g.nk, [&](int first) {
    const int block = first + lane_index();
    const u32 key = candidates.key_at(first);
    const bool chosen = cut.chooses(key, block);
    const bool in_range = holds_dense(dense[1], info.kept, block, g.blkk);
    const bool always = key == 0 || block >= diagonal || block == sink || in_range;
    const bool kept = info.is_visible(g, block) && (chosen || always);
    if (block < g.nk) block_map[block] = kept;
    return kept;
  });
  if (lane_index() == 0) p.valid_block_num[index] = kept_blocks;
}

}  // namespace sparge
