// The tiles of amd/products.h on gfx950, loaded straight into LDS. Each has two stages there. Each
// of its COPY_STEPS is one load, into the stage that is not being read.
//
// A wave's load fills consecutive LDS, so a swizzle must permute the addresses in memory. LDS
// serves 256 bytes a cycle. A 128-bit read serves these lanes together: 0-3, 12-15 and 20-27, and
// then the others below 32.
#pragma once
#include "attention/warp/amd/tile_loads.h"

namespace sparge::direct {

// Waits until at most PENDING of this wave's loads are incomplete.
template <int PENDING>
DEVICE void wait_for_loads_to_lds() {
  constexpr int ONLY_VMCNT = 0xf70, COUNT = min(PENDING, 63);
  __builtin_amdgcn_s_waitcnt(ONLY_VMCNT | (COUNT & 15) | COUNT >> 4 << 14);
}

// The LDS of a Tile: two stages of COPIES vectors for each thread, which are used in turn.
template <class Tile, int THREADS, int COPIES>
class Stages {
  static constexpr u32 VECS = COPIES * THREADS;

 public:
  // LLVM makes each read wait for all loads into the same variable, or for all loads into LDS if it
  // knows of none. So only the first tile's loads name the variable, and the pipeline waits itself.
  DEVICE void load(int copy, const BufferSlice& from, u32 offset, bool is_first_tile) {
    LdsAddress to = LdsAddress(vecs() + (wave_start_ + loading_ + copy * THREADS));
    if (!is_first_tile) asm("" : "+s"(to));
    from.load_to_lds(to, offset);
    if (copy == COPIES - 1) loading_ ^= VECS;
  }

  // The offsets count bytes. With more steps from the variable to a read, LLVM would lose track.
  DEVICE const u8* address(u32 of_lane, int constant) const {
    return reinterpret_cast<const u8*>(vecs()) + (of_lane + reading_) + constant;
  }

  DEVICE void finish_reading() { reading_ ^= VECS * VEC_BYTES; }

 private:
  DEVICE static Fragment* vecs() {
    SHARED __attribute__((aligned(256))) Fragment of_stages[2 * VECS];
    return of_stages;
  }

  const u32 wave_start_ = uniform(thread_index() & -WAVE);
  u32 loading_ = 0, reading_ = 0;
};

// Panels of 64 columns, in which the vectors of a key are permuted by XOR with Tile::swizzle(key).
template <class Tile, class Config, int DIM, bool ZERO_MASKED>
class RowTile {
  using Loads = TileLoads<Config, DIM, 1, ZERO_MASKED>;

 public:
  static constexpr int COPY_STEPS = Loads::COPIES;

  DEVICE RowTile(const HeadBuffer& head, const SliceOf<Config>& first) : loads_(head, source) {
    UNROLL_FOR (int copy = 0; copy < COPY_STEPS; ++copy) copy_step(copy, first, true);
  }

  DEVICE void copy_step(int copy, const SliceOf<Config>& keys, bool is_first_tile = false) {
    stages_.load(copy, keys, loads_.offset(copy, 0, keys), is_first_tile);
  }

 protected:
  // The lane's `key` and `vec` count from `first_key` and `first_vec`, which are constants.
  DEVICE const u8* at(int first_key, int first_vec, u32 key, u32 vec, u32 byte = 0) const {
    const u32 start = (key * PANEL_VECS + (vec ^ Tile::swizzle(key))) * VEC_BYTES + byte;
    const int row = first_vec / PANEL_VECS * Config::TILE_KEYS + first_key;
    return stages_.address(start ^ first_vec % PANEL_VECS * VEC_BYTES,
                           row * PANEL_VECS * VEC_BYTES);
  }

  Stages<Tile, Loads::THREADS, COPY_STEPS> stages_;

 private:
  DEVICE static typename Loads::Source source(u32 key, u32 vec) {
    return {key, vec ^ Tile::swizzle(key)};
  }

