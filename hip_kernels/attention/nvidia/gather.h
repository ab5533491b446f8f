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

  // FP8 rows fill the first half of the tile's columns, and then need `widen`.
  template <int COLUMNS>
  DEVICE static void copy(Matrix to, const PagedRows<Config>& head, PagedKey lane_key) {
    const u64 lane_address = u64(head.address(lane_key));
    constexpr int IN_WORD = WIDENS<Config> ? 2 : 1;
    Rows::template copy_rows<COLUMNS / IN_WORD>(
        to, head.columns / IN_WORD, [&](int lane, int offset) -> typename Rows::Source {
          const u64 address = shuffle_64(lane_address, lane);
          return {reinterpret_cast<const u8*>(address) + offset, address != 0};
        });
  }

  // Turns each FP8 vector that this thread has copied into two of 16 bits. The last four lanes of a
  // row store those in the other order, which avoids bank conflicts.
  template <int COLUMNS>
  DEVICE static void widen(Matrix tile) {
    constexpr int PANEL = Matrix::PANEL_COLUMNS, VECS = ceil_div(COLUMNS, 2 * PANEL);
    constexpr int PASSES = min(4 / VECS, Rows::PASSES);  // At once
    const int lane = lane_index() % Rows::LANES_IN_ROW, swaps = lane / 4;
    const u32 from = Rows::first_address(tile, lane * VEC_ELEMENTS);
    const u32 to = Rows::first_address(tile, (2 * lane + swaps) * VEC_ELEMENTS);
    UNROLL_FOR (int first = 0; first < Rows::PASSES; first += PASSES) {
      Vec128 bytes[PASSES * VECS];
      UNROLL_FOR (int i = 0; i < PASSES * VECS; ++i)
        bytes[i] = load_shared(Rows::address(from, first + i / VECS, i % VECS * PANEL));
      __syncwarp();
      UNROLL_FOR (int i = 0; i < PASSES * VECS; ++i) {
        const int column = i % VECS * 2 * PANEL;
        if (column + PANEL >= COLUMNS && swaps) continue;
        UNROLL_FOR (int half = 0; half < 2; ++half) {
          Vec128 pairs;
          UNROLL_FOR (int j = 0; j < 4; ++j) {
            const int word = 2 * half + j / 2;
            pairs[j] = widen_pair<Config::CACHE_ELEMENT, Config::ELEMENT>(
                swaps ? bytes[i][word ^ 2] : bytes[i][word], j % 2);
          }
          store_shared(Rows::address(to ^ half * VEC_BYTES, first + i / VECS, column), pairs);
        }
      }
    }
  }
};

}  // namespace sparge
