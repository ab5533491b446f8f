// The Loader for key lists and pages. TMA cannot gather, so a warpgroup copies with cp_async.
//
// At a stage's barrier every thread arrives for its copies, and the first once more for the tile's
// description. Of an FP8 cache, a thread widens its copies IN_FLIGHT stages later, and then
// arrives.
#pragma once
#include "attention/nvidia/gather.h"
#include "attention/sm90/pipeline.h"

namespace sparge {

template <class Config>
class GatherLoader {
  static constexpr int KEYS = Config::TILE_KEYS, QUERIES = Pipeline<Config>::QUERIES;
  static constexpr int QK_WIDTH = Pipeline<Config>::QK_BYTES / 2;  // In 16-bit columns
  static constexpr int BARRIER = 5;                                // The consumers have 1 to 4.
  // The consumers release a stage only when the next is full, so this must stay below STAGES - 1.
  static constexpr int IN_FLIGHT = max(Config::STAGES - 3, 1);

 public:
  using Params = StridedAttentionParams;
  static constexpr int WARPS = WARPGROUP / WAVE;
  using QRows = RowGather<WARPS, QUERIES>;
  using KvRows = KvGather<Config, WARPS>;

  struct Source {
    const u16 *keys, *values;  // Of key 0, if there are no pages
    KvLayout kv;
    KeyPlace<Config> key;  // That of `lane_row`
  };

  DEVICE GatherLoader(const Params& params, Pipeline<Config>& pipeline)
      : params_(params), p_(params.common), pipeline_(pipeline) {}

  DEVICE int next_work(int work_index) {
    int& shared = pipeline_.next_work[slot_ ^= 1];
    if (thread_index() % WARPGROUP < WAVE) work_index = next_work_index(p_.queue, work_index);
    if (is_first()) shared = work_index;
    bar_sync(BARRIER, WARPGROUP);
    return shuffle(shared, 0);
  }

  DEVICE void load_q(Work work) {
    const Geometry& g = p_.geometry;
    const QBlock q_block = QBlock::at(g, work.q_block(p_));
    const Sequence sequence = sequence_of<Config::MASKED>(g, q_block.batch);
    const int query = QRows::lane_row();
    const bool exists = q_block.first_query(g) + query < sequence.sq;
    const int token = exists ? q_block.token(g, p_.q_order, query, sequence.sq) : -1;
    const HeadRows head = query_rows<Config>(params_, q_block, sequence);
    UNROLL_FOR (int column = 0; column < QK_WIDTH; column += 64)
      if (exists && column < head.columns)
        prefetch_l2(head.first + u64(token) * head.stride + column);
    const u32 phase = q_state_.advance().phase ^ 1;
    if (WIDENS<Config> && any_lane(!pipeline_.q.empty.test(phase))) finish_stages<0>();
    pipeline_.q.empty.wait(phase);
    QRows::template copy<QK_WIDTH>(pipeline_.q_matrix(), head.stride, head.columns, head.first,
                                   token);
    if (is_first()) pipeline_.q_work = work;
    arrive(pipeline_.q.full);
  }

  DEVICE Source load_k(const TileOf<Config>& tile, KvLayout kv, int q_block) {
    const int key = key_in_column<Config>(p_, tile, KvRows::lane_row());
    Source source = {nullptr, nullptr, kv, kv.find<Config>(p_.geometry, key)};
    if constexpr (!Config::PAGED) {
      const Sequence sequence = sequence_of<Config::MASKED>(p_.geometry, kv.batch);
      source.keys = kv.keys<Config>(params_, sequence).first;
      source.values = kv.values<Config>(params_, sequence).first;
    }
    if (Config::KEY_LISTS && (tile.flags & WEIGHTED_TILE))
      next_key_ = key_after(tile.first_key[0], !(tile.flags & LAST_TILE));
    load_k(tile, source, q_block);
    return source;
  }

  // The tiles after the one at `entry`. Here the producer must outpace the consumers, so that the
  // ring is full when it turns to the next Q block.
  DEVICE void load_rest_of_list(int entry, int end, Source& previous) {
    UNROLL_1_FOR (entry += KEYS; entry < end; entry += KEYS) {
      TileOf<Config> tile = {};
      tile.flags = entry + KEYS < end ? WEIGHTED_TILE : WEIGHTED_TILE | LAST_TILE;
      tile.first_key[0] = entry;
      const Source source = in_same_head(previous, next_key_);
      next_key_ = key_after(entry, entry + KEYS < end);
      load_k(tile, source, 0);
      load_v(previous);
      previous.key = source.key;
    }
  }

