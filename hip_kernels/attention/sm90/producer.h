// The warp that takes rows from the queue, walks their LUTs and starts every load.
#pragma once
#include "arch/copy/tma.h"
#include "attention/sm90/pipeline.h"
#include "arch/sm90/roles.h"

namespace sparge {

template <class Config>
class Producer {
  static constexpr int SPANS = Pipeline<Config>::SPANS;
  static constexpr bool QUANTIZED = Pipeline<Config>::QUANTIZED, MASKED = Config::MASKED;

  static_assert(Config::STAGES >= 3, "`scrub` reads a K slot's notes after two more are taken.");

  // Where the spans of a tile lie in K and V.
  struct Source {
    int batch, kv_head, first_token[SPANS];
    int slot_with_holes;  // That of its keys, if its values must be scrubbed; or -1
  };

 public:
  DEVICE Producer(const Sm90AttentionParams& params, Pipeline<Config>& pipeline)
      : params_(params), p_(params.common), pipeline_(pipeline) {}

  DEVICE void run() {
    const Geometry& g = p_.geometry;
    Source previous = {-1};
    const int tickets = count_tickets(p_);
    for (int ticket = group_index(); ticket < tickets; ticket = next_work_index(p_.queue, ticket)) {
      const Work work = scheduled_work(p_, ticket);
      const Row row = Row::at(g, work.row(p_));
      // The consumers need one row at least.
      if (MASKED && previous.batch >= 0 && BlockInfo::of(g, row).queries <= 0) continue;
      const int kv_head = row.kv_head(g);
      // Q in registers frees its buffer early. Otherwise it is in use until the row before ends,
      // and K and V must not wait behind it.
      if (Config::Q_IN_REGISTERS) load_q(work);
      TileWalk<Config> walk(p_, row, work.part(p_));
      for (int flags = 0; !(flags & LAST_OF_ROW);) {
        const TileOf<Config> tile = walk.next(g);
        flags = tile.flags;
        const Source source = load_k(tile, row.batch, kv_head, work.row(p_));
        if (previous.batch >= 0) load_v(previous);
        if (!Config::Q_IN_REGISTERS && (flags & FIRST_OF_ROW)) load_q(work);
        previous = source;
      }
    }
    announce_end();
    load_v(previous);
  }

 private:
  DEVICE int free_slot() { return ring_.take_released(pipeline_.slots); }

  // Fills `to` with runs of SPAN tokens.
  template <int DIM, int RUNS>
  DEVICE static void load(SharedMatrix<RUNS * SPAN> to, const TensorMap& from, int batch, int head,
                          const int (&first_token)[RUNS], Barrier& filled) {
    filled.arrive_expecting(RUNS * SPAN * DIM * sizeof(u16));
    UNROLL for (int run = 0; run < RUNS; ++run)
      UNROLL for (int column = 0; column < DIM; column += to.PANEL_COLUMNS)
        load_box(to.address + to.offset(run * SPAN, column), from, batch, head, first_token[run],
                 column, filled);
  }

  // Copies each span's BYTES from an array of `Quantized`. An arrival must follow.
  template <int BYTES>
  DEVICE void load_spans(const void* to, const void* from, const Source& x, Barrier& filled) const {
    UNROLL for (int span = 0; span < SPANS; ++span) {
      const i64 index = span_index(p_, x.batch, x.kv_head, x.first_token[span]);
      load_bytes(shared_address(to) + span * BYTES, static_cast<const u8*>(from) + index * BYTES,
                 BYTES, filled);
    }
  }

  DEVICE void load_q(Work work) {
    pipeline_.q.released.wait(q_.take().parity ^ 1);
    if (!elected()) return;
    pipeline_.q_work = work;
    if constexpr (QUANTIZED) {
      constexpr int BYTES = sizeof(pipeline_.q_data);
      const Vec128* const cells = p_.quantized.q + i64(work.row(p_)) * (BYTES / CELL_BYTES);
      load_bytes(pipeline_.q_matrix().address, cells, BYTES, pipeline_.q.filled);
      pipeline_.q.filled.arrive();
    } else {
      const Geometry& g = p_.geometry;
      const Row row = Row::at(g, work.row(p_));
      const bool packed = MASKED && params_.q_is_varlen;
      const int first = row.first_query(g) + (packed ? sequence_of(g, row.batch).q_start : 0);
      int first_query[Config::WARPGROUPS];
      UNROLL for (int i = 0; i < Config::WARPGROUPS; ++i) first_query[i] = first + i * MMA_ROWS;
      load<Config::QK_DIM>(pipeline_.q_matrix(), params_.q, packed ? 0 : row.batch, row.head,
                           first_query, pipeline_.q.filled);
    }
  }

