// The Loader for whole K blocks: one warp, of which one lane issues bulk copies.
#pragma once
#include "arch/copy/tma.h"
#include "attention/sm90/pipeline.h"

namespace sparge {

template <class Config>
class TmaLoader {
  static constexpr int SPANS = Pipeline<Config>::SPANS;
  static constexpr bool K_IN_SPANS = Pipeline<Config>::K_IN_SPANS, MASKED = Config::MASKED;
  static constexpr bool V_IN_SPANS = is_byte(Config::V_ELEMENT);

  static_assert(Config::STAGES >= 3, "`load_v` reads the tile of a K stage two stages later.");

 public:
  using Params = Sm90AttentionParams;
  static constexpr int WARPS = 1;

  // The coordinates of a tile's spans in K and V.
  struct Source {
    int batch, kv_head, first_token[SPANS];
    int stage_with_holes;  // The tile's K stage if V needs zeroing, or else -1
  };

  DEVICE TmaLoader(const Params& params, Pipeline<Config>& pipeline)
      : params_(params), p_(params.common), pipeline_(pipeline) {}

  DEVICE int next_work(int work_index) const { return next_work_index(p_.queue, work_index); }

  DEVICE void load_q(Work work) {
    pipeline_.q.empty.wait(q_state_.advance().phase ^ 1);
    if (!elect_sync()) return;
    pipeline_.q_work = work;
    if constexpr (K_IN_SPANS) {
      constexpr int BYTES = sizeof(pipeline_.q_data);
      const Vec128* const vecs = p_.quantized.q + i64(work.q_block(p_)) * (BYTES / VEC_BYTES);
      cp_async_bulk(pipeline_.q_matrix().address, vecs, BYTES, pipeline_.q.full);
      pipeline_.q.full.arrive();
    } else {
      const Geometry& g = p_.geometry;
      const QBlock q_block = QBlock::at(g, work.q_block(p_));
      const bool is_varlen = MASKED && params_.q_is_varlen;
      const int first =
          q_block.first_query(g) + (is_varlen ? sequence_of(g, q_block.batch).q_start : 0);
      int first_query[Config::WARPGROUPS];
      UNROLL_FOR (int i = 0; i < Config::WARPGROUPS; ++i) first_query[i] = first + i * MMA_ROWS;
      load<Config::QK_DIM>(pipeline_.q_matrix(), params_.q, is_varlen ? 0 : q_block.batch,
                           q_block.head, first_query, pipeline_.q.full);
    }
  }

  DEVICE Source load_k(const TileOf<Config>& tile, KvLayout kv, int q_block) {
    const int stage = acquire_stage();
    const Source source = locate(tile, kv, stage);
    Mbarrier& full = pipeline_.stages[stage].full;
    if (elect_sync()) {
      pipeline_.describe(stage, p_, q_block, tile);
      if constexpr (K_IN_SPANS) {
        load_spans<SPAN * Config::QK_DIM>(pipeline_.stage_data[stage], p_.quantized.k, kv,
                                          tile.first_key, full);
        load_spans<SCALES_IN_SPAN * sizeof(float)>(pipeline_.key_scales[stage],
                                                   p_.quantized.k_scales, kv, tile.first_key, full);
        full.arrive();
      } else {
        load<Config::QK_DIM>(pipeline_.keys(stage), params_.k, source.batch, source.kv_head,
                             source.first_token, full);
      }
    }
    return source;
  }

  DEVICE void load_v(const Source& source) {
    const int stage = acquire_stage();
    Mbarrier& full = pipeline_.stages[stage].full;
    if constexpr (V_IN_SPANS) {
      if (!elect_sync()) return;
      load_spans<SPAN * Config::V_DIM>(pipeline_.stage_data[stage], p_.quantized.v,
                                       {source.batch, source.kv_head}, source.first_token, full);
      full.arrive();
    } else {
      const bool has_holes = MASKED && source.stage_with_holes >= 0;
      if (elect_sync())
        load<Config::V_DIM>(pipeline_.values(stage), params_.v, source.batch, source.kv_head,
                            source.first_token, has_holes ? pipeline_.v_arrived : full);
      if constexpr (MASKED)
        if (has_holes) zero_masked_values(stage, pipeline_.tiles[source.stage_with_holes].kept);
    }
  }

  DEVICE void announce_end() {
    const int stage = acquire_stage();
    if (elect_sync()) {
      pipeline_.tiles[stage].flags = END_OF_WORK;
      pipeline_.stages[stage].full.arrive();
    }
  }

 private:
  DEVICE int acquire_stage() { return state_.producer_acquire(pipeline_.stages); }

  // Fills `to` with BOXES times SPAN tokens.
  template <int DIM, int BOXES>
  DEVICE static void load(SwizzledMatrix<BOXES * SPAN> to, const TensorMap& from, int batch,
                          int head, const int (&first_token)[BOXES], Mbarrier& full) {
    full.arrive_expect_tx(BOXES * SPAN * DIM * sizeof(u16));
    UNROLL_FOR (int box = 0; box < BOXES; ++box)
      UNROLL_FOR (int column = 0; column < DIM; column += to.PANEL_COLUMNS)
        tma_load(to.address + to.offset(box * SPAN, column), from, batch, head, first_token[box],
                 column, full);
  }

  // Copies each span's BYTES from an array of `Quantized`. An arrival must follow.
  template <int BYTES>
  DEVICE void load_spans(const void* to, const void* from, KvLayout kv,
                         const int (&first_key)[SPANS], Mbarrier& full) const {
    UNROLL_FOR (int span = 0; span < SPANS; ++span) {
      const i64 index = kv.span_index(p_, first_key[span]);
      cp_async_bulk(shared_address(to) + span * BYTES, static_cast<const u8*>(from) + index * BYTES,
                    BYTES, full);
    }
  }

  DEVICE Source locate(const TileOf<Config>& tile, KvLayout kv, int stage) const {
    Source source = {kv.batch, kv.kv_head, {}, -1};
    UNROLL_FOR (int span = 0; span < SPANS; ++span) source.first_token[span] = tile.first_key[span];
    if constexpr (MASKED && !V_IN_SPANS) {
      const int start = kv.tma_token(p_.geometry, params_.kv_is_varlen);
      source.batch = kv.tma_batch(params_.kv_is_varlen);
      UNROLL_FOR (int span = 0; span < SPANS; ++span)  // TMA reads zeros at negative tokens.
        source.first_token[span] = tile.kept[span] ? start + tile.first_key[span] : -SPAN;
      if (tile.flags & HAS_HOLES) source.stage_with_holes = stage;
    }
    return source;
  }

  // P = 0 does not cancel a NaN in V, so the values of masked keys must be zeros.
  DEVICE void zero_masked_values(int stage, const u64 (&kept)[SPANS]) {
    __syncwarp();
    pipeline_.v_arrived.wait(v_arrivals_.advance().phase);
    zero_rows<Config::TILE_KEYS, Config::V_DIM>(pipeline_.stage_data[stage], kept);
    if (elect_sync()) pipeline_.stages[stage].full.arrive();
  }

  const Params& params_;
  const AttentionParams& p_;
  Pipeline<Config>& pipeline_;
  PipelineState<Config::STAGES> state_;
  PipelineState<1> q_state_, v_arrivals_;
};

}  // namespace sparge
