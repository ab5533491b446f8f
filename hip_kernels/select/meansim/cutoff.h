// The fewest best candidates whose weight reaches a target. host_ref/selection.py sorts the row.
// Here one wave narrows the cutoff down by histograms, and ranks only the few candidates near it.
#pragma once
#include "select/meansim/score_row.h"

namespace sparge {

constexpr int EXP_BITS = 31;
constexpr float WEIGHTLESS = 23;  // This far below the maximum, fixed_point_exp is 0.

// exp(score - row_max) in fixed point, so that sums do not depend on their order.
DEVICE u32 fixed_point_exp(float score, float row_max) {
  constexpr float EXP2_POLYNOMIAL[] = {0.0018671183f, 0.009017055f, 0.055799894f,
                                       0.24016446f,   0.6931513f,   1.f};
  const float exponent = fmax((score - row_max) * 1.442695f, -EXP_BITS - 1);
  const float whole = floor(exponent), fraction = exponent - whole;
  float power = EXP2_POLYNOMIAL[0];
  UNROLL_FOR (int i = 1; i < 6; ++i) power = power * fraction + EXP2_POLYNOMIAL[i];
  const u32 shift = float_to_bits(whole + (0x1.8p23f + EXP_BITS));  // In the low bits
  return u32(bits_to_float(float_to_bits(power) + (shift << 23)));
}

constexpr int LANE_BINS = 8, SCORE_BINS = LANE_BINS * WAVE;

// Equal bins from `high` down to `low`. A lower score never has an earlier bin. Unless the two ends
// are equal, they have the first and the last bin. Nothing else about the bins affects the map.
struct ScoreBins {
  // A biased bin is the float BIAS + bin * ULP, which one fma rounds to.
  static constexpr float BIAS = 2, ULP = 0x1p-22f;
  float low, high;
  float unit;  // A power of two, in which the range neither overflows nor underflows
  float factor;

  DEVICE ScoreBins(float low, float high) : low(low), high(high) {
    unit = fmax(-low, high) > 1 ? 0x1p-32f : 0x1p64f;
    factor = low < high ? (SCORE_BINS - 1) * ULP * fast_reciprocal(below_high(low)) : 0;
  }

  DEVICE float below_high(float score) const { return fma(score, -unit, high * unit); }
  DEVICE bool has(float score) const { return score >= low && score <= high; }
  DEVICE float biased_bin(float score) const { return fma(below_high(score), factor, BIAS); }
  DEVICE static float biased(u32 bin) { return bits_to_float(float_to_bits(BIAS) + bin); }
  // A bin's entry in an array of words. BIAS's only bit is shifted out.
  DEVICE static int* word_of(float biased_bin, void* words) {
    return reinterpret_cast<int*>(static_cast<u8*>(words) + (float_to_bits(biased_bin) << 2));
  }
};

// How a row is cut.
struct CutoffRule {
  bool by_cdf;       // Then a candidate weighs fixed_point_exp(score), and otherwise 1.
  bool stops_short;  // Leaves out the candidate that reaches the target, unless it is the first.
  double amount;     // The share of the weight, or else the number of blocks

  DEVICE u64 target(u64 total) const {
    const double share = amount * double(total);
    const u64 target = !by_cdf       ? u64(amount)
                       : stops_short ? u64(max(0., share)) + 1
                                     : u64(max(0., ceil(share)));
    return clamp<u64>(target, 1, total);
  }
};

template <class Row>
class CutoffSearch {
 public:
  DEVICE CutoffSearch(const Row& row, CutoffRule rule) : row_(row), rule_(rule) {}

  // Returns the cutoff: the candidates that are not chosen are those below it. To that end, it
  // lowers the scores of a few.
  DEVICE float run() {
    float low = row_.lowest, high = row_.highest;
    if (any_lane(low > high)) return 0;
    if (rule_.by_cdf) low = fmax(low, high - WEIGHTLESS);
    int members;
    do {
      const ScoreBins bins(low, high);
      members = list_members(bins, find_bin(bins), low, high);
    } while (any_lane(members > WAVE && low < high));
    if (members > WAVE) cut_ties(low);
    else cut_listed(members);
    group_barrier();
    return low;
  }

 private:
  // Atomics add 32 bits, so the halves of a weight are summed apart, and CHUNK blocks at a time.
  static constexpr int HALF = 16, CHUNK = 1 << HALF;
  using LaneBins = Vector<int, LANE_BINS>;

  union Scratch {
    LaneBins sums[2][WAVE + WAVE / LANE_BINS];  // Each lane has a spare bin for other scores.
    struct {
      int blocks[WAVE], count;
    } members;
  };

  DEVICE static Scratch& scratch() {
    SHARED Scratch x;
    return x;
  }

  DEVICE u32 weight_of(float score) const {
    return rule_.by_cdf ? fixed_point_exp(score, row_.highest) : 1;
  }

