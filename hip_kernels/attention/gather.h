// NVIDIA's copy of any keys of K or V to a tile in shared memory, by WARPS warps.
#pragma once
#include "arch/bytes.h"
#include "arch/copy/cp_async.h"
#include "attention/kv.h"

namespace sparge {

// Each lane names the key of its `lane_row`. The tile has COLUMNS of 16 bits.
template <class Config, int WARPS>
struct KvGather : RowGather<WARPS, Config::TILE_KEYS> {
  using Rows = RowGather<WARPS, Config::TILE_KEYS>;
  using Matrix = SwizzledMatrix<Config::TILE_KEYS>;

  template <int COLUMNS>
  DEVICE static void copy(Matrix to, const HeadRows& head, int lane_key) {
    Rows::template copy<COLUMNS>(to, head.stride, head.columns, head.first, lane_key);
  }

  // A tile of an FP8 cache then needs `widen`.
  template <int COLUMNS>
  DEVICE static void copy(Matrix to, const PagedRows<Config>& head, PagedKey lane_key) {
    const u64 lane_address = u64(head.address(lane_key));
    Rows::template copy_rows<COLUMNS, BYTES_IN<Config::CACHE_ELEMENT>>(
        to, head.columns, [&](int lane, int offset) -> typename Rows::Source {
          const u64 address = shuffle_64(lane_address, lane);
          return {reinterpret_cast<const u8*>(address) + offset, address != 0};
        });
  }

  // Turns the FP8 vectors that this thread has copied into two of 16 bits each, in place.
  template <int COLUMNS>
  DEVICE static void widen(Matrix tile) {
    using Places = typename Rows::template Places<1>;
    constexpr int PANELS = COLUMNS / Matrix::PANEL_COLUMNS, VECS = Places::PASSES * PANELS;
    constexpr int AT_ONCE = VECS % 4 ? PANELS : 4;
    const Places places(tile);
    UNROLL_FOR (int first = 0; first < VECS; first += AT_ONCE) {
      const auto address = [&](int i, int half) {
        return places.address((first + i) / PANELS, (first + i) % PANELS * Matrix::PANEL_COLUMNS,
                              half);
      };
      Vec128 bytes[AT_ONCE];
      UNROLL_FOR (int i = 0; i < AT_ONCE; ++i) bytes[i] = load_shared(address(i, 0));
      UNROLL_FOR (int i = 0; i < AT_ONCE; ++i)
        UNROLL_FOR (int half = 0; half < 2; ++half) {
          Vec128 pairs;
          UNROLL_FOR (int j = 0; j < 4; ++j)
            pairs[j] = widen_pair<Config::CACHE_ELEMENT, Config::ELEMENT>(
                bytes[i][2 * half + j / 2], j % 2);
          store_shared(address(i, half), pairs);
        }
    }
  }
};

}  // namespace sparge