  DEVICE Source locate(const TileOf<Config>& tile, int batch, int kv_head, int slot) const {
    Source source = {batch, kv_head, {}, -1};
    UNROLL for (int span = 0; span < SPANS; ++span) source.first_token[span] = tile.first_key[span];
    if constexpr (MASKED && !QUANTIZED) {
      const int start = params_.kv_is_varlen ? sequence_of(p_.geometry, batch).k_start : 0;
      if (params_.kv_is_varlen) source.batch = 0;
      UNROLL for (int span = 0; span < SPANS; ++span)  // Before the tensor lie zeros.
        source.first_token[span] = tile.kept[span] ? start + tile.first_key[span] : -SPAN;
      if (tile.flags & HAS_HOLES) source.slot_with_holes = slot;
    }
    return source;
  }

  DEVICE Source load_k(const TileOf<Config>& tile, int batch, int kv_head, int row) {
    const int slot = free_slot();
    const Source source = locate(tile, batch, kv_head, slot);
    Barrier& filled = pipeline_.slots[slot].filled;
    if (elected()) {
      pipeline_.tiles[slot] = tile;
      if (Config::BLOCK_MEANS && (tile.flags & OF_MEANS))
        load_bytes(shared_address(pipeline_.log_weights[slot]), log_weights_of(p_, row, tile),
                   Config::TILE_KEYS * sizeof(u16), filled);
      if constexpr (QUANTIZED) {
        load_spans<SPAN * Config::QK_DIM>(pipeline_.slot_data[slot], p_.quantized.k, source,
                                          filled);
        load_spans<SCALES_IN_SPAN * sizeof(float)>(pipeline_.key_scales[slot],
                                                   p_.quantized.k_scales, source, filled);
        filled.arrive();
      } else {
        load<Config::QK_DIM>(pipeline_.matrix(slot), params_.k, source.batch, source.kv_head,
                             source.first_token, filled);
      }
    }
    return source;
  }

  DEVICE void load_v(const Source& source) {
    const int slot = free_slot();
    Barrier& filled = pipeline_.slots[slot].filled;
    if constexpr (QUANTIZED) {
      if (!elected()) return;
      load_spans<SPAN * Config::V_DIM>(pipeline_.slot_data[slot], p_.quantized.v, source, filled);
      filled.arrive();
    } else {
      const bool has_holes = MASKED && source.slot_with_holes >= 0;
      if (elected())
        load<Config::V_DIM>(pipeline_.matrix(slot), params_.v, source.batch, source.kv_head,
                            source.first_token, has_holes ? pipeline_.to_scrub : filled);
      if constexpr (MASKED)
        if (has_holes) scrub(slot, pipeline_.tiles[source.slot_with_holes].kept);
    }
  }

  // A weight of zero would not hide a NaN, so the values of hidden keys become zeros.
  DEVICE void scrub(int slot, const u64 (&kept)[SPANS]) {
    using Matrix = SharedMatrix<Config::TILE_KEYS>;
    constexpr int CHUNKS = Matrix::PANEL_COLUMNS / VEC_ELEMENTS, STEP = WAVE / CHUNKS;
    __syncwarp();
    pipeline_.to_scrub.wait(scrubs_.take().parity);
    UNROLL_BY(1) for (u32 key = lane_index() / CHUNKS; key < Config::TILE_KEYS; key += STEP) {
      if (kept[key / SPAN] >> key % SPAN & 1) continue;
      UNROLL for (int column = 0; column < Config::V_DIM; column += Matrix::PANEL_COLUMNS) {
        u8* const row = pipeline_.slot_data[slot] + Matrix::offset(key, column);
        reinterpret_cast<Vec128*>(row)[lane_index() % CHUNKS] = {};
      }
    }
    fence_for_async_reads();
    __syncwarp();
    if (elected()) pipeline_.slots[slot].filled.arrive();
  }

  DEVICE void announce_end() {
    const int slot = free_slot();
    if (elected()) {
      pipeline_.tiles[slot].flags = NO_MORE;
      pipeline_.slots[slot].filled.arrive();
    }
  }

  const Sm90AttentionParams& params_;
  const AttentionParams& p_;
  Pipeline<Config>& pipeline_;
  Cursor<Config::STAGES> ring_;
  Cursor<1> q_, scrubs_;
};

}  // namespace sparge