  // Adds to the weights of the lane's own bins.
  template <bool BY_CDF>
  DEVICE void weigh_chunk(const ScoreBins& bins, int start, u64 (&weights)[LANE_BINS]) const {
    auto& sums = scratch().sums;
    const float spare = bins.biased(SCORE_BINS + lane_index());
    group_barrier();
    UNROLL_FOR (int half = 0; half <= BY_CDF; ++half) {
      sums[half][lane_index()] = {};
      *bins.word_of(spare, sums[half]) = 0;
    }
    group_barrier();
    row_.for_each(start, min(start + CHUNK, row_.count), [&](const float* scores, int) {
      UNROLL_FOR (int i = 0; i < LANE_SCORES; ++i) {
        const float bin = bins.has(scores[i]) ? bins.biased_bin(scores[i]) : spare;
        const u32 weight = BY_CDF ? fixed_point_exp(scores[i], row_.highest) : 1;
        atomic_add(bins.word_of(bin, sums[0]), weight % CHUNK);
        if (BY_CDF) atomic_add(bins.word_of(bin, sums[1]), weight >> HALF);
      }
    });
    group_barrier();
    UNROLL_FOR (int half = 0; half <= BY_CDF; ++half) {
      const LaneBins own = sums[half][lane_index()];
      UNROLL_FOR (int i = 0; i < LANE_BINS; ++i) weights[i] += u64(u32(own[i])) << half * HALF;
    }
  }

  // The bin in which the weight reaches the target. The first histogram also gives the target.
  DEVICE u32 find_bin(const ScoreBins& bins) {
    u64 weights[LANE_BINS] = {}, own = 0;
    UNROLL_1_FOR (int start = 0; start < row_.count; start += CHUNK) {
      if (rule_.by_cdf) weigh_chunk<true>(bins, start, weights);
      else weigh_chunk<false>(bins, start, weights);
    }
    UNROLL_FOR (u64 weight : weights) own += weight;
    constexpr int SPLIT = 26;  // 64 lanes overflow neither part.
    const u64 so_far =
        (u64(prefix_sum(u32(own >> SPLIT))) << SPLIT) + prefix_sum(u32(own) % (1 << SPLIT));
    if (!target_) target_ = rule_.target(shuffle_64(so_far, WAVE - 1));

    u64 sum = above_ + so_far - own, before = sum;
    u32 passed = 0;
    UNROLL_FOR (u64 weight : weights) {
      sum += weight;
      if (sum < target_) before = sum, ++passed;
    }
    const u32 bin = sum_lanes(passed);
    above_ = shuffle_64(before, bin / LANE_BINS);
    return bin;
  }

  // Counts the bin's candidates, lists up to WAVE of them, and finds the range of their scores.
  DEVICE int list_members(const ScoreBins& bins, u32 bin, float& low, float& high) const {
    auto& members = scratch().members;
    group_barrier();
    if (lane_index() == 0) members.count = 0;
    group_barrier();
    low = bins.high, high = bins.low;
    constexpr int WORD = 32 * WAVE;  // The blocks for which a lane has one word of bits
    UNROLL_1_FOR (int start = 0; start < row_.count; start += WORD) {
      u32 hits = 0;
      row_.for_each(start, min(start + WORD, row_.count), [&](const float* scores, int first) {
        u32 own = 0;
        UNROLL_FOR (int i = 0; i < LANE_SCORES; ++i)
          own |= u32(bins.biased_bin(scores[i]) == bins.biased(bin)) << i;
        hits |= own << u32(first - start) / WAVE;
      });
      while (hits) {
        const u32 i = highest_lane(hits), block = Row::block_of(start, i);
        hits ^= 1u << i;
        const float score = row_[block];
        if (!bins.has(score)) continue;
        if (const int slot = atomic_add(&members.count, 1); slot < WAVE)
          members.blocks[slot] = block;
        low = -fmax(-low, -score), high = fmax(high, score);
      }
    }
    low = -reduce<FMax>(-low), high = reduce<FMax>(high);
    group_barrier();
    return uniform(members.count);
  }

  // `before` is the weight of the candidates that rank before this one.
  DEVICE void cut(int block, u64 before, u32 weight) const {
    if (before && before + (rule_.stops_short ? weight : 0) >= target_)
      row_[block] = minus_infinity();
  }

  // Each lane ranks one member against the others.
  DEVICE void cut_listed(int members) const {
    const bool is_member = lane_index() < members;
    const int block = is_member ? scratch().members.blocks[lane_index()] : 0;
    const float score = is_member ? row_[block] : no_candidate();
    const u32 weight = weight_of(score);
    u64 before = above_;
    UNROLL_1_FOR (int first = 0; first < members; first += 4)
      UNROLL_FOR (int i = 0; i < 4; ++i) {
        const float other = bits_to_float(read_lane(float_to_bits(score), first + i));
        const bool is_earlier = int(read_lane(block, first + i)) < block;
        const u32 other_weight = read_lane(weight, first + i);
        before += (is_earlier ? other >= score : other > score) ? other_weight : 0;
      }
    if (is_member) cut(block, before, weight);
  }

  DEVICE void cut_ties(float score) const {
    const u32 weight = weight_of(score);
    int seen = 0;
    UNROLL_1_FOR (int first = 0; first < row_.count; first += WAVE) {
      const int block = first + lane_index();
      const bool is_tie = block < row_.count && row_[block] == score;
      const LaneMask ties = ballot(is_tie);
      if (is_tie) cut(block, above_ + u64(seen + popcount(ties & lower_lanes())) * weight, weight);
      seen += popcount(ties);
    }
  }

  const Row& row_;
  const CutoffRule rule_;
  u64 target_ = 0;
  u64 above_ = 0;  // The weight above the range that is left
};

}  // namespace sparge
