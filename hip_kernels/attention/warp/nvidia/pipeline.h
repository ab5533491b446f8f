// NVIDIA's KvPipeline. Shared memory holds one tile of K and one of V. While ldmatrix reads one,
// cp_async replaces the other. A lone wave has both in flight, since it waits for little else.
#pragma once
#include "arch/mma.h"
#include "attention/mask.h"
#include "attention/nvidia/gather.h"
#include "attention/warp/nvidia/lone_wave.h"
#include "attention/weight_product.h"

#define MAIN_LOOP_KERNEL(NAME, PARAMS) \
  KERNEL(NAME, PARAMS, Config::WAVES* WAVE, Config::WAVES_PER_SIMD * 4 / Config::WAVES)

namespace sparge {

// In one ldmatrix, a lane gives the address of this row and vector of an operand of 16 x 32 bytes.
DEVICE int operand_row() { return lane_index() % 8 + lane_index() / 16 * 8; }
DEVICE int operand_vec() { return lane_index() / 8 % 2; }

struct alignas(1024) SwizzleAligned {};

DEVICE u8* dynamic_shared() {
  extern SHARED SwizzleAligned start[];
  return reinterpret_cast<u8*>(start);
}

// A tile of any tokens, with COLUMNS of 16 bits each.
template <class Config, int COLUMNS, bool IS_V>
class GatheredTile {
  static constexpr int KEYS = Config::TILE_KEYS;
  using Gather = KvGather<Config, Config::WAVES>;

 public:
  static constexpr int BYTES = 2 * KEYS * ceil_div(COLUMNS, 64) * 64;
  static constexpr int GROUPS = (IS_V ? COLUMNS : KEYS) / 16, STEPS = KEYS * COLUMNS / (16 * 16);

  DEVICE GatheredTile(u32 address, const AttentionParams&, const RowsOf<Config>& head)
      : address_(address), head_(head) {}

  template <class KvTile>
  DEVICE void copy(const KvTile& tile) const {
    copy(address_, head_, tile.lane_key);
  }

  DEVICE Vec128 operand(int step) const { return operand(address_, step); }

  // Once its copy has arrived
  DEVICE void finish() const {
    if constexpr (WIDENS<Config>) Gather::template widen<BYTES / KEYS / 2>({address_});
  }

  DEVICE static void copy(u32 address, const RowsOf<Config>& head, KeyPlace<Config> lane_key) {
    Gather::template copy<BYTES / KEYS / 2>({address}, head, lane_key);
  }

  // V is transposed, so there the lanes' rows and vectors change places.
  DEVICE static Vec128 operand(u32 address, int step) {
    const SwizzledMatrix<KEYS> matrix = {address};
    const int key = 16 * (IS_V ? step / GROUPS : step % GROUPS);
    const int column = 16 * (IS_V ? step % GROUPS : step / GROUPS);
    const u32 first = IS_V ? matrix.address_of(lane_index() % 16, lane_index() / 16 * VEC_ELEMENTS)
                           : matrix.address_of(operand_row(), operand_vec() * VEC_ELEMENTS);
    return ldmatrix<IS_V>(matrix.advance(first, column) + matrix.offset(key, 0));
  }

 private:
  const u32 address_;
  const RowsOf<Config> head_;
};

// A span of an 8-bit K or V, which has the same layout in memory and in shared memory.
template <class Config, int HEIGHT, int ROW_BYTES>
class ByteTile {
  static constexpr int THREADS = Config::WAVES * WAVE;

 public:
  static constexpr int BYTES = HEIGHT * ROW_BYTES, GROUPS = HEIGHT / 16, STEPS = BYTES / (16 * 32);
  static_assert(Config::TILE_KEYS == SPAN && BYTES % (THREADS * VEC_BYTES) == 0);

  DEVICE ByteTile(u32 address, const AttentionParams& p, const HeadRows& head)
      : address_(address), p_(p),
        head_(reinterpret_cast<const Vec128*>(head.first) + thread_index()) {}

