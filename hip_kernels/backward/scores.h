// The backward pass between its products, on a tile in registers. Mirrors host_ref/backward.py.
//
//   P = exp(logit(S) - lse)      dS = P * (dP - delta) * logit'(S)
//
// The factor `scale` of logit' is left to the end. See attention/softmax.h for Layout, whose
// queries are the own tokens here.
#pragma once
#include "attention/logits.h"
#include "backward/tiles.h"

namespace sparge {

// A thread's part of an array that has a number for each query, from a tile's first query on.
template <class Config, class Layout, int N>
class QueryValues {
 public:
  QueryValues() = default;

  DEVICE explicit QueryValues(const float* of_tile) {
    if constexpr (Config::OWNS_KEYS) {
      const auto* const first = reinterpret_cast<const Run*>(of_tile + Layout::first_column());
      UNROLL_FOR (int i = 0; i < N; ++i)
        if (Layout::row_of(i) == 0 && Layout::column_of(i) % RUN == 0)
          runs_[Layout::column_of(i) / RUN] = first[Layout::column_of(i) / RUN];
    } else {
      UNROLL_FOR (int row = 0; row < Layout::ROWS; ++row)
        runs_[row][0] = of_tile[Layout::query(row)];
    }
  }

  DEVICE float operator[](int i) const {
    return element(runs_, Config::OWNS_KEYS ? Layout::column_of(i) : Layout::row_of(i));
  }

 private:
  static constexpr int RUN = Config::OWNS_KEYS ? Layout::CONTIGUOUS : 1;
  using Run = Vector<float, RUN>;
  Run runs_[Config::OWNS_KEYS ? Config::COLUMNS / RUN
                              : Layout::ROWS];  // Not all are this thread's.
};

template <class Config, class Layout, int N>
class TileScores {
  static constexpr bool OWNS_KEYS = Config::OWNS_KEYS;
  static constexpr bool HAS_BIAS = Config::BIAS_DTYPE != NO_MASK_TENSOR;
  static_assert(N <= 32, "A word has a bit for each score.");

 public:
  using Values = QueryValues<Config, Layout, N>;
  using Scores = float[N];
  using Words = u32[N / 2];  // Pairs of registers, in 16 bits

  // Writes P, and replaces S with P * logit'(S).
  DEVICE static void exp(const BackwardParams& p, const BackwardTile& tile, int flags,
                         const Values& lse, Scores& scores, Words& probabilities) {
    const TileScores self(p, tile);
    if (Config::BLOCK_MEANS && any_lane(flags & WEIGHTED_TILE))
      self.template exp_with<WEIGHTED_TILE>(lse, scores, probabilities);
    else if (any_lane(flags & NEEDS_MASK))
      self.template exp_with<NEEDS_MASK>(lse, scores, probabilities);
    else self.template exp_with<0>(lse, scores, probabilities);
  }

  // `scores` are as `exp` left them.
  DEVICE static void find_ds(const Scores& scores, const Scores& dp, const Values& delta,
                             Words& ds) {
    const auto one = [&](int i) { return scores[i] * (dp[i] - delta[i]); };
    UNROLL_FOR (int i = 0; i < N; i += 2)
      ds[i / 2] = pack<Config::ELEMENT, true>(one(i), one(i + 1));
  }

 private:
  DEVICE TileScores(const BackwardParams& p, const BackwardTile& tile) : p_(p), tile_(tile) {}

  // The query and the key of a thread's register 0. Its others lie at constant distances.
  struct Origin {
    int first_query, first_key;

    DEVICE static constexpr int row(int i) { return Layout::row_of(i) * 8; }
    DEVICE static constexpr int to_query(int i) {
      return OWNS_KEYS ? Layout::column_of(i) : row(i);
    }
    DEVICE static constexpr int to_key(int i) { return OWNS_KEYS ? row(i) : Layout::column_of(i); }
    DEVICE int query(int i) const { return first_query + to_query(i); }
    DEVICE int key(int i) const { return first_key + to_key(i); }
  };

