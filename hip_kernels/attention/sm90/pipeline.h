// The shared memory through which the producer feeds the consumer warpgroups.
//
// K and V tiles share one ring of stages, in the order of their use: K0, K1, V0, K2, V1, and so on,
// across Q blocks. A K stage also describes its tile, so consumers read neither LUT nor queue.
#pragma once
#include "arch/copy/tma.h"
#include "arch/mma/wgmma.h"
#include "attention/integer_exp.h"
#include "attention/sm90/output.h"

namespace sparge {

template <class Config>
struct alignas(1024) Pipeline {
  static constexpr bool K_IN_SPANS = IN_QUANTIZED_SPANS<Config, Config::QK_ELEMENT>;
  static constexpr int KEYS = Config::TILE_KEYS, SPANS = KEYS / SPAN;
  static constexpr int QUERIES = Config::WARPGROUPS * MMA_ROWS;
  // Of a row in shared memory, which the swizzle pads to whole panels
  static constexpr int QK_BYTES =
      K_IN_SPANS ? Config::QK_DIM : ceil_div(QK_COLUMNS<Config>, 64) * 128;
  static constexpr int V_BYTES = Config::V_DIM * BYTES_IN<Config::V_ELEMENT>;
  static constexpr int SCALES = IN_QUANTIZED_ROWS<Config> ? KEYS
                                : K_IN_SPANS              ? SPANS * SCALES_IN_SPAN
                                                          : 1;

  template <int ROWS>
  using Matrix = conditional_t<K_IN_SPANS, ByteMatrix<Config::QK_DIM>, SwizzledMatrix<ROWS>>;

  // The weights come first, since memcheck takes a wgmma to read 32 bytes for each of them.
  u16 log_weights[Config::STAGES][HAS_WEIGHTS<Config> ? KEYS : VEC_ELEMENTS];  // For WEIGHTED_TILE
  float key_scales[Config::STAGES][SCALES];
  Vec128 ones[HAS_INTEGER_EXP<Config> ? CORE_ROWS : 1];  // A core matrix in e4m3, for the row sums
  TileOf<Config> tiles[Config::STAGES];
  conditional_t<Config::KEY_LISTS, ListOutput<Config>, Vec128> list_output;
  StageBarriers stages[Config::STAGES], q, output;
  Mbarrier v_arrived;  // For a V tile whose masked rows the producer must zero first
  Work q_work;         // The owner of q_data
  int next_work[2];    // Through these, one producer warp tells the others.
  alignas(1024) u8 q_data[QUERIES * QK_BYTES];
  u8 stage_data[Config::STAGES][KEYS * max(QK_BYTES, V_BYTES)];

  DEVICE Matrix<QUERIES> q_matrix() const { return {shared_address(q_data)}; }
  DEVICE Matrix<KEYS> keys(int stage) const { return {shared_address(stage_data[stage])}; }
  DEVICE SwizzledMatrix<KEYS> values(int stage) const { return {keys(stage).address}; }

  // One thread calls this for each K stage, and then arrives.
  DEVICE void describe(int stage, const AttentionParams& p, int q_block,
                       const TileOf<Config>& tile) {
    tiles[stage] = tile;
    if (HAS_WEIGHTS<Config> && (tile.flags & WEIGHTED_TILE))
      cp_async_bulk(shared_address(log_weights[stage]), log_weights_of<Config>(p, q_block, tile),
                    KEYS * sizeof(u16), stages[stage].full);
  }

  DEVICE void init() {
    constexpr int CONSUMER_WARPS = Config::WARPGROUPS * WARPGROUP / WAVE;
    constexpr int PRODUCERS = GATHERS<Config> ? WARPGROUP + 1 : 1;  // See gather_loader.h.
    UNROLL_FOR (StageBarriers& stage : stages) stage.init(CONSUMER_WARPS, PRODUCERS);
    q.init(CONSUMER_WARPS, PRODUCERS);
    if (Config::KEY_LISTS) output.init(CONSUMER_WARPS, 2 * WARPGROUP);
    v_arrived.init(1);
    if (Config::KEY_LISTS)  // See weight_operands.h.
      UNROLL_FOR (int i = 0; i < sizeof(log_weights) / sizeof(Vec128); ++i)
        reinterpret_cast<Vec128*>(log_weights)[i] = {};
    if (HAS_INTEGER_EXP<Config>)
      UNROLL_FOR (Vec128& row : ones)
        UNROLL_FOR (u32& word : row.items) word = FP8_ONES;
    fence_proxy_async();
  }
};

}  // namespace sparge