  template <class KvTile>
  DEVICE void copy(const KvTile& tile) const {
    const u32 span = min<u32>(u32(tile.first_key[0]) / SPAN, p_.quantized.spans - 1);
    UNROLL_FOR (int i = 0; i < BYTES / VEC_BYTES; i += THREADS)
      cp_async(address_ + (i + thread_index()) * VEC_BYTES,
               head_ + u64(span) * (BYTES / VEC_BYTES) + i, true);
  }

  DEVICE void finish() const {}

  DEVICE Vec128 operand(int step) const {
    const u32 vec = core_matrix_index<ROW_BYTES>(step % GROUPS * 16, step / GROUPS * 2) +
                    core_matrix_index<ROW_BYTES>(operand_row(), operand_vec());
    return ldmatrix<false>(address_ + vec * VEC_BYTES);
  }

 private:
  const u32 address_;
  const AttentionParams& p_;
  const Vec128* const head_;
};

template <class Config>
class KvPipeline {
  static constexpr bool IS_LONE = Config::WAVES == 1;

 public:
  static constexpr int LOOKAHEAD = 1;
  // FP8 becomes float16 in a quarter of the instructions that bfloat16 takes.
  static constexpr Element V_OPERAND = IS_LONE ? Element::F16 : Config::V_ELEMENT;
  using Mma = conditional_t<IS_LONE, LoneWaveMma<Config::WAVE_QUERIES>, WarpMmaFor<Config>>;
  using Columns = typename Mma::Layout;

 private:
  template <int COLUMNS, bool IS_V>
  using RowTile =
      conditional_t<IS_LONE, Fp8Tile<Config, COLUMNS, IS_V, IS_V ? V_OPERAND : Config::QK_ELEMENT>,
                    GatheredTile<Config, COLUMNS, IS_V>>;
  using K =
      conditional_t<IN_QUANTIZED_SPANS<Config, Config::QK_ELEMENT>,
                    ByteTile<Config, SPAN, Config::QK_DIM>, RowTile<QK_COLUMNS<Config>, false>>;
  using V = conditional_t<IN_QUANTIZED_SPANS<Config, Config::V_ELEMENT>,
                          ByteTile<Config, Config::V_DIM, SPAN>, RowTile<Config::V_DIM, true>>;
  using Layout = typename Mma::Layout;
  using Gather = RowGather<Config::WAVES, Config::TILE_KEYS>;
  static constexpr int SCALE_BYTES = IN_QUANTIZED_ROWS<Config> * Config::TILE_KEYS * sizeof(float);
  static constexpr int WEIGHT_BYTES = HAS_WEIGHTS<Config> * Config::TILE_KEYS * sizeof(u16);

 public:
  struct KvTile : TileOf<Config> {
    KeyPlace<Config> lane_key;  // That of RowGather's `lane_row`
  };
  using Tiles = KvTile[1 + LOOKAHEAD];

  DEVICE static KvTile describe(const AttentionParams& p, KvLayout kv, const TileOf<Config>& tile) {
    int column = Gather::lane_row();
    if constexpr (IS_LONE) column = Mma::key_in_row(column);
    return {tile, kv.find<Config>(p.geometry, key_in_column<Config>(p, tile, column))};
  }

  DEVICE KvPipeline(const StridedAttentionParams& params, int q_block, KvLayout kv,
                    const Sequence& sequence, const Tiles& tiles)
      : p_(params.common), q_block_(q_block), kv_(kv),
        k_(shared_address(dynamic_shared()), p_, kv.keys<Config>(params, sequence)),
        v_(shared_address(dynamic_shared()) + K::BYTES, p_, kv.values<Config>(params, sequence)) {
    copy_keys(tiles[0]);
    if constexpr (IS_LONE) {
      cp_async_commit();
      v_.copy(tiles[0]);
      cp_async_commit();
    }
  }

