// The choice among a row's K blocks. Gives what host_ref/selection.py gives by sorting, but
// searches for the score at which to cut, so a row may have any length.
#pragma once
#include "attention/lut.h"
#include "select/ranges.h"
#include "select/meansim/score.h"

namespace sparge {

constexpr float CDF_SIMILARITY = 0.6f;  // What simthreshd1=None means with a CDF

// exp(score - best) in fixed point, so that a sum of masses has no order. It never falls as the
// score rises, which find_cut relies on.
DEVICE u32 mass(float score, float best) {
  constexpr int MASS_BITS = 31;
  constexpr float EXP2_POLYNOMIAL[] = {0.0018671183f, 0.009017055f, 0.055799894f,
                                       0.24016446f,   0.6931513f,   1.f};
  const float exponent = greater((score - best) * 1.442695f, float(-MASS_BITS - 1));
  const float whole = round_down(exponent), fraction = exponent - whole;
  float power = 0;
  UNROLL for (float coefficient : EXP2_POLYNOMIAL) power = power * fraction + coefficient;
  return u32(power * bits_to_float(u32(int(whole) + MASS_BITS + 127) << 23));
}

struct alignas(8) Candidate {
  u32 key;  // 0 for a block that is not a candidate, which then has no weight
  u32 weight;
};

// The similar, visible K blocks of one row. Lane l owns blocks l, l + WAVE, and so on. The first
// `cached` stay in shared memory; any others are read and weighed again on each pass.
struct Candidates {
  // The cache is padded to whole strides.
  static constexpr int WAVES_IN_STRIDE = 4, STRIDE = WAVES_IN_STRIDE * WAVE;
  const int* keys;
  const float* similarity;
  float simthreshd1;
  Candidate* cache;
  int cached, count;
  bool by_mass;  // Otherwise each weighs 1
  u32 lowest = ~0u, highest = 0;
  u64 total_weight = 0;

  // Reads the key of block `first + lane`.
  DEVICE u32 read_key(int first) const {
    const bool exists = first < count - lane_index();
    const u32 key = exists ? (keys + lane_index())[first] : 0;
    return (exists ? (similarity + lane_index())[first] : 0) > simthreshd1 ? key : 0;
  }

  DEVICE u32 weigh(u32 key) const {
    const u32 weight = by_mass ? mass(key_to_score(key ? key : highest), key_to_score(highest)) : 1;
    return key ? weight : 0;
  }

  DEVICE u32 own_key(int first) const {
    return first < cached ? cache[first + lane_index()].key : read_key(first);
  }

  template <class Visit>
  DEVICE void for_each_cached(Visit visit) const {
    UNROLL_BY(2) for (int first = 0; first < cached; first += STRIDE)
      UNROLL for (int i = 0; i < STRIDE; i += WAVE) visit(cache[first + i + lane_index()]);
  }

