// The warpgroup that walks the pieces and brings their queries and keys into the rings.
#pragma once
#include "mla/sm90/copies.h"

namespace sparge::mla {

template <class Config>
class Gatherer {
  static constexpr int PANELS = HALF / Matrix::PANEL_COLUMNS;

 public:
  DEVICE Gatherer(const MlaParams& params, Pipeline& pipeline) : p_(params), pipeline_(pipeline) {}

  DEVICE void run(Pieces pieces) {
    for (bool more = true; more;) {
      const Piece piece = pieces.take();
      const KeyList keys(p_, piece, pipeline_.rows.list);
      const int first_entry = keys.entry(piece.first_key + own_row());
      more = pieces.any_left();
      const u8* const query = query_address(p_, piece.sequence, pipeline_.rows.first + own_row());
      copy(own_row() < pipeline_.rows.count ? query : nullptr, [](Notes&) {});

      const auto describer = [&](int first, const u8* token) {
        return [&, first, found = u16(ballot(token))](Notes& notes) {
          if (lane_index() == 0) notes.found[own_row() / WARP_ROWS] = found;
          if (thread_index() % WARPGROUP) return;
          notes.room = keys.room(first);
          notes.ends = first + TILE_KEYS < piece.end_key ? NOTHING : more ? PIECE : PARTITION;
          notes.sequence = piece.sequence, notes.slot = piece.slot;
        };
      };
      if constexpr (Config::FP8_CACHE) gather_fp8(piece, keys, keys.find(first_entry), describer);
      else gather(piece, keys, keys.find(first_entry), describer);
    }
    commit_copies();
    await_copies<0>();
  }

 private:
  DEVICE static int own_row() { return Layout::first_row() + lane_index() % WARP_ROWS; }

  DEVICE int free_half() { return halves_.take_released(pipeline_.halves); }

  // Each thread arrives for its data, and one of each warp for its notes.
  template <bool IS_COPYING>
  DEVICE void announce(int slot) {
    Barrier& filled = pipeline_.halves[slot].filled;
    IS_COPYING ? filled.arrive_after_copies() : filled.arrive();
    __syncwarp();
    filled.arrive_if(lane_index() == 0);
  }

  template <class Describe>
  DEVICE void copy(const u8* token, Describe describe) {
    UNROLL for (int half = 0; half < HALVES; ++half) {
      const int slot = free_half();
      copy_words<PANELS>(pipeline_.half(slot), token, half * HALF * sizeof(u16));
      if (half == 0) copy_rope(token, V_DIM * sizeof(u16), describe);
      announce<true>(slot);
    }
  }

  template <class Describe>
  DEVICE void copy_rope(const u8* token, int first, Describe describe) {
    const int slot = ropes_.take().slot;
    copy_words<1>(pipeline_.rope(slot), token, first);
    describe(pipeline_.notes[slot]);
  }

  // The next entry is asked for before the copies, or it would come back behind them.
  template <class Describer>
  DEVICE void gather(const Piece& piece, const KeyList& keys, const u8* token,
                     Describer describer) {
    int first = piece.first_key;
    do {
      const int next_entry = keys.entry(first + TILE_KEYS + own_row());
      copy(token, describer(first, token));
      token = keys.find(next_entry);
    } while ((first += TILE_KEYS) < piece.end_key);
  }

  // Each half is widened while the next is on its way.
  template <class Describer>
  DEVICE void gather_fp8(const Piece& piece, const KeyList& keys, const u8* token,
                         Describer describer) {
    int first = piece.first_key, slots[HALVES], next_entry;
    Fp8Half::Scales next_scales;
    const auto start = [&](int half) {
      slots[half] = free_half();
      if (half == 0) {
        next_scales = Fp8Half::load_scales(token);
        next_entry = keys.entry(first + TILE_KEYS + own_row());
      }
      Fp8Half::copy(pipeline_.half(slots[half]), token, half);
      if (half == 0) copy_rope(token, ROPE_AT, describer(first, token));
    };
    const auto finish = [&](int half, Fp8Half::Scales scales) {
      commit_copies();
      await_copies<1>();
      Fp8Half::widen_in_place<Config::ELEMENT>(pipeline_.half(slots[half]), scales, half);
      announce<false>(slots[half]);
    };

    start(0);
    commit_copies();
    do {
      const auto scales = next_scales;
      start(1);
      finish(0, scales);
      token = keys.find(next_entry);
      if ((first += TILE_KEYS) < piece.end_key) start(0);
      finish(1, scales);
    } while (first < piece.end_key);
  }

  const MlaParams& p_;
  Pipeline& pipeline_;
  Cursor<HALF_SLOTS> halves_;
  Cursor<ROPE_SLOTS> ropes_;
};

}  // namespace sparge::mla