  DEVICE Origin origin() const {
    const int row = opaque(Layout::query(0)), column = opaque(Layout::first_column());
    return {tile_.first_query + (OWNS_KEYS ? column : row),
            tile_.first_key + (OWNS_KEYS ? row : column)};
  }

  template <int KIND>
  DEVICE void exp_with(const Values& lse, Scores& scores, Words& probabilities) const {
    const Origin at = KIND || READS_POSITIONS<Config> ? origin() : Origin{};
    const u32 masked = KIND == NEEDS_MASK ? masked_scores(at) : 0;
    float pair[2];
    UNROLL_FOR (int i = 0; i < N; ++i) {
      const auto logit = logit_of<Config>(p_, scores[i], tile_.batch, tile_.q_head, at.query(i),
                                          at.key(i), tile_.kv_head);
      float exponent = fma(logit.unscaled, logit.factor * LOG2_E, -lse[i]);
      if constexpr (KIND != 0) {
        const float added = KIND == WEIGHTED_TILE ? log_weight(at, i) : bias(at, i) * LOG2_E;
        const bool is_masked = masked >> i & 1 || added == minus_infinity();
        exponent = is_masked ? minus_infinity() : exponent + added;
      }
      scores[i] = logit.times_slope(pair[i % 2] = fast_exp2(exponent));
      if (i % 2) probabilities[i / 2] = pack<Config::ELEMENT, true>(pair[0], pair[1]);
      if (i % 8 == 7) sched_barrier();
    }
  }

  // A bit for each register.
  DEVICE u32 masked_scores(const Origin& at) const {
    const u64 kept = tile_.kept >> opaque(Layout::first_column());
    const u32 in_band = at.first_key - at.first_query - tile_.window_start;
    const u32 width = tile_.diagonal - tile_.window_start;
    u32 masked = 0;
    UNROLL_FOR (int i = 0; i < N; ++i) {
      const bool is_outside = in_band + (Origin::to_key(i) - Origin::to_query(i)) > width;
      masked |= u32(is_outside | !(kept >> Layout::column_of(i) & 1)) << i;
    }
    if constexpr (Config::TOKEN_MASK)
      if (any_lane(tile_.flags & NEEDS_TOKEN_MASK)) masked |= hidden_by_token_mask(at);
    return masked;
  }

  DEVICE u32 hidden_by_token_mask(const Origin& at) const {
    const Geometry& g = p_.geometry;
    int entry = mask_entry(g, tile_, at.first_key);
    if (HAS_BIAS && entry >= FIRST_STORED)
      entry = g.token_mask.key_ranges ? PARTIAL_BLOCK : FULL_BLOCK;
    u32 hidden = 0;
    UNROLL_FOR (int first = 0; first < N; ++first) {
      if (Origin::to_key(first) != 0) continue;
      const u64 word = visible_word(g, entry, tile_.batch, at.query(first), at.first_key);
      UNROLL_FOR (int i = 0; i < N; ++i)
        if (Origin::to_query(i) == Origin::to_query(first))
          hidden |= u32(!(word >> Origin::to_key(i) & 1)) << i;
    }
    return hidden;
  }

  DEVICE float bias(const Origin& at, int i) const {
    if constexpr (HAS_BIAS) {
      const Geometry& g = p_.geometry;
      const TensorRow<Config::BIAS_DTYPE> row(g.token_mask.bias, g.token_mask.row_offsets,
                                              tile_.batch, tile_.q_head, min(at.query(i), g.sq - 1),
                                              g.sk);
      return row.bias(at.key(i));
    } else {
      return -0.f;  // Adding it is no instruction.
    }
  }

  DEVICE float log_weight(const Origin& at, int i) const {
    const Geometry& g = p_.geometry;
    const i64 q_block =
        (tile_.batch * g.q_heads + tile_.q_head) * g.nq + tile_.first_query / g.blkq;
    const u16* const first = p_.block_means.log_weights + q_block * p_.block_means.pitch +
                             (at.first_key - KvLayout::first_mean(g));
    return half_to_float(load_constant(first + Origin::to_key(i)));
  }

  const BackwardParams& p_;
  const BackwardTile& tile_;
};

}  // namespace sparge