  // The same for a dense Q block's consecutive keys.
  DEVICE void load_plain_tiles(int first_key, int end_key, Source& previous) {
    UNROLL_1_FOR (; first_key < end_key; first_key += KEYS) {
      const Source source = in_same_head(previous, first_key + KvRows::lane_row());
      load_k({}, source, 0);
      load_v(previous);
      previous.key = source.key;
    }
  }

  DEVICE void load_v(const Source& source) {
    const int stage = acquire_stage();
    auto head = source.kv.template values<Config>(params_, {});
    if constexpr (!Config::PAGED) head.first = source.values;
    KvRows::template copy<Config::V_DIM>(pipeline_.values(stage), head, source.key);
    commit_stage(stage);
  }

  // Each thread describes one query.
  DEVICE void describe_output(Work work) {
    static_assert(QUERIES == WARPGROUP);
    const Geometry& g = p_.geometry;
    const int index = work.q_block(p_), query = thread_index() % WARPGROUP;
    const QBlock q_block = QBlock::at(g, index);
    const Sequence sequence = sequence_of<Config::MASKED>(g, q_block.batch);
    const bool is_split = p_.split.count > 1, exists = q_block.first_query(g) + query < sequence.sq;
    const int row = is_split || !exists ? query : q_block.token(g, p_.q_order, query, sequence.sq);
    const KeyList list = p_.key_lists.lists[index];

    ListOutput<Config>& to = pipeline_.list_output;
    pipeline_.output.empty.wait(output_state_.advance().phase ^ 1);
    if (const int column = 4 * query; column < Config::V_DIM)
      cp_async(shared_address(to.residual + column),
               p_.key_lists.residuals + i64(index) * Config::V_DIM + column, true);
    pipeline_.output.full.cp_async_arrive();
    if (is_first()) {
      to.first = is_split ? Output::of_split<Config>(p_, work, q_block, 0)
                          : Output::of_token(p_, q_block, sequence, 0, true);
      to.out_factor = list.out_factor;
    }
    to.rows[query] = exists && list.length >= 0 ? row : -1;
    pipeline_.output.full.arrive();
  }

  DEVICE void announce_end() {
    const int stage = acquire_stage();
    if (is_first()) pipeline_.tiles[stage].flags = END_OF_WORK;
    commit_stage(stage);
  }

  // A thread must outlive its copies.
  DEVICE ~GatherLoader() {
    finish_stages<0>();
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  DEVICE static bool is_first() { return thread_index() % WARPGROUP == 0; }

  DEVICE Source in_same_head(const Source& x, int key) const {
    return {x.keys, x.values, x.kv, x.kv.template find<Config>(p_.geometry, key)};
  }

  DEVICE int key_after(int entry, bool exists) const {
    return exists ? p_.key_lists.keys[u32(entry + KEYS + KvRows::lane_row())] : -1;
  }

  DEVICE void load_k(const TileOf<Config>& tile, const Source& source, int q_block) {
    const int stage = acquire_stage();
    auto head = source.kv.template keys<Config>(params_, {});
    if constexpr (!Config::PAGED) head.first = source.keys;
    KvRows::template copy<QK_WIDTH>(pipeline_.keys(stage), head, source.key);
    if constexpr (IN_QUANTIZED_ROWS<Config>)
      if (KvRows::is_first_with_row())
        cp_async_word(shared_address(pipeline_.key_scales[stage] + KvRows::lane_row()),
                      source.kv.key_scale(p_, source.key));
    if (is_first()) pipeline_.describe(stage, p_, q_block, tile);
    commit_stage(stage);
  }

  DEVICE int acquire_stage() {
    finish_stages<IN_FLIGHT>();
    return state_.producer_acquire(pipeline_.stages);
  }

  DEVICE void commit_stage(int stage) {
    if (!WIDENS<Config>) return arrive(pipeline_.stages[stage].full);
    cp_async_commit();
    pipeline_.stages[stage].full.arrive_if(is_first());
    ++unfinished_;
  }

  // Widens all but the LEFT latest stages.
  template <int LEFT>
  DEVICE void finish_stages() {
    if constexpr (WIDENS<Config>) {
      cp_async_wait<LEFT>();
      UNROLL_1_FOR (; unfinished_ > LEFT; --unfinished_) {
        const int stage = finished_.advance().stage;
        KvRows::template widen<max(QK_WIDTH, Config::V_DIM)>(pipeline_.values(stage));
        pipeline_.stages[stage].full.arrive();
      }
    }
  }

  DEVICE static void arrive(Mbarrier& full) {
    full.cp_async_arrive();
    full.arrive_if(is_first());
  }

  const Params& params_;
  const AttentionParams& p_;
  Pipeline<Config>& pipeline_;
  PipelineState<Config::STAGES> state_, finished_;
  PipelineState<1> q_state_, output_state_;
  int slot_ = 0, unfinished_ = 0;
  int next_key_;  // The lane's key in the list's next tile
};

}  // namespace sparge
