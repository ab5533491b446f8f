// The warpgroup that walks the pieces and brings their queries and keys into the rings.
//
// TMA cannot gather, so threads copy. A warp has 16 tokens of a tile. Its lanes look up one each,
// and then eight lanes copy each token.
#pragma once
#include "common/mla/keys.h"
#include "hopper/mla/pipeline.h"

namespace sparge::mla {

template <class Config>
class Gatherer {
  static constexpr int LANES = Matrix::PANEL_COLUMNS / CHUNK, AT_ONCE = WAVE / LANES;
  static constexpr int PASSES = WARP_ROWS / AT_ONCE, LINE = 128;
  static constexpr int TOKEN_BYTES = Config::FP8_CACHE ? FP8_TOKEN_BYTES : QK_DIM * sizeof(u16);

 public:
  DEVICE Gatherer(const MlaParams& params, Pipeline& pipeline) : p_(params), pipeline_(pipeline) {}

  DEVICE void run(Pieces pieces) {
    const int own = Layout::first_row() + lane_index() % WARP_ROWS;
    for (bool more = true; more;) {
      const Piece piece = pieces.take();
      const KeyList keys(p_, piece, pipeline_.rows.list);
      const int first_entry = keys.entry(piece.first_key + own);
      more = pieces.any_left();
      const u8* const query = query_address(p_, piece.sequence, pipeline_.rows.first + own);
      copy(own < pipeline_.rows.count ? query : nullptr, [](Notes&) {});

      const u8* token = keys.find(first_entry);
      for (int first = piece.first_key, is_last = false; !is_last; first += TILE_KEYS) {
        is_last = first + TILE_KEYS >= piece.end_key;
        const int next_entry = keys.entry(first + TILE_KEYS + own);
        const u16 found = ballot(token);
        const auto describe = [&](Notes& notes) {
          if (lane_index() == 0) notes.found[own / WARP_ROWS] = found;
          if (thread_index() % WARPGROUP) return;
          notes.room = keys.room(first);
          notes.ends = !is_last ? NOTHING : more ? PIECE : PARTITION;
          notes.sequence = piece.sequence, notes.slot = piece.slot;
        };
        int slots[HALVES];
        if constexpr (Config::FP8_CACHE) copy_fp8(token, slots, describe);
        else copy(token, describe);
        token = keys.find(next_entry);
        if (Config::PREFETCHES) prefetch(token);
        if constexpr (Config::FP8_CACHE) widen_in_place<0>(slots);
      }
    }
    commit_copies();
    await_copies<0>();
  }

 private:
  DEVICE int free_half() {
    const auto at = halves_.take();
    pipeline_.halves[at.slot].released.wait(at.parity ^ 1);
    return at.slot;
  }

  DEVICE static int part() { return lane_index() % LANES; }
  DEVICE static int row_in_warp(int pass) { return pass * AT_ONCE + lane_index() / LANES; }