  // A thread must outlive its copies.
  DEVICE ~KvPipeline() { cp_async_wait_all(); }

  template <class Multiply>
  DEVICE void for_each_key_operand(const Tiles& tiles, Multiply multiply) const {
    if constexpr (IS_LONE) multiply_and_replace(k_, multiply, tiles[1]);
    else multiply_and_copy(k_, multiply, [&] { v_.copy(tiles[0]); });
  }

  template <class Multiply>
  DEVICE void for_each_value_operand(const Tiles& tiles, Multiply multiply) const {
    if constexpr (IS_LONE) multiply_and_replace(v_, multiply, tiles[1]);
    else multiply_and_copy(v_, multiply, [&] { copy_keys(tiles[1]); });
  }

  DEVICE static const float* key_scales() {
    return reinterpret_cast<const float*>(dynamic_shared() + K::BYTES + V::BYTES);
  }

  // In the product, every row of b repeats the weights.
  template <int N>
  DEVICE static void weigh(float (&scores)[N], const TileOf<Config>&, float scale) {
    if constexpr (WEIGHS_BY_PRODUCT<Config>) {
      const u32 a = Layout::first_column() ? 0 : weight_factor(scale);
      Vec128 b[Config::TILE_KEYS / 32];
      UNROLL_FOR (int i = 0; i < Config::TILE_KEYS / 32; ++i)
        b[i] = ldmatrix<true>(shared_address(log_weights() + 32 * i + (lane_index() & -8)));
      UNROLL_FOR (int i = 0; i < N; i += 4)
        mma_16x8x8(scores + i, a, a, element(b, Layout::column_of(i) / 8));
    } else {
      add_log_weights<Layout>(scores, log_weights(), scale);
    }
  }

  template <class T, int N>
  DEVICE static T* spare() {
    return reinterpret_cast<T*>(dynamic_shared() + K::BYTES + V::BYTES + SCALE_BYTES +
                                WEIGHT_BYTES);
  }

 private:
  DEVICE static const u16* log_weights() {
    return reinterpret_cast<const u16*>(dynamic_shared() + K::BYTES + V::BYTES + SCALE_BYTES);
  }

  DEVICE void copy_keys(const KvTile& tile) const {
    k_.copy(tile);
    const int first = thread_index() * VEC_ELEMENTS;
    if (HAS_WEIGHTS<Config> && (tile.flags & WEIGHTED_TILE) && first < Config::TILE_KEYS)
      cp_async(shared_address(log_weights() + first),
               log_weights_of<Config>(p_, q_block_, tile) + first, true);
    if constexpr (IN_QUANTIZED_ROWS<Config>)
      if (Gather::is_first_with_row())
        cp_async_word(shared_address(key_scales() + Gather::lane_row()),
                      kv_.key_scale(p_, tile.lane_key));
  }

  // After the barrier the current tile has arrived, and no warp still reads the other.
  template <class Current, class Multiply, class CopyOther>
  DEVICE static void multiply_and_copy(const Current& current, Multiply multiply,
                                       CopyOther copy_other) {
    cp_async_wait_all();
    current.finish();
    group_barrier();
    copy_other();
    UNROLL_FOR (int step = 0; step < Current::STEPS; ++step) multiply(step, current.operand(step));
  }

  template <class Current, class Multiply>
  DEVICE static void multiply_and_replace(const Current& current, Multiply multiply,
                                          const KvTile& next) {
    cp_async_wait<1>();
    __syncwarp();
    UNROLL_FOR (int step = 0; step < Current::STEPS; ++step) multiply(step, current.operand(step));
    __syncwarp();
    current.copy(next);
    cp_async_commit();
  }

  const AttentionParams& p_;
  const int q_block_;
  const KvLayout kv_;
  const K k_;
  const V v_;
};

}  // namespace sparge
