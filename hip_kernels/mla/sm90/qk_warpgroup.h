// The warpgroup that holds the queries, partly in its registers, and turns each tile into weights.
//
// It holds a tile's weights back until the next tile's product is half through. The summers then
// have the tensor cores while it computes the next softmax.
#pragma once
#include "mla/keys.h"
#include "mla/epilogue.h"
#include "attention/softmax.h"
#include "mla/sm90/pipeline.h"

namespace sparge::mla {

template <class Config, int HELD_COLUMNS>
class Scorer {
  static constexpr Element ELEMENT = Config::ELEMENT;
  static constexpr int HALF_STEPS = HALF / MMA_DEPTH, ROPE_STEPS = ROPE_DIM / MMA_DEPTH;
  static constexpr int HELD_STEPS = HELD_COLUMNS / MMA_DEPTH, OWN_BARRIER = 1;
  // Later, the gatherer would get its slots too late. Earlier, the summers would slow the product.
  static constexpr int FIRST_HANDOVER = 16, SECOND_HANDOVER = 24;
  static_assert(HELD_STEPS >= HALF_STEPS);
  using Scores = float[TILE_KEYS / 2];

 public:
  DEVICE Scorer(const MlaParams& params, Pipeline& pipeline)
      : p_(params), pipeline_(pipeline), softmax_(params.scale) {}

  DEVICE void run() {
    for (bool more = true; more;) {
      load_queries(ropes_.take().slot);
      for (bool is_last = false; !is_last;) {
        const int slot = ropes_.take().slot;
        Scores scores;
        start_dots(scores, slot);
        const Notes& notes = pipeline_.notes[slot];
        const bool needs_mask = any_lane(~notes.all_found() || notes.room < TILE_KEYS);
        is_last = any_lane(notes.ends != NOTHING);
        await_multiplies<0>(scores);
        if (needs_mask)
          mask<Layout>(scores, notes.all_found(), notes.room, pipeline_.rows.first, p_.heads);
        weigh(scores, slot);
      }
      more = any_lane(pipeline_.notes[held_].ends == PIECE);
      store_totals(pipeline_.notes[held_]);
      pass_on_all();
    }
  }

 private:
  // Holds nothing back while it waits, since the gatherer may be waiting for a summer.
  DEVICE int next_half() {
    const auto at = halves_.take();
    Barrier& filled = pipeline_.halves[at.slot].filled;
    if (any_lane(!filled.has_ended(at.parity))) {
      pass_on_all();
      filled.wait(at.parity);
    }
    fence_for_async_reads();
    return at.slot;
  }

  DEVICE void pass_on(int summer) {
    pipeline_.notes[held_].weighed[summer].arrive_if(to_tell_ & 1 << summer);
    to_tell_ &= ~(1 << summer);
  }

  DEVICE void pass_on_all() {
    UNROLL for (int summer = 0; summer < HALVES; ++summer) pass_on(summer);
  }

  DEVICE void hold(int slot) {
    held_ = slot;
    to_tell_ = lane_index() == 0 ? (1 << HALVES) - 1 : 0;
  }

  // Where a lane's part of any operand lies. Kept between tiles, these would fill the registers.
  struct Operands {
    u32 first = opaque(RegisterOperand::address_in(Matrix{0}, Layout::first_row(), 0));

    DEVICE u32 in(Matrix matrix, int step) const {
      return matrix.address + Matrix::moved(first, step * MMA_DEPTH);
    }
  };

  // The summers pass over the queries, so the scorer releases them.
  DEVICE void load_queries(int rope) {
    const Operands own;
    UNROLL for (int half = 0; half < HALVES; ++half) {
      const int slot = next_half();
      UNROLL for (int step = 0; step < ROPE_STEPS * (half == 0); ++step)
        RegisterOperand::load(own.in(pipeline_.rope(rope), step))
            .store(own.in(pipeline_.q(), HALF_STEPS + step));
      UNROLL for (int i = 0; i < HALF_STEPS; ++i) {
        const auto operand = RegisterOperand::load(own.in(pipeline_.half(slot), i));
        if (const int step = half * HALF_STEPS + i; step < HELD_STEPS) q_[step] = operand;
        else operand.store(own.in(pipeline_.q(), i));
      }
      pipeline_.halves[slot].release();
    }
    fence_for_async_reads();
    wait_at_named_barrier(OWN_BARRIER, WARPGROUP);
    hold(rope);
    pass_on_all();
    UNROLL for (float& top : top_) top = minus_infinity();
  }