  DEVICE static const u8* token_of(int pass, const u8* own) {
    return reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, u64(own), row_in_warp(pass)));
  }

  DEVICE static u32 place(Matrix matrix, int pass, int chunk) {
    const u32 first = matrix.address_of(Layout::first_row() + row_in_warp(0), chunk * CHUNK);
    return (first ^ pass % 2 * AT_ONCE * sizeof(Chunk)) + Matrix::offset(pass * AT_ONCE, 0);
  }

  DEVICE void announce(int slot) {
    Barrier& filled = pipeline_.halves[slot].filled;
    filled.arrive_after_copies();
    __syncwarp();
    filled.arrive_if(lane_index() == 0);
  }

  // RoPE and the notes come with the first half.
  template <class Describe>
  DEVICE void copy(const u8* own, Describe describe) {
    const int rope = ropes_.take().slot;
    UNROLL for (int half = 0; half < HALVES; ++half) {
      const int slot = free_half();
      UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        const u8* const token = token_of(pass, own);
        const u16* const from = reinterpret_cast<const u16*>(token) + part() * CHUNK;
        const u32 to = place(pipeline_.half(slot), pass, part());
        UNROLL for (int column = 0; column < HALF; column += Matrix::PANEL_COLUMNS)
          copy_chunk(to + Matrix::offset(0, column), from + half * HALF + column, token);
        if (half == 0) copy_chunk(place(pipeline_.rope(rope), pass, part()), from + V_DIM, token);
      }
      if (half == 0) describe(pipeline_.notes[rope]);
      announce(slot);
    }
  }

  // Of each run with one scale, a lane widens 16 bytes into two chunks. The bytes land in the place
  // of one of them, and the scales in that of the first run's other. So no lane waits for another.
  // The lanes of the second panel take their chunks in the other order, which spreads the banks.
  DEVICE static int is_swapped() { return part() >= LANES / 2; }
  DEVICE u32 landing(int slot, int pass) const {
    return place(pipeline_.half(slot), pass, 2 * part() + is_swapped());
  }

  template <class Describe>
  DEVICE void copy_fp8(const u8* own, int (&slots)[HALVES], Describe describe) {
    const int rope = ropes_.take().slot;
    UNROLL for (int half = 0; half < HALVES; ++half) {
      slots[half] = free_half();
      UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        const u8* const token = token_of(pass, own);
        const u8* const from = token + part() * sizeof(Chunk);
        const u32 to = landing(slots[half], pass);
        UNROLL for (int column = 0; column < HALF; column += SCALED_COLUMNS)
          copy_chunk(to + Matrix::offset(0, column), from + half * HALF + column, token);
        copy_chunk(to ^ sizeof(Chunk), token + SCALES_AT, token);
        if (half == 0) copy_chunk(place(pipeline_.rope(rope), pass, part()), from + ROPE_AT, token);
      }
      commit_copies();
      if (half == 0) describe(pipeline_.notes[rope]);
    }
  }

  template <class T>
  DEVICE static T& at(u32 address) { return *static_cast<T*>(__cvta_shared_to_generic(address)); }

  template <int WHICH>
  DEVICE void widen_in_place(const int (&slots)[HALVES]) {
    constexpr int RUNS = HALF / SCALED_COLUMNS;
    using Bytes = Vector<u32, 2>;
    using Scales = Vector<float, RUNS>;
    struct Landed { Bytes bytes[RUNS][2]; Scales scales; };
    const auto read = [&](int pass) {
      const u32 first = landing(slots[WHICH], pass), own = first + is_swapped() * sizeof(Bytes);
      Landed landed;
      UNROLL for (int run = 0; run < RUNS; ++run)
        UNROLL for (int i = 0; i < 2; ++i)
          landed.bytes[run][i] =
              at<Bytes>((own ^ i * sizeof(Bytes)) + Matrix::offset(0, run * SCALED_COLUMNS));
      landed.scales = at<Scales>((first ^ sizeof(Chunk)) + WHICH * sizeof(Scales));
      return landed;
    };

    await_copies<HALVES - 1 - WHICH>();
    Landed next = read(0);
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const Landed landed = next;
      if (pass + 1 < PASSES) next = read(pass + 1);
      UNROLL for (int run = 0; run < RUNS; ++run)
        UNROLL for (int i = 0; i < 2; ++i) {
          const u32 to = landing(slots[WHICH], pass) ^ i * sizeof(Chunk);
          const Bytes bytes = landed.bytes[run][i];
          at<Chunk>(to + Matrix::offset(0, run * SCALED_COLUMNS)) =
              widen<Config::ELEMENT>(bytes[0], bytes[1], landed.scales[run]);
        }
    }
    Barrier& filled = pipeline_.halves[slots[WHICH]].filled;
    fence_for_async_reads();
    filled.arrive();
    filled.arrive_if(lane_index() == 0);
    if constexpr (WHICH + 1 < HALVES) widen_in_place<WHICH + 1>(slots);
  }

  // Two lanes have each token.
  DEVICE static void prefetch(const u8* token) {
    if (!token) return;
    const int first = lane_index() / WARP_ROWS * LINE;
    UNROLL for (int offset = 0; offset < TOKEN_BYTES; offset += 2 * LINE)
      prefetch_to_l2(token + lesser(first + offset, TOKEN_BYTES - 1));
  }

  const MlaParams& p_;
  Pipeline& pipeline_;
  Cursor<HALF_SLOTS> halves_;
  Cursor<ROPE_SLOTS> ropes_;
};

}  // namespace sparge::mla