  DEVICE void load() {
    constexpr int IN_FLIGHT = 16;
    for (int first = 0; first < count; first += IN_FLIGHT * WAVE) {
      u32 batch[IN_FLIGHT];
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i) batch[i] = read_key(first + i * WAVE);
      UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
        if (first + i * WAVE < cached)
          cache[first + i * WAVE + lane_index()] = {batch[i], batch[i] != 0};
        lowest = lesser(lowest, batch[i] ? batch[i] : ~0u);
        highest = greater(highest, batch[i]);
      }
    }
    lowest = reduce<Min>(lowest);
    highest = reduce<Max>(highest);
    if (by_mass) for_each_cached([&](Candidate& c) { c.weight = weigh(c.key); });
    total_weight = weight_from(1);
  }

  // The weight of the candidates whose key is at least `pivot`.
  DEVICE u64 weight_from(u32 pivot) const {
    u64 sum = 0;
    for_each_cached([&](Candidate c) { sum += c.key >= pivot ? c.weight : 0; });
    UNROLL_BY(2) for (int first = cached; first < count; first += WAVE) {
      const u32 key = read_key(first);
      sum += key >= pivot ? weigh(key) : 0;
    }
    return wave_sum(sum);
  }

  // The block after the last of the fewest, first candidates with this key that fill `room`.
  DEVICE int end_of_ties(u32 key, u64 room) const {
    const u64 weight = weigh(key);
    int end = 0, ties_seen = 0;
    for (int first = 0; first < count; first += WAVE) {
      const bool tie = own_key(first) == key;
      const LaneMask ties = ballot(tie);
      if (tie && (ties_seen + count_lanes(ties & lower_lanes())) * weight < room)
        end = first + lane_index() + 1;
      ties_seen += count_lanes(ties);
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

// A key above `low` and up to `high`, about this share of the way in score. The choice affects how
// soon a search ends, but never its result.
DEVICE u32 key_between(u32 low, u32 high, float share) {
  share = clamp(share, 0.25f, 0.75f);
  const float score = key_to_score(low) * (1 - share) + key_to_score(high) * share;
  return clamp(score_to_key(score), low + 1, high);
}

// Searches for the fewest best candidates that weigh at least `target`. Interpolation ends most
// searches in a few passes, and bisection any other in 32 more.
DEVICE Cut find_cut(const Candidates& candidates, u64 target) {
  u32 low = candidates.lowest, high = candidates.highest, low_weight = candidates.weigh(low);
  u64 from_low = candidates.total_weight, above_high = 0;
  // The search is over once the excess is too small for any key from `low` on to be spared.
  for (int pass = 0; any_lane(from_low >= target + low_weight); ++pass) {
    if (any_lane(low == high)) return {low, candidates.end_of_ties(low, target - above_high)};
    constexpr int INTERPOLATED_PASSES = 16;
    const float excess = float(from_low - target) * fast_reciprocal(float(from_low - above_high));
    const u32 pivot =
        pass < INTERPOLATED_PASSES ? key_between(low, high, excess) : high - (high - low) / 2;
    const u64 from_pivot = candidates.weight_from(pivot);
    if (from_pivot >= target) {
      low = pivot;
      low_weight = candidates.weigh(pivot);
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
  UNROLL_BY(1) for (int first = 0; first < candidates.count; first += WAVE) {
    const u32 key = candidates.own_key(first), block = first + lane_index();
    if (!cut.chooses(key, block)) continue;
    last = lesser(last, u64(key) << 32 | ~block);
    ++chosen;
  }
  last = reduce<Min>(last);
  return sum_lanes(chosen) > 1 ? Cut{u32(last >> 32), int(~u32(last))} : cut;
}

// Takes the keys from the hidden blocks before the row's end, and counts the others.
DEVICE int strike_hidden(const Geometry& g, const BlockInfo& sight, int* keys) {
  if (sight.first_block == 0 && !sight.seen.bits) return sight.end_block;
  int visible = 0;
  UNROLL_BY(1) for (int block = lane_index(); block < sight.end_block; block += WAVE) {
    if (sight.sees(g, block)) ++visible;
    else keys[block] = 0;
  }
  return sum_lanes(visible);
}

// One wave turns one row's keys into its block map, LUT and count. The ranges come apart from the
// other parameters, or LLVM 18 would copy them all to scratch memory in order to index them.
template <bool AS_SPARGEATTN>
DEVICE void select_row(const BlockMapParams p, const Ranges (&dense)[2], int index,
                       Candidate* cache) {
  const Geometry& g = p.geometry;
  const Row row = Row::at(g, index);
  const BlockInfo sight = BlockInfo::of(g, row);
  const int diagonal = g.is_causal ? sight.first_diagonal_block(g) : g.nk;
  int* lut = p.lut + i64(index) * g.nk;
  const int visible = strike_hidden(g, sight, lut);
  const int ranked = AS_SPARGEATTN ? g.nk : visible;
  // To SpargeAttn, a short block is never similar.
  const bool is_short = AS_SPARGEATTN && row.first_query(g) + g.blkq > g.sq;
  const int end = AS_SPARGEATTN ? lesser(sight.end_block, g.sk / g.blkk) : sight.end_block;

  const double topk = value_at(p.topk, row.head), cdf = value_at(p.cdfthreshd, row.head);
  float simthreshd1 = value_at(p.simthreshd1, row.head);
  if (simthreshd1 != simthreshd1) simthreshd1 = topk > 0 ? minus_infinity() : CDF_SIMILARITY;

  const KeptTokens queries = {nullptr, 0, row.first_query(g) + sight.queries};
  // A row without candidates keeps every visible block.
  const bool selects = p.pooled_q.similarity[index] > simthreshd1 && (topk > 0 || cdf < 1) &&
                       !is_short && !holds_dense(dense[0], queries, row.q_block, g.blkq);
  const int count = selects ? end : 0;
  const float* similarity =
      p.pooled_k.similarity + i64(row.batch * g.kv_heads + row.kv_head(g)) * g.nk;
  const int strides = ceil_div(count, Candidates::STRIDE);
  const int cached = lesser(strides * Candidates::STRIDE, p.cached_blocks);
  Candidates candidates{lut, similarity, simthreshd1, cache, cached, count, !(topk > 0)};
  candidates.load();
  const double total = double(candidates.total_weight);
  const double target = topk > 0        ? round_down(float(lesser(topk, 1.)) * float(ranked))
                        : AS_SPARGEATTN ? lesser(double(u64(greater(0., cdf * total)) + 1), total)
                                        : round_up(cdf * total);
  Cut cut = find_cut(candidates, u64(greater(1., target)));
  if (AS_SPARGEATTN && candidates.by_mass) cut = without_last(candidates, cut);

  u8* block_map = p.block_map + i64(index) * g.nk;
  const int sink = p.attention_sink ? sight.sink_block(g) : -1;
  const int kept_blocks = write_lut_row(lut, g.nk, [&](int first) {
    const int block = first + lane_index();
    const u32 key = candidates.own_key(first);
    const bool chosen = cut.chooses(key, block);
    const bool in_range = holds_dense(dense[1], sight.kept, block, g.blkk);
    const bool always = key == 0 || block >= diagonal || block == sink || in_range;
    const bool kept = sight.sees(g, block) && (chosen || always);
    if (block < g.nk) block_map[block] = kept;
    return kept;
  });
  if (lane_index() == 0) p.valid_block_num[index] = kept_blocks;
}

}  // namespace sparge
