// Turns a Q block's draw into what the main loop reads: its list, its residual and its LUT.
#pragma once
#include "attention/lut.h"
#include "select/keys/draw.h"

namespace sparge {

constexpr int LIST_THREADS = 128;
constexpr int LIST_WAITS = -1, LIST_IS_DONE = -2;  // In place of a length

// One workgroup writes for one Q block.
template <class Config>
class ListWriter {
 public:
  DEVICE ListWriter(const KeyParams& p, int index)
      : p_(p), g_(p.geometry), index_(index), q_block_(QBlock::at(g_, index)),
        info_(info_of<Config>(g_, q_block_)), draw_(p.draws[index]),
        drawn_(p.drawn + i64(index) * g_.nk) {
    const KeptTokens listable = info_.visible_to_all(g_);
    spans_ = {listable.first / SPAN,
              listable.first < listable.end ? ceil_div(listable.end, SPAN) : 0};
  }

  // A list that does not fit waits for the next round. The rounds have room for any likely draw,
  // and beyond that the Q block is dense.
  DEVICE void run() {
    const Counts counts = count();
    const int start = draw_.factor < infinity() ? allocate(counts.entries) : -1;
    const bool is_dense = start < 0;
    if (is_dense && draw_.factor < infinity() && int(p_.round) < p_.rounds - 1) {
      if (thread_index() == 0) p_.key_lists.lists[index_].length = LIST_WAITS;
      return;
    }
    write_residual(start, is_dense ? 0 : write_entries(start), is_dense);
    if (thread_index() == 0)
      p_.counts[index_] = {is_dense ? counts.visible : counts.computed, counts.visible};
    if (p_.block_map) write_map(is_dense);
    if (thread_index() < WAVE) write_lut(is_dense);
  }

 private:
  struct Counts {
    int visible, computed, entries;

    DEVICE Counts operator+(const Counts& x) const {
      return {visible + x.visible, computed + x.computed, entries + x.entries};
    }
  };

  DEVICE static int padded(u32 entries) {
    return (entries + LIST_TILE - 1) / LIST_TILE * LIST_TILE;
  }
  DEVICE bool is_listable(int span) const {
    return spans_.has(span) && !info_.is_cut_by_token_mask(g_, span);
  }
  DEVICE u64 listed(int span) const {
    return info_.is_cut_by_token_mask(g_, span) ? 0 : drawn_[span];
  }
  DEVICE int end_of_piece(int first) const { return min(first + p_.piece_spans, spans_.end); }

  DEVICE Counts count() const {
    Counts own = {}, total = {};
    const KeptTokens& visible = info_.visible;
    UNROLL_1_FOR (int span = info_.first_block + thread_index(); span < info_.end_block;
                  span += LIST_THREADS) {
      if (info_.entry(g_, span) == EMPTY_BLOCK) continue;
      const int keys = is_listable(span) && !visible.bits
                           ? min(visible.end, (span + 1) * SPAN) - max(visible.first, span * SPAN)
                           : popcount(visible.from(span * SPAN));
      own.visible += keys;
      own.computed += is_listable(span) ? 0 : keys;
    }
    int first = spans_.first;
    do {
      UNROLL_4_FOR (int span = first + thread_index(); span < end_of_piece(first);
                    span += LIST_THREADS)
        own.entries += popcount(listed(span));
      const Counts piece = reduce_over_group<Sum, LIST_THREADS>(own);
      total = total + Counts{piece.visible, piece.computed + piece.entries, padded(piece.entries)};
      own = {}, first = end_of_piece(first);
    } while (first < spans_.end);
    return total;
  }

  // Gives -1 if there is no room.
  DEVICE int allocate(int entries) const {
    SHARED int start;
    if (thread_index() == 0) start = atomic_add(as_global(p_.used_entries) + p_.round, entries);
    group_barrier();
    return start + entries <= p_.list_entries ? start : -1;
  }

  struct ListEnd {
    int entry, last_key;
  };

  // Returns the length, without the last padding.
  DEVICE int write_entries(int start) const {
    constexpr float LOWEST_HALF = -65504;
    ListEnd end = {start};
    for (int first = spans_.first; first < spans_.end; first = end_of_piece(first)) {
      end.entry = padded(end.entry);
      for (int span = first; span < end_of_piece(first); span += LIST_THREADS)
        append_chunk(end, span, end_of_piece(first));
      static_assert(LIST_THREADS >= LIST_TILE);
      if (const int entry = end.entry + thread_index(); entry < padded(end.entry))
        write_entry(entry, end.last_key, LOWEST_HALF);
    }
    return end.entry - start;
  }

