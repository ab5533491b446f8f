// How a warp of the gatherer copies its 16 tokens of a tile, one half at a time.
//
// TMA cannot gather, so threads copy. Each lane knows where one token is, in `own`, or has null for
// zeros. Eight lanes copy each token. RoPE comes with the first half.
#pragma once
#include "mla/keys.h"
#include "arch/copy/tma.h"
#include "mla/sm90/pipeline.h"

namespace sparge::mla {

constexpr int COPYING_LANES = Matrix::PANEL_COLUMNS / VEC_ELEMENTS, TOKENS_AT_ONCE = WAVE / COPYING_LANES;
constexpr int PASSES = WARP_ROWS / TOKENS_AT_ONCE;

DEVICE int own_chunk() { return lane_index() % COPYING_LANES; }
DEVICE int token_in_warp(int pass) { return pass * TOKENS_AT_ONCE + lane_index() / COPYING_LANES; }

// A lane's chunk in the first panel. Odd passes differ in one bit of the swizzle.
DEVICE u32 own_place(Matrix matrix, int pass) {
  const u32 first = matrix.address_of(Layout::first_row() + token_in_warp(0), own_chunk() * VEC_ELEMENTS);
  return (first ^ pass % 2 * TOKENS_AT_ONCE * sizeof(Vec128)) +
         Matrix::offset(pass * TOKENS_AT_ONCE, 0);
}

// Copies PANELS times 128 bytes of each token, from byte `first` on, to every STEP-th panel.
template <int PANELS, int STEP = 1, class Place>
DEVICE void copy_panels(const u8* own, int first, Place place) {
  UNROLL for (int pass = 0; pass < PASSES; ++pass) {
    const u64 token = __shfl_sync(ALL_LANES, u64(own), token_in_warp(pass));
    const Vec128* const from = reinterpret_cast<const Vec128*>(token + first) + own_chunk();
    UNROLL for (int panel = 0; panel < PANELS; ++panel)
      copy_chunk(place(pass) + panel * STEP * Matrix::PANEL_BYTES, from + panel * COPYING_LANES,
                 token);
  }
}

template <int PANELS>
DEVICE void copy_words(Matrix to, const u8* own, int first) {
  copy_panels<PANELS>(own, first, [&](int pass) { return own_place(to, pass); });
}

// Half of some FP8 tokens. The bytes of a run with one scale land in the token's row of the first
// of the two panels that they will fill. Odd tokens swap that row's halves, to spread the banks.
class Fp8Half {
  static constexpr int RUNS = HALF / SCALED_COLUMNS;
  using Bytes = Vector<u32, 2>;

 public:
  using Scales = Vector<float, RUNS>;

  // The upper lanes take those of the second half.
  DEVICE static Scales load_scales(const u8* own) {
    if (!own) return {};
    const float2* const pairs = reinterpret_cast<const float2*>(own + SCALES_AT);
    const float2 pair = load_constant(pairs + lane_index() / WARP_ROWS);
    return {pair.x, pair.y};
  }

  DEVICE static void copy(Matrix to, const u8* own, int half) {
    const auto place = [&](int pass) { return landing(to, pass, sizeof(Vec128)); };
    copy_panels<RUNS, 2>(own, half * HALF, place);
  }

  // The copies must be done.
  template <Element ELEMENT>
  DEVICE static void widen_in_place(Matrix matrix, Scales own_scales, int half) {
    __syncwarp();
    Landed next = read(matrix, 0, own_scales, half);
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const Landed landed = next;
      if (pass + 1 < PASSES) next = read(matrix, pass + 1, own_scales, half);
      __syncwarp();
      UNROLL for (int run = 0; run < RUNS; ++run)
        UNROLL for (int i = 0; i < 2; ++i) {
          const Bytes bytes = landed.bytes[run][i];
          at<Vec128>(own_place(matrix, pass) + (2 * run + i) * Matrix::PANEL_BYTES) =
              widen<ELEMENT>(bytes[0], bytes[1], landed.scales[run]);
        }
    }
  }

 private:
  struct Landed {
    Bytes bytes[RUNS][2];
    Scales scales;
  };

  template <class T>
  DEVICE static T& at(u32 address) { return *static_cast<T*>(__cvta_shared_to_generic(address)); }

  // Where a lane's item of this size lies.
  DEVICE static u32 landing(Matrix matrix, int pass, int size, int half_of_row = 0) {
    const u32 swap = (token_in_warp(0) + half_of_row) % 2 * Matrix::ROW_BYTES / 2;
    return matrix.address + Matrix::offset(Layout::first_row() + token_in_warp(pass), 0) +
           (own_chunk() * size ^ swap);
  }

  DEVICE static Landed read(Matrix matrix, int pass, Scales own_scales, int half) {
    const int owner = half * WARP_ROWS + token_in_warp(pass);
    Landed landed;
    UNROLL for (int run = 0; run < RUNS; ++run) {
      landed.scales[run] = __shfl_sync(ALL_LANES, own_scales[run], owner);
      UNROLL for (int i = 0; i < 2; ++i)
        landed.bytes[run][i] =
            at<Bytes>(landing(matrix, pass, sizeof(Bytes), i) + 2 * run * Matrix::PANEL_BYTES);
    }
    return landed;
  }
};

}  // namespace sparge::mla
