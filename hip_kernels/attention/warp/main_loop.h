// The warp-level main loop of CDNA, RDNA and NVIDIA's mma.sync. A workgroup computes one Q block,
// and each of its waves WAVE_QUERIES of the queries.
//
// A target's WarpMma (arch/mma.h) leaves S in the layout that P needs as an operand, so P stays in
// registers. Its KvPipeline (kv_pipeline.h) supplies the operands of K and V. exp2 overlaps PV. The
// rest of the softmax overlaps another wave's products on the same SIMD.
#pragma once
#include "attention/integer_exp.h"
#include "attention/mask.h"
#include "attention/pv_skip.h"
#include "attention/warp/output.h"
#include "attention/warp/queries.h"
#include "attention/warp/speculative_exp.h"

namespace sparge {

template <class Config>
class MainLoop {
  using Pipeline = KvPipeline<Config>;
  using Mma = typename Pipeline::Mma;
  using Layout = typename Mma::Layout;
  using Tiles = typename Pipeline::Tiles;
  using Operand = typename Mma::Operand;
  static constexpr Element QK = Config::QK_ELEMENT, V = Pipeline::V_OPERAND;
  static constexpr bool FP8_PV = is_byte(V);
  static constexpr Element P = FP8_PV ? Element::E4M3 : V;
  static constexpr int KEYS = Config::TILE_KEYS, LOOKAHEAD = Pipeline::LOOKAHEAD;
  static constexpr int KEY_GROUPS = KEYS / Mma::SIDE, COLUMN_GROUPS = Config::V_DIM / Mma::SIDE;
  static constexpr int SCORES = KEYS * Config::WAVE_QUERIES / WAVE;
  static constexpr int BIAS = QK == Element::INT8 ? Mma::INTEGER_BIAS : 0;
  static constexpr bool SPECULATES = Layout::ROWS == 1 && !FP8_PV && !Config::HAS_PVTHRESHD;
  static constexpr int IN_WORD = FP8_PV ? 4 : 2, WORDS = Mma::WORDS, IN_SLICE = WORDS * IN_WORD;
  using RawScores = typename Logits<Config, Layout>::RawScore[SCORES];
  using Scores = float[SCORES];

 public:
  DEVICE MainLoop(const StridedAttentionParams& params, Work work)
      : params_(params), p_(params.common), g_(p_.geometry), work_(work),
        index_(uniform(work.q_block(p_))), q_block_(QBlock::at(g_, index_)),
        sequence_(sequence_of<Config::MASKED>(g_, q_block_.batch)), logits_(p_),
        softmax_(logits_.softmax_scale(), HAS_INTEGER_EXP<Config> ? LOG_LARGEST_P
                                          : FP8_PV                ? LOG_FP8_MAX
                                                                  : LOG_GAIN_FOR<P>) {}

  DEVICE void run() {
    if (Config::MASKED && q_block_.first_query(g_) >= sequence_.sq) return;
    const Queries<Config> queries(params_, q_block_, sequence_);
    logits_.begin_q_block(index_);
    if constexpr (HAS_INTEGER_EXP<Config>)
      UNROLL_FOR (int row = 0; row < Layout::ROWS; ++row)
        softmax_.add_sum(0 * logits_.shift(row), row);
    pv_skip_.begin_q_block(p_, index_, logits_.softmax_scale());
    const KvLayout kv = {q_block_.batch, q_block_.kv_head(g_)};
    TileWalk<Config> walk(p_, q_block_, uniform(work_.split(p_)));
    Tiles tiles;
    const auto next_tile = [&] {
      const auto tile = walk.next(g_);  // Not in the call: Windows evaluates arguments backwards.
      return Pipeline::describe(p_, kv, tile);
    };
    UNROLL_FOR (int i = 0; i < LOOKAHEAD; ++i) tiles[i] = next_tile();
    Pipeline pipeline(params_, index_, kv, sequence_, tiles);
    const auto scales_of = [&](const TileOf<Config>& tile) {
      if constexpr (IN_QUANTIZED_ROWS<Config>)
        return KeyScales<Config, Layout>(pipeline.key_scales());
      else return KeyScales<Config, Layout>(kv.shared_key_scales(p_, tile.first_key[0]));
    };
    KeyScales<Config, Layout> key_scales = scales_of(tiles[0]);

    // After the last tile, the walk gives empty tiles, whose loads stay inside the head.
    for (bool last = false; !last;) {
      tiles[LOOKAHEAD] = next_tile();
      const auto& tile = tiles[0];
      if (LOOKAHEAD == 1) key_scales = scales_of(tile);  // Any sooner, and registers would spill.
      RawScores raw;
      qk(raw, queries, pipeline, tiles);
      Scores scores;
      logits_.template transform<BIAS>(scores, raw, tile, key_scales);
      if (LOOKAHEAD > 1) key_scales = scales_of(tiles[1]);
      if constexpr (Config::TOKEN_MASK)
        if (tile.flags & NEEDS_TOKEN_MASK)
          apply_token_mask<Config, Layout>(scores, tile, reload_params(params_).common.geometry,
                                           q_block_, logits_.softmax_scale());
      if (tile.flags & NEEDS_MASK) mask<Layout>(scores, tile, g_.sk);
      if (HAS_WEIGHTS<Config> && (tile.flags & WEIGHTED_TILE))
        pipeline.weigh(scores, tile, logits_.softmax_scale());
      const bool needs_pv = !Config::HAS_PVTHRESHD || any_lane(pv_skip_.needs_pv(scores));
      if (needs_pv && !SPECULATES) {
        softmax_.update_max(scores, offset_);
        if (softmax_.must_rescale()) rescale();
      }
      pv(scores, needs_pv, pipeline, tiles);
      last = tile.flags & LAST_TILE;
      UNROLL_FOR (int i = 0; i < LOOKAHEAD; ++i) tiles[i] = tiles[i + 1];
    }
    const AttentionParams& p = reload_params(params_).common;
    store_output<Config, Layout, typename Pipeline::Columns>(p, work_, out_, softmax_.finish());
  }

