// The CDNA main loop. A workgroup computes one row, and each of its waves 32 of the queries.
//
// It takes scores^T = K Q^T and out^T += V^T weights^T. A lane then holds one query throughout, and
// the weights are already in the layout of an operand. While one of K and V is read from LDS, the
// other is replaced there. The exponentials run under the second product. What is left of the
// softmax runs under the products of another workgroup's wave on the same SIMD.
#pragma once
#include "attention/warp/output.h"
#include "attention/warp/staging.h"
#include "attention/logits.h"
#include "attention/mask.h"
#include "attention/pv_skip.h"

namespace sparge {

template <class Config>
class MainLoop {
  static constexpr Element ELEMENT = Config::ELEMENT;
  static constexpr bool QUANTIZED = is_byte(Config::QK_ELEMENT);
  static constexpr int KEYS = Config::TILE_KEYS, AHEAD = Config::PREFETCH_DEPTH;
  static constexpr int IN_WORD = QUANTIZED ? 4 : 2, DEPTH = MMA_DEPTH * IN_WORD / 2;
  static constexpr int Q_STEPS = Config::QK_DIM / DEPTH;
  using Layout = AccumulatorLayout;
  using Softmax = OnlineSoftmax<Layout, QUANTIZED>;
  using K = Either<QUANTIZED, ByteTile<Config, SPAN, Config::QK_DIM, false>, KeyTile<Config>>;
  using V = Either<QUANTIZED, ByteTile<Config, Config::V_DIM, SPAN, true>, ValueTile<Config>>;
  using Dots = typename Logits<Config, Layout>::Dot[KEYS / 2];
  using Scores = float[KEYS / 2];
  using KvTile = TileOf<Config>;
  static constexpr float LOG_GAIN = QUANTIZED ? LOG_FP8_MAX : LOG_GAIN_FOR<ELEMENT>;

 public:
  DEVICE MainLoop(const StridedAttentionParams& params, Work work)
      : in_(params.operands), p_(params.common), g_(p_.geometry), work_(work),
        index_(uniform(work.row(p_))), row_(Row::at(g_, index_)),
        sequence_(sequence_of<Config::MASKED>(g_, row_.batch)),
        logits_(p_), softmax_(logits_.scale_left(), LOG_GAIN) {}

  DEVICE void run() {
    if (Config::MASKED && row_.first_query(g_) >= sequence_.sq) return;
    load_q();
    logits_.open_row(index_);
    judge_.open_row(p_, index_, logits_.scale_left());
    const Head keys = kv_head<Config::QK_DIM>(in_.k, p_.quantized.k, in_.dim);
    const Head values = kv_head<Config::V_DIM>(in_.v, p_.quantized.v, p_.v_dim);
    TileWalk<Config> walk(p_, row_, uniform(work_.part(p_)));
    KvTile tile = walk.next(g_), next = walk.next(g_);
    K k(keys, part(keys, tile));
    V v(values, part(values, tile));
    UNROLL for (int chore = 0; chore < K::CHORES; ++chore) k.do_chore(chore, part(keys, next));
    group_barrier();
    UNROLL for (int step = 0; step < AHEAD; ++step) operands_[step] = K::operand(step);

    // Past the row's end the walk gives empty tiles, whose loads touch nothing outside the head.
    for (bool last = false; !last;) {
      const KvTile after_next = walk.next(g_);
      const KeyScales<Config, Layout> key_scales(
          p_.quantized.k_scales + own_span(tile.first_key[0]) * SCALES_IN_SPAN);
      Dots dots;
      multiply_keys(dots, v, part(values, next));
      Scores scores;
      logits_.transform(scores, dots, tile, key_scales);
      if (tile.flags & NEEDS_MASK) mask<Layout>(scores, tile, g_.sk);
      if (Config::BLOCK_MEANS && (tile.flags & OF_MEANS))
        add_log_weights<Layout>(scores, log_weights_of(p_, index_, tile), logits_.scale_left());
      const bool matters = !Config::HAS_PVTHRESHD || any_lane(judge_.matters(scores));
      if (matters) {
        softmax_.follow_maxima(scores, offset_);
        if (softmax_.must_rescale())
          rescale_accumulators<Config::WAVES_PER_SIMD == 1>(out_, softmax_);
      }
      add_weighted_values(scores, matters, k, part(keys, after_next));
      last = tile.flags & LAST_OF_ROW;
      tile = next;
      next = after_next;
    }
    store_output<Config, V>(p_, work_, out_, softmax_.finish());
  }

 private:
  DEVICE i64 own_span(int key) const { return span_index(p_, row_.batch, row_.kv_head(g_), key); }

  template <int DIM>
  DEVICE Head kv_head(const Tensor& x, const Vec128* quantized, int dim) const {
    if (QUANTIZED)
      return {quantized + own_span(0) * (SPAN * DIM / CELL_BYTES), DIM / 2,
              p_.quantized.spans * SPAN, DIM / 2};
    const bool whole = Config::BLOCK_MEANS || !Config::MASKED;
    const int keys = whole ? count_keys<Config::BLOCK_MEANS>(g_) : sequence_.end_key;
    return {token_address(x, row_.batch, row_.kv_head(g_), 0, sequence_.k_start),
            u32(x.token_stride), keys, dim};
  }

  DEVICE static Head::Run part(const Head& head, const KvTile& tile) {
    const int first = QUANTIZED ? tile.first_key[0] & -SPAN : tile.first_key[0];
    if constexpr (Config::MASKED) return head.run(first, KEYS, tile.kept[0]);
    else return head.run(first, KEYS);
  }

