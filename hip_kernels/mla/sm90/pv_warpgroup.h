// A PV warpgroup: out += P V, for half the columns of the output.
#pragma once
#include "attention/sm90/output.h"
#include "mla/epilogue.h"
#include "mla/sm90/pipeline.h"

namespace sparge::mla {

template <class Config>
class PvWarpgroup {
  static constexpr int WIDTH = 128;  // ptxas refuses 256 in a kernel of four warpgroups.

 public:
  DEVICE PvWarpgroup(const MlaParams& params, Pipeline& pipeline, int half)
      : p_(params), pipeline_(pipeline), half_(half) {}

  DEVICE void run() {
    for (TileEnd ends = ENDS_SPLIT; any_lane(ends == ENDS_SPLIT);) {
      UNROLL_FOR (float& sum : out_) sum = 0;
      ropes_.advance(), next_half();  // Skips the queries' stages.
      Float2 out_scales;
      TilePlace place;
      do {
        const auto at = ropes_.advance();
        const int values = next_half();
        TileInfo& info = pipeline_.info[at.stage];
        info.p_ready[half_].wait(at.phase);
        const auto corrections = info.corrections[Layout::pair_of_rows()];
        if (any_lane(corrections[0] != 1 || corrections[1] != 1)) scale(corrections);
        start(pipeline_.rope(at.stage), pipeline_.half(values));
        place = info.place;
        out_scales = info.out_scales[Layout::pair_of_rows()];  // Only the last tile's are used.
        wgmma_wait<0>(out_);
        pipeline_.halves[values].release();
      } while (any_lane(place.ends == NOT_LAST));
      ends = place.ends;
      scale(out_scales);
      store<0>(place.sequence, place.slot);
      store<1>(place.sequence, place.slot);
    }
  }

 private:
  DEVICE int next_half() {
    const int first = halves_.advance().stage, second = halves_.advance().stage;
    return half_ ? second : first;
  }

  DEVICE void scale(Float2 factors) {
    UNROLL_FOR (int i = 0; i < HALF / 2; ++i) out_[i] *= factors[Layout::row_of(i)];
  }

  DEVICE void start(Matrix p, Matrix values) {
    fence_operand(out_);
    wgmma_fence();
    UNROLL_FOR (int key = 0; key < TILE_KEYS; key += MMA_DEPTH)
      UNROLL_FOR (int column = 0; column < HALF; column += WIDTH)
        Wgmma<Config::ELEMENT, WIDTH, true, true>::run(out_ + column / 2, p.descriptor(0, key),
                                                       values.descriptor(key, column));
    wgmma_commit();
  }

  template <int R>
  DEVICE void store(int sequence, int slot) const {
    const int row = Layout::query(R);
    const RowGroup& rows = pipeline_.rows;
    Output to = output_of(p_, sequence, slot, rows.first + row, row < rows.count);
    to.out = static_cast<u16*>(to.out) + half_ * HALF * (to.is_partial ? 2 : 1);
    to.lse = nullptr;  // The QK warpgroup has stored it.
    store_query<Config::ELEMENT, R>(to, HALF, out_, 0);
    __syncwarp();  // Or ptxas would treat the whole loop as divergent.
  }

  const MlaParams& p_;
  Pipeline& pipeline_;
  const int half_;
  PipelineState<HALF_STAGES> halves_;
  PipelineState<ROPE_STAGES> ropes_;
  float out_[HALF / 2];
};

}  // namespace sparge::mla
