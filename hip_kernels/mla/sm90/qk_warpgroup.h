// The QK warpgroup: it holds Q, partly in registers, and computes S and P for each tile.
//
// It signals that a tile's P is ready only late in the next tile: to one PV warpgroup when half of
// the QK is done, and to the other after the row maxima. They then use the tensor cores while it
// computes the softmax. Earlier signals would slow QK down, and later ones starve the producer.
#pragma once
#include "attention/softmax.h"
#include "mla/epilogue.h"
#include "mla/kv.h"
#include "mla/sm90/pipeline.h"

namespace sparge::mla {

template <class Config, int REGISTER_COLUMNS>
class QkWarpgroup {
  static constexpr Element ELEMENT = Config::ELEMENT;
  static constexpr int HALF_STEPS = HALF / MMA_DEPTH,
                       ROPE_STEPS = (Config::QK_DIM - V_DIM) / MMA_DEPTH;
  static constexpr int REGISTER_STEPS = REGISTER_COLUMNS / MMA_DEPTH, NAMED_BARRIER = 1;
  static constexpr int SHARED_ROPE = V_DIM - REGISTER_COLUMNS;  // Its column in `Pipeline::q`
  static_assert(SHARED_ROPE + ROPE_DIM <= HALF);
  static constexpr bool IS_FP8 = Config::FP8_COLUMNS;
  using Scores = float[TILE_KEYS / 2];

 public:
  DEVICE QkWarpgroup(const MlaParams& params, Pipeline& pipeline)
      : p_(params), pipeline_(pipeline), softmax_(logit_scale(params)) {}

  DEVICE void run() {
    for (bool more = true; more;) {
      load_queries(ropes_.advance().stage);
      for (bool is_last = false; !is_last;) {
        const auto at = ropes_.advance();
        const int stage = at.stage;
        Scores scores;
        issue_qk(scores, at);
        const TileInfo& info = pipeline_.info[stage];
        const u64 valid = info.valid_bits();
        const TilePlace place = info.place;
        const bool needs_mask = any_lane((~valid != 0) | (place.causal_end < TILE_KEYS));
        is_last = any_lane(place.ends != NOT_LAST);
        wgmma_wait<1>();
        signal_p(0);
        wgmma_wait<0>(scores);
        if (needs_mask)
          mask<Layout>(scores, valid, place.causal_end, pipeline_.rows.first, p_.heads);
        softmax(scores, stage);
      }
      more = any_lane(pipeline_.info[p_stage_].place.ends == ENDS_SPLIT);
      publish_stats(pipeline_.info[p_stage_]);
      signal_all();
    }
  }

 private:
  // Makes the stores of this warp, and those that it has waited for, visible to wgmma.
  DEVICE static void fence() {
    fence_proxy_async();
    __syncwarp();
  }

  // Waits for a half of a tile, and returns its stage. Signals let the PV warpgroups use the
  // time. The fences are for dequantized keys and the previous tile's P. See docs/dev/races.md.
  DEVICE int next_keys(PipelineState<ROPE_STAGES> tile, int half) {
    const auto at = halves_.advance();
    Mbarrier& ready =
        IS_FP8 ? pipeline_.info[tile.stage].dequantized[half] : pipeline_.halves[at.stage].full;
    const u32 phase = IS_FP8 ? tile.phase : at.phase;
    if (any_lane(!ready.test(phase))) {
      if (half == 0) fence();
      signal_p(0);
      if (Config::SCALES == FLOAT_SCALES) signal_p(1);  // Those take longest to apply.
      ready.wait(phase);
    }
    if (IS_FP8 || half == 0) fence();
    return at.stage;
  }

  DEVICE void signal_p(int half) {
    pipeline_.info[p_stage_].p_ready[half].arrive_if(pending_ & 1 << half);
    pending_ &= ~(1 << half);
  }

  DEVICE void signal_all() {
    fence();
    UNROLL_FOR (int half = 0; half < HALVES; ++half) signal_p(half);
  }

  DEVICE void defer_signal(int stage) {
    p_stage_ = stage;
    pending_ = lane_index() == 0 ? (1 << HALVES) - 1 : 0;
  }

  // A lane's ldmatrix addresses. They are opaque, or they would be hoisted and fill the registers.
  struct Operands {
    u32 first = opaque(Fragment::address_in(Matrix{0}, Layout::first_row(), 0));

    DEVICE u32 in(Matrix matrix, int step) const {
      return matrix.address + Matrix::advance(first, step * MMA_DEPTH);
    }
  };

