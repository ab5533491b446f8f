// A warpgroup that holds half the columns of the output, and adds each tile's weighted values.
#pragma once
#include "mla/epilogue.h"
#include "mla/sm90/pipeline.h"
#include "attention/sm90/output.h"

namespace sparge::mla {

template <class Config>
class Summer {
  static constexpr int WIDTH = 128;  // ptxas refuses 256 in a kernel of four warpgroups.

 public:
  DEVICE Summer(const MlaParams& params, Pipeline& pipeline, int half)
      : p_(params), pipeline_(pipeline), half_(half) {}

  DEVICE void run() {
    for (Ending ends = PIECE; any_lane(ends == PIECE);) {
      UNROLL for (float& sum : out_) sum = 0;
      ropes_.take(), next_half();  // The queries
      Vector<float, 2> shares;
      int sequence, slot;
      do {
        const auto at = ropes_.take();
        const int values = next_half();
        Notes& notes = pipeline_.notes[at.slot];
        notes.weighed[half_].wait(at.parity);
        const auto corrections = notes.corrections[Layout::pair_of_rows()];
        if (any_lane(corrections[0] != 1 || corrections[1] != 1)) scale(corrections);
        start(pipeline_.rope(at.slot), pipeline_.half(values));
        ends = notes.ends, sequence = notes.sequence, slot = notes.slot;
        shares = notes.shares[Layout::pair_of_rows()];  // Only those of the last tile count.
        await_multiplies<0>(out_);
        pipeline_.halves[values].release();
      } while (any_lane(ends == NOTHING));
      scale(shares);
      store<0>(sequence, slot);
      store<1>(sequence, slot);
    }
  }

 private:
  DEVICE int next_half() {
    const int first = halves_.take().slot, second = halves_.take().slot;
    return half_ ? second : first;
  }

  DEVICE void scale(Vector<float, 2> factors) {
    UNROLL for (int i = 0; i < HALF / 2; ++i) out_[i] *= factors[Layout::row_of(i)];
  }

  DEVICE void start(Matrix weights, Matrix values) {
    pin(out_);
    begin_multiplies();
    UNROLL for (int key = 0; key < TILE_KEYS; key += MMA_DEPTH)
      UNROLL for (int column = 0; column < HALF; column += WIDTH)
        Mma<Config::ELEMENT, WIDTH, true, true>::run(
            out_ + column / 2, weights.descriptor(0, key), values.descriptor(key, column));
    commit_multiplies();
  }

  template <int R>
  DEVICE void store(int sequence, int slot) const {
    const int row = Layout::query(R);
    const RowGroup& rows = pipeline_.rows;
    Destination to = destination(p_, sequence, slot, rows.first + row, row < rows.count);
    to.out = static_cast<u16*>(to.out) + half_ * HALF * (to.is_partial ? 2 : 1);
    to.lse = nullptr;  // The scorer has stored it.
    store_query<Config::ELEMENT, R>(to, HALF, out_, 0);
    __syncwarp();  // Or ptxas would take the whole loop for divergent.
  }

  const MlaParams& p_;
  Pipeline& pipeline_;
  const int half_;
  Cursor<HALF_SLOTS> halves_;
  Cursor<ROPE_SLOTS> ropes_;
  float out_[HALF / 2];
};

}  // namespace sparge::mla
