// The producer warpgroup: it walks the splits, and copies their queries and keys into the rings.
//
// TMA cannot gather, so each warp copies its 16 tokens of a tile with cp_async, half a latent at a
// time, eight lanes to a token. A lane's `lane_token` is one token's address, or null for zeros.
#pragma once
#include "arch/copy/cp_async.h"
#include "mla/kv.h"
#include "mla/sm90/pipeline.h"

namespace sparge::mla {

constexpr int TOKEN_LANES = Matrix::PANEL_COLUMNS / VEC_ELEMENTS;
constexpr int TOKENS_AT_ONCE = WAVE / TOKEN_LANES, PASSES = WARP_ROWS / TOKENS_AT_ONCE;

DEVICE int lane_vec() { return lane_index() % TOKEN_LANES; }
DEVICE int token_in_warp(int pass) { return pass * TOKENS_AT_ONCE + lane_index() / TOKEN_LANES; }

// The address of a lane's vector in the first panel. Odd passes differ in one swizzle bit.
DEVICE u32 lane_address(Matrix matrix, int pass) {
  const u32 first =
      matrix.address_of(Layout::first_row() + token_in_warp(0), lane_vec() * VEC_ELEMENTS);
  return (first ^ pass % 2 * TOKENS_AT_ONCE * sizeof(Vec128)) +
         Matrix::offset(pass * TOKENS_AT_ONCE, 0);
}

// Copies PANELS times 128 bytes of each token, from byte `first` on, to every STEP-th panel.
template <int PANELS, int STEP = 1, class AddressOf>
DEVICE void copy_panels(const u8* lane_token, int first, AddressOf address_of) {
  UNROLL_FOR (int pass = 0; pass < PASSES; ++pass) {
    const u64 token = __shfl_sync(ALL_LANES, u64(lane_token), token_in_warp(pass));
    const Vec128* const from = reinterpret_cast<const Vec128*>(token + first) + lane_vec();
    UNROLL_FOR (int panel = 0; panel < PANELS; ++panel)
      cp_async(address_of(pass) + panel * STEP * Matrix::PANEL_BYTES, from + panel * TOKEN_LANES,
               token);
  }
}

template <int PANELS>
DEVICE void copy_words(Matrix to, const u8* lane_token, int first) {
  copy_panels<PANELS>(lane_token, first, [&](int pass) { return lane_address(to, pass); });
}

// Half of the latent of FP8 tokens. The 128 bytes that share a scale are copied into the first of
// the two panels that they will fill. Odd tokens swap the row's halves, against bank conflicts.
class Fp8Half {
  static constexpr int RUNS = HALF / SCALED_COLUMNS;
  using Bytes = Vector<u32, 2>;

 public:
  using Scales = Vector<float, RUNS>;

  // Lanes 16 to 31 load the scales of the second half.
  DEVICE static Scales load_scales(const u8* lane_token) {
    if (!lane_token) return {};
    const float2* const pairs = reinterpret_cast<const float2*>(lane_token + SCALES_AT);
    const float2 pair = load_constant(pairs + lane_index() / WARP_ROWS);
    return {pair.x, pair.y};
  }

  DEVICE static void copy(Matrix to, const u8* lane_token, int half) {
    const auto address_of = [&](int pass) { return raw_address(to, pass, sizeof(Vec128)); };
    copy_panels<RUNS, 2>(lane_token, half * HALF, address_of);
  }

  // The copies must be done.
  template <Element ELEMENT>
  DEVICE static void dequantize_in_place(Matrix matrix, Scales lane_scales, int half) {
    __syncwarp();
    Raw next = read(matrix, 0, lane_scales, half);
    UNROLL_FOR (int pass = 0; pass < PASSES; ++pass) {
      const Raw raw = next;
      if (pass + 1 < PASSES) next = read(matrix, pass + 1, lane_scales, half);
      __syncwarp();
      UNROLL_FOR (int run = 0; run < RUNS; ++run)
        UNROLL_FOR (int i = 0; i < 2; ++i) {
          const Bytes bytes = raw.bytes[run][i];
          at<Vec128>(lane_address(matrix, pass) + (2 * run + i) * Matrix::PANEL_BYTES) =
              dequantize<ELEMENT>(bytes[0], bytes[1], raw.scales[run]);
        }
    }
  }

 private:
  struct Raw {
    Bytes bytes[RUNS][2];
    Scales scales;
  };

  template <class T>
  DEVICE static T& at(u32 address) {
    return *static_cast<T*>(__cvta_shared_to_generic(address));
  }

  // The address of a lane's `size` FP8 bytes.
  DEVICE static u32 raw_address(Matrix matrix, int pass, int size, int half_of_row = 0) {
    const u32 swap = (token_in_warp(0) + half_of_row) % 2 * Matrix::ROW_BYTES / 2;
    return matrix.address + Matrix::offset(Layout::first_row() + token_in_warp(pass), 0) +
           (lane_vec() * size ^ swap);
  }

