// AMD's KvPipeline. While K is read from LDS, the next tile of V is copied, and vice versa.
#pragma once
#include "attention/mask.h"
#include "attention/warp/amd/products.h"
#include "attention/weight_product.h"

#define MAIN_LOOP_KERNEL(NAME, PARAMS) \
  MAIN_LOOP((Config::WAVES * WAVE), Config::WAVES_PER_SIMD) NAME(const PARAMS p)

namespace sparge {

template <class Config>
class KvPipeline {
  static constexpr int KEYS = Config::TILE_KEYS;
  static constexpr bool K_IN_SPANS = IN_QUANTIZED_SPANS<Config, Config::QK_ELEMENT>;
  static constexpr bool V_IN_SPANS = IN_QUANTIZED_SPANS<Config, Config::V_ELEMENT>;
  using K =
      conditional_t<K_IN_SPANS, ByteTile<Config, SPAN, Config::QK_DIM, false>, KeyTile<Config>>;
  using V =
      conditional_t<V_IN_SPANS, ByteTile<Config, Config::V_DIM, SPAN, true>, ValueTile<Config>>;
  using Slice = SliceOf<Config>;
  static constexpr bool HAS_WEIGHT_PRODUCT = WEIGHS_BY_PRODUCT<Config> && WAVE == 64;

 public:
  static constexpr int LOOKAHEAD = 2;
  static constexpr Element V_OPERAND = Config::V_ELEMENT;
  using Mma = WarpMmaFor<Config>;
  using Columns = typename V::Columns;

  struct KvTile : TileOf<Config> {
    KeyPlace<Config> lane_keys[KEYS_IN_LANE<Config>];  // If it GATHERS: the lane's columns
    u16 lane_weight;                                   // With HAS_WEIGHT_PRODUCT
  };
  using Tiles = KvTile[1 + LOOKAHEAD];

  DEVICE static KvTile describe(const AttentionParams& p, KvLayout kv,
                                const TileOf<Config>& given) {
    KvTile tile = {given};
    if constexpr (GATHERS<Config>)
      UNROLL_FOR (int i = 0; i < KEYS_IN_LANE<Config>; ++i)
        tile.lane_keys[i] = kv.find<Config>(
            p.geometry, key_in_column<Config>(p, tile, (i * WAVE + lane_index()) % KEYS));
    if (HAS_WEIGHT_PRODUCT && (tile.flags & WEIGHTED_TILE))
      tile.lane_weight = log_weights_of<Config>(p, 0, tile)[lane_index() % KEYS];
    return tile;
  }

  DEVICE KvPipeline(const StridedAttentionParams& params, int q_block, KvLayout kv,
                    const Sequence& sequence, const Tiles& tiles)
      : p_(params.common), q_block_(q_block), kv_(kv),
        keys_(head<K_IN_SPANS>(params, kv.keys<Config>(params, sequence), sequence)),
        values_(head<V_IN_SPANS>(params, kv.values<Config>(params, sequence), sequence)),
        k_(keys_, keys_of(tiles[0])), v_(values_, values_of(tiles[0])) {
    products_.start(k_, keys_of(tiles[1]));
  }

  template <class Multiply>
  DEVICE void for_each_key_operand(const Tiles& tiles, Multiply multiply) {
    constexpr int VECTOR_OPS = 4;  // The vector instructions in one copy step of V
    constexpr int SCALES = IN_QUANTIZED_ROWS<Config> ? KEYS_IN_LANE<Config> : 0;
    float scales[KEYS_IN_LANE<Config>];
    if constexpr (SCALES > 0)
      UNROLL_FOR (int i = 0; i < SCALES; ++i) scales[i] = *kv_.key_scale(p_, tiles[0].lane_keys[i]);
    products_.template multiply_and_copy<VECTOR_OPS>(k_, v_, values_of(tiles[1]), multiply);
    UNROLL_FOR (int i = 0; i < SCALES; ++i) key_scales()[i * WAVE + lane_index()] = scales[i];
  }