  DEVICE void load_q() {
    const int first = uniform(thread_index() / WAVE) * MMA_SIDE;
    if constexpr (QUANTIZED) {
      const i64 start = (i64(index_) * g_.blkq + first) * (Config::QK_DIM / CELL_BYTES);
      const Cell* const cells = reinterpret_cast<const Cell*>(p_.quantized.q + start);
      UNROLL for (int step = 0; step < Q_STEPS; ++step)
        q_[step] = cells[cell_index<Config::QK_DIM>(mma_row(), 2 * step + mma_half())];
    } else {
      const Head head(token_address(in_.q, row_.batch, row_.head, 0, sequence_.q_start),
                      in_.q.token_stride, sequence_.sq, in_.dim);
      const Head::Run queries = head.run(row_.first_query(g_) + first, MMA_SIDE);
      UNROLL for (int step = 0; step < Q_STEPS; ++step)
        q_[step] = queries.load(head.offset(mma_row(), step * MMA_DEPTH + mma_half() * CELL));
    }
  }

  template <Element A, Element B, class Sums>
  DEVICE static void multiply_cells(Sums& sums, Cell a, Cell b) {
    if constexpr (QUANTIZED) multiply_add_bytes<A, B>(sums, a, b);
    else multiply_add<A>(sums, a, b);
  }

  // Calls `multiply(step, operand)` for each operand of the Current tile, and meanwhile brings the
  // `other` one into LDS. Reads run AHEAD steps early, straight into the other tile, so the barrier
  // that parts the two comes while there is still work in hand.
  template <class Current, int VECTOR_OPS, class Other, class Multiply>
  DEVICE void sweep(Other& other, const Head::Run& to_load, Multiply multiply) {
    constexpr int HANDOVER = Current::STEPS - AHEAD;
    constexpr int CHORES_IN_STEP = ceil_div(Other::CHORES, HANDOVER);
    static_assert(HANDOVER > 0 && Current::STEPS % AHEAD == 0);
    if (Config::RAISE_PRIORITY) __builtin_amdgcn_s_setprio(1);
    end_batch();
    UNROLL for (int step = 0; step < Current::STEPS; ++step) {
      Cell& operand = operands_[step % AHEAD];
      multiply(step, operand);
      UNROLL for (int chore = 0; chore < Other::CHORES; ++chore)
        if (chore / CHORES_IN_STEP == step) other.do_chore(chore, to_load);
      end_step<VECTOR_OPS>();
      if (step == HANDOVER) group_barrier();
      operand = step < HANDOVER ? Current::operand(step + AHEAD) : Other::operand(step - HANDOVER);
      end_batch();
    }
    if (Config::RAISE_PRIORITY) __builtin_amdgcn_s_setprio(0);
  }

  DEVICE void multiply_keys(Dots& dots, V& v, const Head::Run& next_values) {
    constexpr int VECTOR_OPS = 4;  // What a chore of V takes
    constexpr Element QK = Config::QK_ELEMENT;
    AccumulatorFor<QK> sums[K::GROUPS] = {};
    sweep<K, VECTOR_OPS>(v, next_values, [&](int step, Cell keys) {
      multiply_cells<QK, QK>(sums[step % K::GROUPS], keys, q_[step / K::GROUPS]);
    });
    UNROLL for (int i = 0; i < KEYS / 2; ++i) dots[i] = element(sums, i);
  }

  // Each DEPTH keys are weighed under the products of those before them. A wave to which the tile
  // does not matter still does its chores.
  DEVICE void add_weighted_values(Scores& scores, bool matters, K& k, const Head::Run& next_keys) {
    constexpr int DEPTHS = KEYS / DEPTH, WORDS = CELL / 2;
    Cell weights[DEPTHS] = {};
    const auto weigh_word = [&](int depth, int word) {
      float* const x = scores + (depth * WORDS + word) * IN_WORD;
      UNROLL for (int i = 0; i < IN_WORD; ++i) softmax_.weigh(x[i], 0, offset_);
      if constexpr (QUANTIZED) weights[depth][word] = pack_fp8(x[0], x[1], x[2], x[3]);
      else weights[depth][word] = pack<ELEMENT, true>(x[0], x[1]);  // The sum keeps any NaN.
    };
    UNROLL for (int word = 0; word < WORDS; ++word)
      if (matters) weigh_word(0, word);
    // A third of what a pair of weights takes, with the slow exponentials among them
    constexpr int VECTOR_OPS = 3 * ceil_div(WORDS, V::GROUPS);
    sweep<V, VECTOR_OPS>(k, next_keys, [&](int step, Cell values) {
      if (!matters) return;
      const int depth = step / V::GROUPS, group = step % V::GROUPS;
      multiply_cells<Config::V_ELEMENT, Element::E4M3>(out_[group], values, weights[depth]);
      UNROLL for (int word = 0; word < WORDS; ++word)
        if (depth + 1 < DEPTHS && word * V::GROUPS / WORDS == group) weigh_word(depth + 1, word);
    });
  }

  const Operands& in_;
  const AttentionParams& p_;
  const Geometry& g_;
  const Work work_;
  const int index_;
  const Row row_;
  const Sequence sequence_;
  Logits<Config, Layout> logits_;
  TileJudge<Config, Layout> judge_;
  Softmax softmax_;
  float offset_[Layout::ROWS];
  Cell q_[Q_STEPS], operands_[AHEAD];
  Accumulator out_[V::GROUPS] = {};
};

}  // namespace sparge