  DEVICE static Raw read(Matrix matrix, int pass, Scales lane_scales, int half) {
    const int owner = half * WARP_ROWS + token_in_warp(pass);
    Raw raw;
    UNROLL_FOR (int run = 0; run < RUNS; ++run) {
      raw.scales[run] = __shfl_sync(ALL_LANES, lane_scales[run], owner);
      UNROLL_FOR (int i = 0; i < 2; ++i)
        raw.bytes[run][i] =
            at<Bytes>(raw_address(matrix, pass, sizeof(Bytes), i) + 2 * run * Matrix::PANEL_BYTES);
    }
    return raw;
  }
};

template <class Config>
class Producer {
  static constexpr int PANELS = HALF / Matrix::PANEL_COLUMNS;

 public:
  DEVICE Producer(const MlaParams& params, Pipeline& pipeline) : p_(params), pipeline_(pipeline) {}

  DEVICE void run(SplitIterator splits) {
    for (bool more = true; more;) {
      const KeySplit split = splits.next();
      const KeyList keys(p_, split, pipeline_.rows.list);
      const int first_entry = keys.entry(split.first_key + lane_row());
      more = splits.has_next();
      const u8* const query = query_address(p_, split.sequence, pipeline_.rows.first + lane_row());
      copy(lane_row() < pipeline_.rows.count ? query : nullptr, [](TileInfo&) {});

      const auto describer = [&](int first, const u8* token) {
        return [&, first, valid = u16(ballot(token))](TileInfo& info) {
          if (lane_index() == 0) info.valid[lane_row() / WARP_ROWS] = valid;
          if (thread_index() % WARPGROUP) return;
          info.causal_end = keys.causal_end(first);
          const bool has_next = first + TILE_KEYS < split.end_key;
          info.ends = has_next ? NOT_LAST : more ? ENDS_SPLIT : ENDS_PARTITION;
          info.sequence = split.sequence, info.slot = split.slot;
        };
      };
      if constexpr (Config::FP8_CACHE) gather_fp8(split, keys, keys.find(first_entry), describer);
      else gather(split, keys, keys.find(first_entry), describer);
    }
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  DEVICE static int lane_row() { return Layout::first_row() + lane_index() % WARP_ROWS; }

  DEVICE int acquire_half() { return halves_.producer_acquire(pipeline_.halves); }

  // Each thread arrives for its data, and one lane of each warp for the TileInfo.
  template <bool IS_COPYING>
  DEVICE void announce(int stage) {
    Mbarrier& full = pipeline_.halves[stage].full;
    IS_COPYING ? full.cp_async_arrive() : full.arrive();
    __syncwarp();
    full.arrive_if(lane_index() == 0);
  }

  template <class Describe>
  DEVICE void copy(const u8* token, Describe describe) {
    UNROLL_FOR (int half = 0; half < HALVES; ++half) {
      const int stage = acquire_half();
      copy_words<PANELS>(pipeline_.half(stage), token, half * HALF * sizeof(u16));
      if (half == 0) copy_rope(token, V_DIM * sizeof(u16), describe);
      announce<true>(stage);
    }
  }

  template <class Describe>
  DEVICE void copy_rope(const u8* token, int first, Describe describe) {
    const int stage = ropes_.advance().stage;
    copy_words<1>(pipeline_.rope(stage), token, first);
    describe(pipeline_.info[stage]);
  }

  // The next entry is loaded before the copies are issued, or it would return after them.
  template <class Describer>
  DEVICE void gather(const KeySplit& split, const KeyList& keys, const u8* token,
                     Describer describer) {
    int first = split.first_key;
    do {
      const int next_entry = keys.entry(first + TILE_KEYS + lane_row());
      copy(token, describer(first, token));
      token = keys.find(next_entry);
    } while ((first += TILE_KEYS) < split.end_key);
  }

  // Each half is dequantized while the next is in flight.
  template <class Describer>
  DEVICE void gather_fp8(const KeySplit& split, const KeyList& keys, const u8* token,
                         Describer describer) {
    int first = split.first_key, stages[HALVES], next_entry;
    Fp8Half::Scales next_scales;
    const auto start = [&](int half) {
      stages[half] = acquire_half();
      if (half == 0) {
        next_scales = Fp8Half::load_scales(token);
        next_entry = keys.entry(first + TILE_KEYS + lane_row());
      }
      Fp8Half::copy(pipeline_.half(stages[half]), token, half);
      if (half == 0) copy_rope(token, ROPE_AT, describer(first, token));
    };
    const auto finish = [&](int half, Fp8Half::Scales scales) {
      cp_async_commit();
      cp_async_wait<1>();
      Fp8Half::dequantize_in_place<Config::ELEMENT>(pipeline_.half(stages[half]), scales, half);
      announce<false>(stages[half]);
    };

    start(0);
    cp_async_commit();
    do {
      const auto scales = next_scales;
      start(1);
      finish(0, scales);
      token = keys.find(next_entry);
      if ((first += TILE_KEYS) < split.end_key) start(0);
      finish(1, scales);
    } while (first < split.end_key);
  }

  const MlaParams& p_;
  Pipeline& pipeline_;
  PipelineState<HALF_STAGES> halves_;
  PipelineState<ROPE_STAGES> ropes_;
};

}  // namespace sparge::mla
