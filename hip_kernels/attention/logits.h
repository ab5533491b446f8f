// Turns a tile of S = Q K^T into logits. The main loops' options of the logits all live here.
// See softmax.h for Layout.
#pragma once
#include "attention/tiles.h"

namespace sparge {

// With Config::HAS_SCORE_MOD, sparge/_score_mod generates it, and its derivative by the score.
struct ScoreMod;
struct ScoreModSlope;

// The scales that one thread needs for a tile of 8-bit keys.
template <class Config, class Layout, bool FOR_EACH_KEY = IN_QUANTIZED_ROWS<Config>>
struct KeyScales {
  static_assert(Layout::CONTIGUOUS / 2 <= SCALES_IN_RUN &&
                    scale_in_run(Layout::column_of(Layout::ROWS * Layout::CONTIGUOUS)) == 0,
                "Each of a thread's groups of columns must have the same scales.");
  using Scales = Vector<float, Layout::CONTIGUOUS / 2>;
  Scales of_run[Config::TILE_KEYS / SCALED_RUN];

  DEVICE explicit KeyScales(const float* of_tile) {
    if constexpr (is_byte(Config::QK_ELEMENT)) {
      const float* const first = of_tile + scale_in_run(Layout::first_column());
      UNROLL_FOR (int run = 0; run < Config::TILE_KEYS / SCALED_RUN; ++run)
        of_run[run] = *reinterpret_cast<const Scales*>(first + run * SCALES_IN_RUN);
    }
  }

  DEVICE float of_column(int column) const {
    return of_run[column / SCALED_RUN][scale_in_run(column)];
  }
};

// These are too many for registers, so they stay in shared memory until they are used.
template <class Config, class Layout>
struct KeyScales<Config, Layout, true> {
  using Scales = Vector<float, Layout::CONTIGUOUS>;
  const Scales* first;

  DEVICE explicit KeyScales(const float* of_tile)
      : first(reinterpret_cast<const Scales*>(of_tile + Layout::first_column())) {}

  DEVICE float of_column(int column) const {
    const Scales scales = first[column / Layout::CONTIGUOUS];
    return scales[column % Layout::CONTIGUOUS];
  }
};

// Whether logits = scale * S, with scale > 0. Only then may a main loop bypass `transform`. Every
// option that changes the logits must turn this off.
template <class Config>
constexpr bool IS_PLAIN_SCALING =
    Config::SCALE_IS_USUAL && !Config::HAS_SOFTCAP && !Config::HAS_SCORE_MOD;

template <class Config, class Layout, class UserScoreMod = ScoreMod>
class Logits {
  static constexpr bool QUANTIZED = is_byte(Config::QK_ELEMENT);
  static constexpr bool HAS_SOFTCAP = Config::HAS_SOFTCAP, HAS_SCORE_MOD = Config::HAS_SCORE_MOD;
  // A positive scale keeps the order of the scores, so the softmax can apply it in its FMA.
  static constexpr bool DEFERS_SCALE =
      !HAS_SCORE_MOD && (HAS_SOFTCAP || QUANTIZED || Config::SCALE_IS_USUAL);

 public:
  using RawScore = conditional_t<Config::QK_ELEMENT == Element::INT8, int, float>;

  DEVICE explicit Logits(const AttentionParams& p) : p_(p) {}

  DEVICE float softmax_scale() const { return DEFERS_SCALE ? last_factor() : 1; }

  DEVICE void begin_q_block(int index) {
    const Geometry& g = p_.geometry;
    if constexpr (HAS_SCORE_MOD) {
      q_block_ = QBlock::at(g, index);
      kv_head_ = q_block_.kv_head(g);
    }
    if constexpr (WIDENS<Config>) scale_k_ = value_at(p_.scale_k, QBlock::at(g, index).kv_head(g));
    if constexpr (QUANTIZED) {
      const auto* const factors = reinterpret_cast<const Float2*>(p_.quantized.q_factors);
      UNROLL_FOR (int row = 0; row < Layout::ROWS; ++row)
        q_factors_[row] = factors[quantized_query(index, Layout::query(row))];
    }
  }

