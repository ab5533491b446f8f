// The way from a tile's dot products to its logits, with each variant that Config asks for.
// See softmax.h for Layout.
#pragma once
#include "quantize/fragments.h"
#include "attention/tiles.h"

namespace sparge {

struct ScoreMod;  // With Config::HAS_SCORE_MOD, sparge/_score_mod generates it.

// A thread's share of the scales of a tile of 8-bit keys.
template <class Config, class Layout>
struct KeyScales {
  using Neighbours = Vector<float, Layout::NEIGHBOURS>;
  Neighbours of_run[Config::TILE_KEYS / SCALED_RUN];

  DEVICE explicit KeyScales(const float* of_tile) {
    if constexpr (is_byte(Config::QK_ELEMENT)) {
      const float* const own = of_tile + Layout::first_column();
      UNROLL for (int run = 0; run < Config::TILE_KEYS / SCALED_RUN; ++run)
        of_run[run] = *reinterpret_cast<const Neighbours*>(own + run * SCALES_IN_RUN);
    }
  }

  DEVICE float of_column(int column) const {
    return of_run[column / SCALED_RUN][column % SCALES_IN_RUN];
  }
};

template <class Config, class Layout, class UserScoreMod = ScoreMod>
class Logits {
  static constexpr bool QUANTIZED = is_byte(Config::QK_ELEMENT);
  static constexpr bool HAS_SOFTCAP = Config::HAS_SOFTCAP, HAS_SCORE_MOD = Config::HAS_SCORE_MOD;
  // A positive factor keeps their order, so it is left to the softmax, which folds it into its
  // exponent for free.
  static constexpr bool LEAVES_FACTOR =
      !HAS_SCORE_MOD && (HAS_SOFTCAP || QUANTIZED || Config::SCALE_IS_POSITIVE);

 public:
  using Dot = Either<Config::QK_ELEMENT == Element::INT8, int, float>;

  DEVICE explicit Logits(const AttentionParams& p) : p_(p) {}

  DEVICE float scale_left() const { return LEAVES_FACTOR ? last_factor() : 1; }

  DEVICE void open_row(int index) {
    const Geometry& g = p_.geometry;
    if constexpr (HAS_SCORE_MOD) {
      row_ = Row::at(g, index);
      kv_head_ = row_.kv_head(g);
    }
    if constexpr (QUANTIZED) {
      const auto* const factors = reinterpret_cast<const Vector<float, 2>*>(p_.quantized.q_factors);
      UNROLL for (int row = 0; row < Layout::ROWS; ++row)
        q_factors_[row] = factors[i64(index) * g.blkq + Layout::query(row)];
    }
  }

  // An 8-bit dot times its key's scale and this factor, plus this shift, is the scaled product.
  DEVICE float factor(int row) const { return q_factors_[row][0]; }
  DEVICE float shift(int row) const { return q_factors_[row][1]; }

  template <int N>
  DEVICE void transform(float (&scores)[N], const Dot (&dots)[N], const TileOf<Config>& tile,
                        const KeyScales<Config, Layout>& key_scales) const {
    const float to_cap = first_factor() * fast_reciprocal(p_.softcap);
    const int first_query = HAS_SCORE_MOD ? opaque(row_.first_query(p_.geometry)) : 0;
    const int first_column = HAS_SCORE_MOD ? opaque(Layout::first_column()) : 0;
    UNROLL for (int i = 0; i < N; ++i) {
      const int row = Layout::row_of(i), column = Layout::column_of(i);
      float score = dots[i];
      if constexpr (QUANTIZED)
        score = fused_multiply_add(score, factor(row) * key_scales.of_column(column), shift(row));
      if constexpr (HAS_SOFTCAP) score = fast_tanh(score * to_cap);
      if constexpr (!LEAVES_FACTOR) score *= last_factor();
      if constexpr (HAS_SCORE_MOD) {
        const int query = first_query + Layout::query(row);
        const int key = tile.first_key[column / SPAN] + first_column + column % SPAN;
        score = UserScoreMod::apply(p_.tables, score, row_.batch, row_.head, query, key, kv_head_);
        if (i % 8 == 7) end_batch();
      }
      scores[i] = score;
    }
  }

 private:
  DEVICE float first_factor() const { return QUANTIZED ? 1 : p_.scale; }  // Or it is in q_factors.
  DEVICE float last_factor() const { return HAS_SOFTCAP ? p_.softcap : first_factor(); }

  const AttentionParams& p_;
  Row row_;
  int kv_head_;
  Vector<float, 2> q_factors_[Layout::ROWS];
};

}  // namespace sparge