  DEVICE void start_dots(Scores& scores, int rope) {
    using Add = Mma<ELEMENT, TILE_KEYS, true, false>;
    const Matrix q = pipeline_.q(), k_rope = pipeline_.rope(rope);
    UNROLL for (int half = 0; half < HALVES; ++half) {
      const Matrix k = pipeline_.half(next_half());
      begin_multiplies();
      if (half == 0) {
        Mma<ELEMENT, TILE_KEYS, false, false>::run(scores, q.descriptor(0, HALF),
                                                   k_rope.descriptor(0, 0));
        UNROLL for (int column = MMA_DEPTH; column < ROPE_DIM; column += MMA_DEPTH)
          Add::run(scores, q.descriptor(0, HALF + column), k_rope.descriptor(0, column));
      }
      UNROLL for (int column = 0; column < HALF; column += MMA_DEPTH) {
        const int step = (half * HALF + column) / MMA_DEPTH;
        if (step == FIRST_HANDOVER) pass_on(0);
        if (step == SECOND_HANDOVER) pass_on(1);
        if (step < HELD_STEPS) Add::run(scores, q_[step], k.descriptor(0, column));
        else Add::run(scores, q.descriptor(0, column), k.descriptor(0, column));
      }
      commit_multiplies();
    }
  }

  DEVICE void weigh(Scores& scores, int slot) {
    float own_top[Layout::ROWS], offset[Layout::ROWS];
    find_own_maxima<Layout>(scores, own_top);
    UNROLL for (int row = 0; row < Layout::ROWS; ++row)
      top_[row] = max_number(top_[row], own_top[row]);
    softmax_.follow_maxima(scores, offset);
    Vector<float, 2> corrections = {1, 1};
    if (softmax_.must_rescale()) corrections = {softmax_.correction(0), softmax_.correction(1)};
    pipeline_.notes[slot].corrections[Layout::pair_of_rows()] = corrections;
    UNROLL for (int i = 0; i < TILE_KEYS / 2; ++i)
      softmax_.weigh(scores[i], Layout::row_of(i), offset);

    wait_at_named_barrier(OWN_BARRIER, WARPGROUP);  // Until no warp reads the keys' RoPE
    const Operands own;
    UNROLL for (int step = 0; step < TILE_KEYS / MMA_DEPTH; ++step) {
      RegisterOperand weights;
      UNROLL for (int i = 0; i < 4; ++i)
        weights.pairs[i] = pack<ELEMENT>(scores[8 * step + 2 * i], scores[8 * step + 2 * i + 1]);
      weights.store(own.in(pipeline_.rope(slot), step));
    }
    fence_for_async_reads();
    __syncwarp();
    hold(slot);
  }

  DEVICE void store_totals(Notes& notes) {
    const auto totals = softmax_.finish();
    Vector<float, 2> shares;
    UNROLL for (int i = 0; i < Layout::ROWS; ++i) {
      const int row = Layout::query(i);
      const bool stores = row < pipeline_.rows.count && Layout::first_column() == 0;
      shares[i] = mla::store_totals(p_, notes.sequence, notes.slot, pipeline_.rows.first + row,
                                    stores, totals.inverse_sum[i], totals.lse[i],
                                    Layout::across_row<Top>(top_[i]));
    }
    notes.shares[Layout::pair_of_rows()] = shares;
    __syncwarp();
  }

  const MlaParams& p_;
  Pipeline& pipeline_;
  OnlineSoftmax<Layout, false> softmax_;
  Cursor<HALF_SLOTS> halves_;
  Cursor<ROPE_SLOTS> ropes_;
  int held_ = 0;     // The slot of the latest weights
  u32 to_tell_ = 0;  // In one lane, a bit for each summer that has yet to hear of them
  float top_[Layout::ROWS];
  RegisterOperand q_[HELD_STEPS];
};

}  // namespace sparge::mla