  // The PV warpgroups skip the queries' stages, so this warpgroup releases them.
  DEVICE void load_queries(int rope) {
    const Operands address;
    UNROLL_FOR (int half = 0; half < HALVES; ++half) {
      const int stage = halves_.consumer_wait(pipeline_.halves);
      UNROLL_FOR (int step = 0; step < ROPE_STEPS * (half == 0); ++step)
        Fragment::ldmatrix(address.in(pipeline_.rope(rope), step))
            .stmatrix(address.in(pipeline_.q(), SHARED_ROPE / MMA_DEPTH + step));
      UNROLL_FOR (int i = 0; i < HALF_STEPS; ++i) {
        const auto operand = Fragment::ldmatrix(address.in(pipeline_.half(stage), i));
        if (const int step = half * HALF_STEPS + i; step < REGISTER_STEPS) q_[step] = operand;
        else operand.stmatrix(address.in(pipeline_.q(), step - REGISTER_STEPS));
      }
      pipeline_.halves[stage].release();
    }
    fence_proxy_async();
    bar_sync(NAMED_BARRIER, WARPGROUP);
    defer_signal(rope);
    signal_all();
    UNROLL_FOR (float& x : max_score_) x = minus_infinity();
  }

  template <class A>
  DEVICE static void multiply(Scores& scores, bool is_first, const A& a, u64 b) {
    if (is_first) Wgmma<ELEMENT, TILE_KEYS, false, false>::run(scores, a, b);
    else Wgmma<ELEMENT, TILE_KEYS, true, false>::run(scores, a, b);
  }

  DEVICE void issue_qk(Scores& scores, PipelineState<ROPE_STAGES> tile) {
    const Matrix q = pipeline_.q(), k_rope = pipeline_.rope(tile.stage);
    UNROLL_FOR (int half = 0; half < HALVES; ++half) {
      const Matrix k = pipeline_.half(next_keys(tile, half));
      wgmma_fence();
      UNROLL_FOR (int column = 0; column < ROPE_STEPS * MMA_DEPTH * !half; column += MMA_DEPTH)
        multiply(scores, column == 0, q.descriptor(0, SHARED_ROPE + column),
                 k_rope.descriptor(0, column));
      UNROLL_FOR (int column = 0; column < HALF; column += MMA_DEPTH) {
        const int step = (half * HALF + column) / MMA_DEPTH;
        const u64 keys = k.descriptor(0, column);
        if (step < REGISTER_STEPS) multiply(scores, ROPE_STEPS + step == 0, q_[step], keys);
        else multiply(scores, false, q.descriptor(0, (step - REGISTER_STEPS) * MMA_DEPTH), keys);
      }
      wgmma_commit();
    }
  }

  DEVICE void softmax(Scores& scores, int stage) {
    float tile_max[Layout::ROWS], offset[Layout::ROWS];
    thread_row_max<Layout>(scores, tile_max);
    UNROLL_FOR (int row = 0; row < Layout::ROWS; ++row)
      max_score_[row] = fmax(max_score_[row], tile_max[row]);
    softmax_.update_max(scores, offset);
    signal_p(1);
    Float2 corrections = {1, 1};
    if (softmax_.must_rescale()) corrections = {softmax_.correction(0), softmax_.correction(1)};
    pipeline_.info[stage].corrections[Layout::pair_of_rows()] = corrections;
    UNROLL_FOR (int i = 0; i < TILE_KEYS / 2; ++i)
      softmax_.exp(scores[i], Layout::row_of(i), offset);

    if (ROPE_STEPS) bar_sync(NAMED_BARRIER, WARPGROUP);  // Until no warp reads the keys' RoPE
    const Operands address;
    UNROLL_FOR (int step = 0; step < TILE_KEYS / MMA_DEPTH; ++step) {
      Fragment p;
      UNROLL_FOR (int i = 0; i < 4; ++i)
        p.pairs[i] = pack<ELEMENT>(scores[8 * step + 2 * i], scores[8 * step + 2 * i + 1]);
      p.stmatrix(address.in(pipeline_.rope(stage), step));
    }
    defer_signal(stage);
  }

  // The PV warpgroups store these, since a fence here would wait for stores to global memory.
  DEVICE void publish_stats(TileInfo& info) {
    const auto stats = softmax_.finish();
    Float2 out_scales, lse, max_logits;
    UNROLL_FOR (int i = 0; i < Layout::ROWS; ++i) {
      out_scales[i] = stats.inverse_sum[i], lse[i] = stats.lse[i];
      if (info.place.slot == NO_SLOT)
        finish_row(p_, pipeline_.rows.first + Layout::query(i), out_scales[i], lse[i]);
      max_logits[i] = Layout::reduce_row<FMax>(max_score_[i]) * logit_scale(p_);
    }
    const int pair = Layout::pair_of_rows();
    info.out_scales[pair] = out_scales;
    info.stats[0][pair] = lse, info.stats[1][pair] = max_logits;
  }

  const MlaParams& p_;
  Pipeline& pipeline_;
  OnlineSoftmax<Layout, false> softmax_;
  PipelineState<HALF_STAGES> halves_;
  PipelineState<ROPE_STAGES> ropes_;
  int p_stage_ = 0;  // The stage of the latest P
  u32 pending_ = 0;  // In lane 0: a bit for each PV warpgroup that still needs the signal
  float max_score_[Layout::ROWS];
  Fragment q_[REGISTER_STEPS];
};

}  // namespace sparge::mla