 private:
  DEVICE static void qk(RawScores& raw, const Queries<Config>& queries, Pipeline& pipeline,
                        const Tiles& tiles) {
    typename Mma::template Sums<QK> sums[KEY_GROUPS] = {};
    if constexpr (BIAS != 0)
      UNROLL_FOR (int i = 0; i < SCORES; ++i)
        sums[i % KEY_GROUPS][i / KEY_GROUPS] = float_to_bits(BIAS);
    typename Mma::Rows q;
    pipeline.for_each_key_operand(tiles, [&](int step, const Operand& keys) {
      if (step % KEY_GROUPS == 0) q = queries.rows(step / KEY_GROUPS);
      Mma::template multiply<QK, QK>(sums[step % KEY_GROUPS], keys, q);
    });
    UNROLL_FOR (int i = 0; i < SCORES; ++i) raw[i] = element(sums, i);
  }

  DEVICE void rescale() { rescale_accumulators<Config::WAVES_PER_SIMD == 1>(out_, softmax_); }

  // Overlaps the exp2 of slice i + 1 with the products of slice i, where a slice is one product's
  // depth of P. A wave that skips the tile still copies K.
  DEVICE void pv(Scores& scores, bool needs_pv, Pipeline& pipeline, const Tiles& tiles) {
    constexpr int DEPTHS = SCORES / IN_SLICE;
    typename Mma::Words words[DEPTHS] = {};
    const auto exp_word = [&](int depth, int word) {
      float x[IN_WORD];
      UNROLL_FOR (int i = 0; i < IN_WORD; ++i) {
        const int in_slice = Mma::template score_in_word<IN_WORD>(word, i);
        const int at = depth * IN_SLICE + in_slice;
        if constexpr (SPECULATES) x[i] = slice_.exp(softmax_, scores + depth * IN_SLICE, in_slice);
        else if constexpr (HAS_INTEGER_EXP<Config>)
          x[i] =
              fma(scores[at], BITS_IN_OCTAVE * LOG2_E, bits_of_exp2(-offset_[Layout::row_of(at)]));
        else softmax_.exp(x[i] = scores[at], Layout::row_of(at), offset_);
      }
      if constexpr (HAS_INTEGER_EXP<Config>)
        words[depth][word] = pack_bytes(x[0], x[1], x[2], x[3]);
      else if constexpr (FP8_PV) words[depth][word] = pack_fp8(x[0], x[1], x[2], x[3]);
      else words[depth][word] = pack<P, true>(x[0], x[1]);  // row_sum keeps any NaN.
    };
    UNROLL_FOR (int word = 0; word < WORDS; ++word)
      if (needs_pv) exp_word(0, word);
    typename Mma::Rows p;
    typename Mma::template Sums<V> row_sums = {};
    pipeline.for_each_value_operand(tiles, [&](int step, const Operand& values) {
      const int depth = step / COLUMN_GROUPS, group = step % COLUMN_GROUPS;
      if constexpr (SPECULATES)
        if (group == 0)
          slice_.commit(softmax_, scores + depth * IN_SLICE, [&](const float* x) {
            UNROLL_FOR (int word = 0; word < WORDS; ++word)
              words[depth][word] = pack<P, true>(x[2 * word], x[2 * word + 1]);
            rescale();
          });
      if (group == 0) p = Mma::as_rows(words[depth]);
      if (!needs_pv) return;
      if constexpr (HAS_INTEGER_EXP<Config>)
        if (group == 0) Mma::template multiply<Element::E4M3, Element::E4M3>(row_sums, ones(), p);
      Mma::template multiply<V, P>(out_[group], values, p);
      UNROLL_FOR (int word = 0; word < WORDS; ++word)
        if (depth + 1 < DEPTHS && word * COLUMN_GROUPS / WORDS == group) exp_word(depth + 1, word);
    });
    // Each lane of a row has the whole sum.
    if constexpr (HAS_INTEGER_EXP<Config>)
      UNROLL_FOR (int row = 0; row < Layout::ROWS; ++row)
        softmax_.add_sum(row_sums[Layout::register_of(row, 0)] / Layout::LANES_IN_ROW, row);
  }

  DEVICE static Operand ones() {
    Operand x;
    UNROLL_FOR (int i = 0; i < sizeof(x) / sizeof(u32); ++i) x[i] = FP8_ONES;
    return x;
  }

  const StridedAttentionParams& params_;
  const AttentionParams& p_;
  const Geometry& g_;
  const Work work_;
  const int index_;
  const QBlock q_block_;
  const Sequence sequence_;
  Logits<Config, Layout> logits_;
  PvSkip<Config, Layout> pv_skip_;
  OnlineSoftmax<Layout, FP8_PV, SPECULATES ? SPECULATIVE_THRESHOLD : USUAL_RESCALE_THRESHOLD>
      softmax_;
  SpeculativeSlice<P, IN_SLICE> slice_;
  float offset_[Layout::ROWS];
  typename Mma::template Sums<V> out_[COLUMN_GROUPS] = {};
};

}  // namespace sparge