  // In 8 bits: scale * S = raw * key_scale * factor + shift.
  DEVICE float factor(int row) const { return q_factors_[row][0]; }
  DEVICE float shift(int row) const { return q_factors_[row][1]; }

  // With a BIAS, an integer holds the bits of the float S + BIAS. That costs up to half a unit of
  // S.
  template <int BIAS = 0, int N>
  DEVICE void transform(float (&scores)[N], const RawScore (&raw)[N], const TileOf<Config>& tile,
                        const KeyScales<Config, Layout>& key_scales) const {
    const float to_cap = first_factor() * fast_reciprocal(p_.softcap);
    const int first_query = HAS_SCORE_MOD ? opaque(q_block_.first_query(p_.geometry)) : 0;
    const int first_column = HAS_SCORE_MOD ? opaque(Layout::first_column()) : 0;
    UNROLL_FOR (int i = 0; i < N; ++i) {
      const int row = Layout::row_of(i), column = Layout::column_of(i);
      float score = BIAS ? bits_to_float(raw[i]) : raw[i];
      if constexpr (QUANTIZED) {
        const float unit = factor(row) * key_scales.of_column(column);
        score = fma(score, unit, BIAS ? fma(-BIAS, unit, shift(row)) : shift(row));
      }
      if constexpr (HAS_SOFTCAP) score = fast_tanh(score * to_cap);
      if constexpr (!DEFERS_SCALE) score *= last_factor();
      if constexpr (HAS_SCORE_MOD) {
        const int query = first_query + Layout::query(row);
        const int key = tile.first_key[column / SPAN] + first_column + column % SPAN;
        score = UserScoreMod::apply(p_.tables, score, q_block_.batch, q_block_.head, query, key,
                                    kv_head_);
      }
      if ((HAS_SOFTCAP || HAS_SCORE_MOD) && i % 8 == 7) sched_barrier();
      scores[i] = score;
    }
  }

 private:
  DEVICE i64 quantized_query(int index, int query) const {
    const Geometry& g = p_.geometry;
    if (!Config::KEY_LISTS) return i64(index) * g.blkq + query;
    const QBlock q_block = QBlock::at(g, index);
    const int sq = sequence_of<Config::MASKED>(g, q_block.batch).sq;
    const bool exists = q_block.first_query(g) + query < sq;
    return first_quantized_query(g, q_block) +
           (exists ? q_block.token(g, p_.q_order, query, sq) : 0);
  }

  // q_factors include the scale. That of an FP8 cache differs between heads, so it is never usual.
  DEVICE float first_factor() const {
    return QUANTIZED ? 1 : WIDENS<Config> ? p_.scale * scale_k_ : p_.scale;
  }
  DEVICE float last_factor() const { return HAS_SOFTCAP ? p_.softcap : first_factor(); }

  const AttentionParams& p_;
  QBlock q_block_;
  int kv_head_;
  float scale_k_;
  Float2 q_factors_[Layout::ROWS];
};

template <class Config>
constexpr bool READS_POSITIONS = Config::HAS_SCORE_MOD;

// For the backward pass: logit = unscaled * factor, and its derivative by scale * S.
template <class Config>
struct Logit {
  float unscaled, factor, slope;

  // A score_mod may have any slope where P is 0.
  DEVICE float times_slope(float p) const {
    return Config::HAS_SCORE_MOD && p == 0 ? 0 : p * slope;
  }
};

// `indices` are those that a score_mod takes.
template <class Config, class Function = ScoreMod, class Slope = ScoreModSlope, class Params,
          class... Indices>
DEVICE Logit<Config> logit_of(const Params& p, float score, Indices... indices) {
  Logit<Config> x = {score, p.scale, 1};
  if constexpr (Config::HAS_SOFTCAP) {
    const float capped = fast_tanh(score * (p.scale * fast_reciprocal(p.softcap)));
    x = {capped, p.softcap, fma(-capped, capped, 1)};
  }
  if constexpr (Config::HAS_SCORE_MOD) {
    const float before = x.unscaled * x.factor;
    x = {Function::apply(p.tables, before, indices...), 1,
         x.slope * Slope::apply(p.tables, before, indices...)};
  }
  return x;
}

}  // namespace sparge
