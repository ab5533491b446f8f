// A PV warpgroup: out += P V, for half the columns of the output.
//
// While it would wait for a tile's P, it dequantizes the same columns of the next FP8 tile.
#pragma once
#include "attention/sm90/output.h"
#include "mla/epilogue.h"
#include "mla/sm90/gather.h"

namespace sparge::mla {

template <class Config>
class PvWarpgroup {
  static constexpr int WIDTH = 128;  // ptxas refuses 256 in a kernel of four warpgroups.
  static constexpr bool IS_FP8 = Config::FP8_COLUMNS;
  using Cache = CacheFormat<Config>;

 public:
  DEVICE PvWarpgroup(const MlaParams& params, Pipeline& pipeline, int half)
      : p_(params), pipeline_(pipeline), half_(half) {}

  DEVICE void run() {
    for (TileEnd ends = ENDS_SPLIT; any_lane(ends == ENDS_SPLIT);) {
      UNROLL_FOR (float& sum : out_) sum = 0;
      skip_queries();
      if (IS_FP8) dequantize_next();
      Float2 out_scales, stats;
      TilePlace place;
      do {
        const auto at = ropes_.advance();
        const int values = own_half(halves_).stage;
        TileInfo& info = pipeline_.info[at.stage];
        if (IS_FP8 && any_lane(info.place.ends == NOT_LAST)) dequantize_next();
        info.p_ready[half_].wait(at.phase);
        const auto corrections = info.corrections[Layout::pair_of_rows()];
        if (any_lane(corrections[0] != 1 || corrections[1] != 1)) scale(corrections);
        start(pipeline_.rope(at.stage), pipeline_.half(values));
        place = info.place;
        // Of these two, only the last tile's are used.
        out_scales = info.out_scales[Layout::pair_of_rows()];
        stats = info.stats[half_][Layout::pair_of_rows()];
        wgmma_wait<0>(out_);
        pipeline_.halves[values].release();
      } while (any_lane(place.ends == NOT_LAST));
      ends = place.ends;
      scale(out_scales);
      store<0>(place.sequence, place.slot, stats[0]);
      store<1>(place.sequence, place.slot, stats[1]);
    }
  }

 private:
  // Advances by a whole tile.
  DEVICE auto own_half(PipelineState<HALF_STAGES>& halves) const {
    const auto first = halves.advance(), second = halves.advance();
    return half_ ? second : first;
  }

  // With FP8 it waits until the queries have been read, so that the next wait for one of their
  // stages cannot see the phase before theirs. Their `dequantized` changes phase as a tile's does.
  DEVICE void skip_queries() {
    const auto at = ropes_.advance();
    own_half(halves_);
    if (!IS_FP8) return;
    TileInfo& info = pipeline_.info[at.stage];
    info.p_ready[half_].wait(at.phase);
    info.dequantized[half_].arrive();
  }

  // The tile that the rings will give next.
  DEVICE void dequantize_next() {
    auto halves = halves_;
    const auto at = own_half(halves);
    TileInfo& info = pipeline_.info[ropes_.stage];
    pipeline_.halves[at.stage].full.wait(at.phase);
    Gather<Cache, HALF>::dequantize(pipeline_.half(at.stage), info, half_ ? HALF : 0);
    if (Config::FP8_COLUMNS > V_DIM && half_ == 0)
      Gather<Cache, ROPE_DIM>::dequantize(pipeline_.rope(ropes_.stage), info, V_DIM);
    info.dequantized[half_].arrive();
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

  // `stat` is the LSE in the first warpgroup, and the largest logit in the second.
  template <int R>
  DEVICE void store(int sequence, int slot, float stat) const {
    const int row = Layout::query(R);
    const RowGroup& rows = pipeline_.rows;
    Output to = output_of(p_, sequence, slot, rows.first + row, row < rows.count);
    to.out = static_cast<u16*>(to.out) + half_ * HALF * (to.is_partial ? 2 : 1);
    if (half_) to.lse = max_logit_of(p_, to);
    store_query<Config::ELEMENT, R>(to, HALF, out_, stat);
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