  const Loads loads_;
};

template <class Config, bool ZERO_MASKED = false,
          int DIM = ceil_div(QK_COLUMNS<Config>, PANEL) * PANEL>
struct KeyTile : TileSteps<Config, Config::TILE_KEYS, 2 * QK_COLUMNS<Config>>,
                 RowTile<KeyTile<Config, ZERO_MASKED>, Config, DIM, ZERO_MASKED> {
  using Steps = typename KeyTile::TileSteps;
  using KeyTile::RowTile::RowTile;

  DEVICE static u32 swizzle(u32 key) { return key / 2 % PANEL_VECS; }

  DEVICE Fragment operand(int step) {
    const u8* const from =
        this->at(Steps::first_row(step), Steps::first_vec(step), mma_row(), mma_half());
    if (step == Steps::STEPS - 1) this->stages_.finish_reading();
    return *reinterpret_cast<const Fragment*>(from);
  }
};

// A fragment runs along the keys, which PV sums over, so V is transposed as it is read. In such a
// read, 16 lanes point at 4 keys x 16 columns, and each gets one column.
template <class Config>
struct ValueTile : TileSteps<Config, Config::V_DIM, 2 * Config::TILE_KEYS>,
                   RowTile<ValueTile<Config>, Config, Config::V_DIM, Config::MASKED> {
  using Steps = typename ValueTile::TileSteps;
  using ValueTile::RowTile::RowTile;
  using Columns = AccumulatorLayout;

  DEVICE static u32 swizzle(u32 key) { return key / 2 % 2 * (PANEL_VECS / 2); }

  // The keys come in the order of P in registers.
  DEVICE Fragment operand(int step) {
    using Quad = Registers<short, 4>;
    using InLds = __attribute__((address_space(3))) Quad*;
    const u32 key = AccumulatorLayout::first_column() + thread_index() % 16 / 4;
    const u32 quad = mma_row() / 16 * 4 + thread_index() % 4;  // Of the columns
    const auto read = [&](int half) {
      const u8* const from =
          this->at((Steps::first_vec(step) + half) * VEC_ELEMENTS,
                   Steps::first_row(step) / VEC_ELEMENTS, key, quad / 2, quad % 2 * sizeof(Quad));
      return Registers<u32, 2>(__builtin_amdgcn_ds_read_tr16_b64_v4i16(InLds(from)));
    };
    const Fragment keys = __builtin_shufflevector(read(0), read(1), 0, 1, 2, 3);
    if (step == Steps::STEPS - 1) this->stages_.finish_reading();
    return keys;
  }
};

// A span of an 8-bit K or V. In the last 16 of every 32 rows, core matrices swap places in pairs,
// which avoids bank conflicts. IS_V gives K and V separate LDS where their shapes are the same.
template <class Config, int HEIGHT, int ROW_BYTES, bool IS_V>
class ByteTile : public ByteSteps<Config, HEIGHT, ROW_BYTES> {
  using Steps = ByteSteps<Config, HEIGHT, ROW_BYTES>;

 public:
  DEVICE ByteTile(const HeadBuffer&, const BufferSlice& first) {
    UNROLL_FOR (int copy = 0; copy < Steps::COPY_STEPS; ++copy) copy_step(copy, first, true);
  }

  DEVICE void copy_step(int copy, const BufferSlice& span, bool is_first_tile = false) {
    stages_.load(copy, span, swizzled(Steps::copied_vec(copy)) * VEC_BYTES, is_first_tile);
  }

  DEVICE auto operand(int step) {
    const u32 first = Steps::first_index(step);
    const auto words = WarpMmaFor<Config>::read([&](u32 row, u32 vec) {
      const u32 own = swizzled(core_matrix_index<ROW_BYTES>(row, vec));
      return *reinterpret_cast<const Fragment*>(
          stages_.address(own * VEC_BYTES, first * VEC_BYTES));
    });
    if (step == Steps::STEPS - 1) stages_.finish_reading();
    return words;
  }

 private:
  DEVICE static u32 swizzled(u32 index) {
    return index ^ index / core_matrix_index<ROW_BYTES>(16, 0) % 2 * CORE_ROWS;
  }

  Stages<ByteTile, Steps::THREADS, Steps::COPY_STEPS> stages_;
};

}  // namespace sparge::direct