  // Each thread finds the keys of one span. They pass through shared memory, so that adjacent
  // threads write adjacent entries.
  DEVICE void append_chunk(ListEnd& end, int first_span, int end_span) const {
    constexpr int IN_FLIGHT = 4;
    SHARED u16 keys[LIST_THREADS * SPAN];
    const int span = first_span + thread_index();
    const u64 all_bits = span < end_span ? listed(span) : 0;
    int count, position = prefix_sum_over_group<LIST_THREADS>(popcount(all_bits), count);
    UNROLL_FOR (int first = 32; first >= 0; first -= 32)
      UNROLL_1_FOR (u32 bits = all_bits >> first; bits; bits ^= 1u << highest_lane(bits))
        keys[--position] = thread_index() * SPAN + first + highest_lane(bits);
    group_barrier();

    const KeyInterval sampled = sampled_keys(g_, info_);
    const u8* const scores = reinterpret_cast<const u8*>(score_runs(p_, index_));
    const u8* const of_values = reinterpret_cast<const u8*>(value_score_runs(p_, q_block_));
    for (int first = thread_index(); first < count; first += IN_FLIGHT * LIST_THREADS) {
      int key[IN_FLIGHT];
      u8 priority[IN_FLIGHT];
      UNROLL_FOR (int j = 0; j < IN_FLIGHT; ++j) {
        key[j] = first_span * SPAN + keys[min(first + j * LIST_THREADS, count - 1)];
        priority[j] = min(scores[u32(key[j])] + of_values[u32(key[j])], OUTLIER);
      }
      UNROLL_FOR (int j = 0; j < IN_FLIGHT; ++j) {
        if (first + j * LIST_THREADS >= count) break;
        const float chance = 1 - miss_chance(decode(priority[j]), draw_.factor);
        const float log_weight = Config::POSITIONAL
                                     ? fast_log2(fma(fast_reciprocal(chance) - 1, p_.shrinkage, 1))
                                     : -fast_log2(chance);
        const bool is_sampled =
            key[j] >= sampled.first && key[j] < sampled.end && !is_dense(p_.dense[1], key[j]);
        write_entry(end.entry + first + j * LIST_THREADS, key[j], is_sampled ? log_weight : 0);
      }
    }
    if (count) end = {end.entry + count, first_span * SPAN + keys[count - 1]};
  }

  DEVICE void write_entry(u32 entry, int key, float log_weight) const {
    p_.key_lists.keys[entry] = key;
    p_.key_lists.log_weights[entry] = pack<Element::F16>(log_weight, 0);
  }

  DEVICE void write_residual(int start, int length, bool is_dense) const {
    constexpr int PITCH = RESIDUAL_PITCH<Config>;
    const auto residual = [&](int i) {
      const float* const sums = p_.residual_sums + i64(index_) * p_.draw_splits * PITCH + i;
      float sum = 0;
      UNROLL_8_FOR (int split = 0; split < p_.draw_splits; ++split) sum += sums[split * PITCH];
      return is_dense ? 0 : sum * draw_.residual_scale;
    };
    float* const columns = p_.key_lists.residuals + i64(index_) * Config::V_DIM;
    const float out_factor = 1 - residual(Config::V_DIM);
    UNROLL_1_FOR (u32 i = thread_index(); i < Config::V_DIM; i += LIST_THREADS)
      columns[product_column(i / STRIP_ROWS, i % STRIP_ROWS)] = residual(i);
    if (thread_index() == 0) p_.key_lists.lists[index_] = {max(start, 0), length, out_factor};
  }

  DEVICE bool is_in_lut(int block, bool is_dense) const {
    return info_.is_visible(g_, block) && (is_dense || info_.is_partial(g_, block));
  }

  DEVICE void write_map(bool is_dense) const {
    UNROLL_1_FOR (int block = thread_index(); block < g_.nk; block += LIST_THREADS)
      p_.block_map[i64(index_) * g_.nk + block] =
          is_in_lut(block, is_dense) || (is_listable(block) && drawn_[block]);
  }

  DEVICE void write_lut(bool is_dense) const {
    const auto is_kept = [&](int first) { return is_in_lut(first + lane_index(), is_dense); };
    const int blocks = Config::POSITIONAL || is_dense ? info_.end_block : 0;
    p_.valid_block_num[index_] = write_lut_row(p_.lut + i64(index_) * g_.nk, blocks, is_kept);
  }

  const KeyParams& p_;
  const Geometry& g_;
  const int index_;
  const QBlock q_block_;
  const BlockInfo info_;
  const Draw draw_;
  const u64* const drawn_;
  SpanRange spans_;  // Those that may have keys in the list
};

// After the first round, only the Q blocks that wait have work.
template <class Config>
DEVICE void write_list_in_round(const KeyParams& p, int index) {
  if (p.round) {
    const bool any_waits = p.used_entries[p.round - 1] > p.list_entries;
    if (index == 0 && thread_index() == 0) *p.key_lists.is_idle = !any_waits;
    if (!any_waits) return;
    int& length = p.key_lists.lists[index].length;
    const bool waits = length == LIST_WAITS;
    group_barrier();
    if (!waits && thread_index() == 0) length = LIST_IS_DONE;
    if (!waits) return;
  }
  ListWriter<Config>(p, index).run();
}

}  // namespace sparge