  // Each wave has its own, since no barrier comes between their use and the next tile's.
  DEVICE static float* key_scales() {
    SHARED Vector<float, KEYS_IN_LANE<Config> * WAVE> of_wave[Config::WAVES];
    return of_wave[thread_index() / WAVE].items;
  }

  template <class Multiply>
  DEVICE void for_each_value_operand(const Tiles& tiles, Multiply multiply) {
    // About a third of the vector instructions for each word of P, including the slow exp2
    constexpr int VECTOR_OPS = 3 * ceil_div(Mma::WORDS, V::GROUPS);
    products_.template multiply_and_copy<VECTOR_OPS>(v_, k_, keys_of(tiles[2]), multiply);
  }

  // In the product, each half of the wave has the weights of one group of keys.
  template <int N>
  DEVICE void weigh(float (&scores)[N], const KvTile& tile, float scale) const {
    if constexpr (HAS_WEIGHT_PRODUCT) {
      UNROLL_FOR (int group = 0; group < K::GROUPS; ++group) {
        float* const of_group = scores + group * MMA_REGISTERS;
        Accumulator sums;
        UNROLL_FOR (int i = 0; i < MMA_REGISTERS; ++i) sums[i] = of_group[i];
        Mma::multiply_pairs(sums, tile.lane_weight * 0x10001u,
                            mma_half() == group ? weight_factor(scale) : 0);
        UNROLL_FOR (int i = 0; i < MMA_REGISTERS; ++i) of_group[i] = sums[i];
      }
    } else {
      add_log_weights<AccumulatorLayout>(scores, log_weights_of<Config>(p_, q_block_, tile), scale);
    }
  }

  template <class T, int N>
  DEVICE static T* spare() {
    SHARED T items[N];
    return items;
  }

 private:
  template <bool IN_SPANS>
  DEVICE static PagedHead<Config> head(const StridedAttentionParams& params,
                                       const PagedRows<Config>& rows, const Sequence&) {
    return {rows, reload_params(params).operands.zeros};
  }

  template <bool IN_SPANS>
  DEVICE HeadBuffer head(const StridedAttentionParams&, const HeadRows& rows,
                         const Sequence& sequence) const {
    const int keys =
        IN_SPANS ? p_.quantized.spans * SPAN : KvLayout::end_key<Config>(p_.geometry, sequence);
    return {rows.first, rows.stride, keys, rows.columns};
  }

  DEVICE Slice keys_of(const KvTile& tile) const { return slice<K_IN_SPANS>(keys_, tile); }
  DEVICE Slice values_of(const KvTile& tile) const { return slice<V_IN_SPANS>(values_, tile); }

  template <bool IN_SPANS>
  DEVICE static Slice slice(const HeadOf<Config>& head, const KvTile& tile) {
    const int first = IN_SPANS ? tile.first_key[0] & -SPAN : tile.first_key[0];
    if constexpr (Config::PAGED) {
      Slice keys = {{}, head.zeros};
      UNROLL_FOR (int i = 0; i < KEYS_IN_LANE<Config>; ++i)
        keys.lane_rows[i] = u64(head.rows.address(tile.lane_keys[i]));
      return keys;
    } else if constexpr (Config::KEY_LISTS)
      return head.gather(tile.flags & WEIGHTED_TILE ? uniform(tile.lane_keys[0]) : first,
                         tile.lane_keys);
    else if constexpr (Config::MASKED) return head.slice(first, KEYS, tile.kept[0]);
    else return head.slice(first, KEYS);
  }

  const AttentionParams& p_;
  const int q_block_;
  const KvLayout kv_;
  const HeadOf<Config> keys_, values_;
  K k_;
  V v_;
  OverlappedProducts<Config, K::COPY_STEPS + V::COPY_STEPS> products_;
};

}  // namespace sparge
