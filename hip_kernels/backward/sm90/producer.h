// One warp takes work from the queue and walks its tiles, and one of its lanes issues bulk copies.
#pragma once
#include "backward/sm90/pipeline.h"

namespace sparge {

template <class Config>
class BackwardProducer {
  using Pipeline = BackwardPipeline<Config>;
  static constexpr bool OWNS_KEYS = Config::OWNS_KEYS, MASKED = Config::MASKED;

 public:
  DEVICE BackwardProducer(const Sm90BackwardParams& params, Pipeline& pipeline)
      : params_(params), p_(params.common), pipeline_(pipeline) {}

  DEVICE void run(int worker) {
    for (int i = worker; i < *p_.queue.work_count; i = next_work_index()) {
      BackwardWalk<Config> walk(p_, p_.queue.work[i]);
      // The own buffer may be busy until the previous work ends, so a tile goes before it.
      for (bool is_first = true;; is_first = false) {
        const BackwardTile tile = walk.next(p_);
        load_tile(tile, i);
        if (is_first) load_own(tile);
        if (tile.flags & LAST_TILE) break;
      }
    }
    load_tile({LAST_TILE | END_OF_WORK}, 0);
  }

 private:
  DEVICE int next_work_index() const {
    int index = 0;
    if (lane_index() == 0) index = atomic_add(p_.queue.next_work_indices + !Config::SUMS_FIRST, 1);
    return shuffle(index, 0);
  }

  DEVICE void load_own(const BackwardTile& tile) {
    pipeline_.own.empty.wait(own_state_.advance().phase ^ 1);
    if (!elect_sync()) return;
    if (!OWNS_KEYS) load_stats(0, tile, pipeline_.own.full);
    load<OWNS_KEYS>(pipeline_.own_matrix(), params_.own, p_.own, tile, pipeline_.own.full);
  }

  DEVICE void load_tile(const BackwardTile& tile, int work_index) {
    const int stage = state_.producer_acquire(pipeline_.stages);
    Mbarrier& full = pipeline_.stages[stage].full;
    const bool has_holes = MASKED && (tile.flags & HAS_HOLES);
    if (elect_sync()) {
      pipeline_.tiles[stage] = tile;
      if (tile.flags & LAST_TILE) {
        if (!(tile.flags & END_OF_WORK)) pipeline_.ended[stage] = p_.queue.work[work_index];
        full.arrive();
      } else {
        if (OWNS_KEYS) load_stats(stage, tile, full);
        load<!OWNS_KEYS>(pipeline_.streamed(stage), params_.streamed, p_.streamed, tile,
                         has_holes ? pipeline_.arrived : full);
      }
    }
    if (has_holes) zero_holes(stage, tile.kept);
  }

  // An arrival must follow.
  DEVICE void load_stats(int to, const BackwardTile& tile, Mbarrier& full) {
    auto& stats = pipeline_.stats[to];
    const i64 first = first_query_stat(p_, tile.batch, tile.q_head) + tile.first_query;
    cp_async_bulk(shared_address(stats[0]), p_.stats.lse + first, sizeof(stats[0]), full);
    cp_async_bulk(shared_address(stats[1]), p_.stats.delta + first, sizeof(stats[1]), full);
  }

  // Copies the tile's tokens of K and V, or else of Q and dO.
  template <bool OF_KEYS, int ROWS>
  DEVICE void load(SwizzledMatrix<ROWS> to, const TensorMap (&maps)[2], const Tensor (&tensors)[2],
                   const BackwardTile& tile, Mbarrier& full) const {
    full.arrive_expect_tx(ROWS * Pipeline::WIDTH * sizeof(u16));
    const Sequence sequence = sequence_of<MASKED>(p_.geometry, tile.batch);
    UNROLL_FOR (int operand = 0; operand < 2; ++operand) {
      const bool is_varlen = MASKED && tensors[operand].start_stride;
      const int start = !is_varlen ? 0 : OF_KEYS ? sequence.k_start : sequence.q_start;
      const int dim = operand ? Config::V_DIM : Config::QK_DIM;
      UNROLL_FOR (int row = 0; row < ROWS; row += SPAN)
        UNROLL_FOR (int column = 0; column < dim; column += to.PANEL_COLUMNS)
          tma_load(to.address + to.offset(row, operand * Config::QK_DIM + column), maps[operand],
                   is_varlen ? 0 : tile.batch, tile.head<OF_KEYS>(),
                   start + tile.first<OF_KEYS>() + row, column, full);
    }
  }

  // P = 0 does not cancel a NaN.
  DEVICE void zero_holes(int stage, u64 kept) {
    __syncwarp();
    pipeline_.arrived.wait(arrivals_.advance().phase);
    zero_rows<SPAN, Pipeline::WIDTH>(pipeline_.stage_data[stage], &kept);
    if (elect_sync()) pipeline_.stages[stage].full.arrive();
  }

  const Sm90BackwardParams& params_;
  const BackwardParams& p_;
  Pipeline& pipeline_;
  PipelineState<Config::STAGES> state_;
  PipelineState<1> own_state_, arrivals_;
};

}  // namespace sparge
