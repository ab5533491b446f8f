// Turns the lengths, padding masks and block tables that users pass into a `Sequence` and key bits
// for each sequence. All values are clamped, so none causes an access outside a tensor.
#pragma once
#include "arch/wave.h"
#include "attention/pages.h"
#include "attention/params.h"

namespace sparge {

constexpr int SEQUENCE_THREADS = 512;

struct Extent {
  int start, length;
};

DEVICE Extent varlen_extent(const SequenceParams& p, int side, int batch) {
  const auto edge = [&](int i) {
    return int(clamp<double>(value_at(p.cu_seqlens[side], i), 0, p.total_tokens[side]));
  };
  const int start = edge(batch), max_length = side ? p.geometry.sk : p.geometry.sq;
  return {start, clamp(edge(batch + 1) - start, 0, max_length)};
}

// For varlen queries that belong to no sequence: out = 0 and lse = -inf.
DEVICE void clear_results(const SequenceParams& p, int first, int end) {
  const u32 heads = p.geometry.q_heads, vecs = p.v_dim / VEC_ELEMENTS;
  for (int token = first + thread_index() / WAVE; token < end; token += SEQUENCE_THREADS / WAVE)
    for (u32 i = lane_index(); i < heads * vecs; i += WAVE) {
      const u32 head = i / vecs, vec = i % vecs;
      reinterpret_cast<Vec128*>(token_address(p.out, 0, head, token))[vec] = {};
      if (p.lse && vec == 0) p.lse[i64(head) * p.total_tokens[0] + token] = minus_infinity();
    }
}

DEVICE bool is_in_pool(const Pages& pages, int page) { return u32(page) < u32(pages.count); }

// Whether any of a sequence's first keys lies in a page outside the pool. For a whole workgroup.
DEVICE bool has_missing_page(const Pages& pages, int batch, int keys) {
  if (!pages.table) return false;
  const int* const row = pages.table + batch * pages.table_stride;
  int missing = false;
  const int entries = ceil_div(keys, pages.size.value);
  UNROLL_4_FOR (int i = thread_index(); i < entries; i += SEQUENCE_THREADS)
    missing |= !is_in_pool(pages, row[i]);
  return reduce_over_group<Max, SEQUENCE_THREADS>(missing);
}

// One workgroup describes one sequence.
DEVICE void write_sequence(const SequenceParams& p, int batch) {
  const Geometry& g = p.geometry;
  Extent q = {0, g.sq}, k = {0, int(clamp<double>(value_at(p.kv_lens, batch), 0, g.sk))};
  if (g.is_varlen) q = varlen_extent(p, 0, batch);
  if (g.is_varlen && !g.pages.table) k = varlen_extent(p, 1, batch);
  if (p.out.data) {
    if (batch == 0) clear_results(p, 0, q.start);
    const bool last = batch == g.batch - 1;
    const int next = last ? p.total_tokens[0] : varlen_extent(p, 0, batch + 1).start;
    clear_results(p, q.start + q.length, next);
  }

  int first = 0, end = k.length, count = k.length;
  const bool checks_pages = has_missing_page(g.pages, batch, k.length);
  const bool has_key_bits = p.key_mask || checks_pages;
  if (has_key_bits) {
    const u8* const mask = p.key_mask + batch * p.mask_stride;
    const int spans = ceil_div(g.sk, SPAN), keys = spans * SPAN;
    auto* const bits = reinterpret_cast<LaneMask*>(p.key_bits + i64(batch) * spans);
    constexpr int IN_FLIGHT = 256 / WAVE;  // A wave takes 256 keys at once.
    first = g.sk, end = count = 0;
    for (int start = thread_index(); start < keys; start += IN_FLIGHT * SEQUENCE_THREADS) {
      const auto key = [&](int i) { return start + i * SEQUENCE_THREADS; };
      u32 flags[IN_FLIGHT];
      UNROLL_FOR (int i = 0; i < IN_FLIGHT; ++i)
        flags[i] = p.key_mask ? mask[min(key(i), g.sk - 1)] : 1;
      if (checks_pages) {
        const Geometry& paged = reload_params(p).geometry;
        UNROLL_FOR (int i = 0; i < IN_FLIGHT; ++i)
          flags[i] *= is_in_pool(paged.pages, PagedKey::find(paged, batch, key(i)).page);
      }
      UNROLL_FOR (int i = 0; i < IN_FLIGHT; ++i) {
        const bool kept = key(i) < k.length && flags[i];
        const LaneMask of_wave = ballot(kept);
        if (lane_index() == 0 && key(i) < keys) bits[u32(key(i)) / WAVE] = of_wave;
        first = kept ? min(first, key(i)) : first;
        end = kept ? key(i) + 1 : end;
        count += kept;
      }
    }
    end = reduce_over_group<Max, SEQUENCE_THREADS>(end);
    first = min(reduce_over_group<Min, SEQUENCE_THREADS>(first), end);
    count = reduce_over_group<Sum, SEQUENCE_THREADS>(count);
  }
  if (thread_index() == 0)
    p.sequences[batch] = {q.start, k.start, q.length, first, end, count, has_key_bits};
}

// A sequence with one query goes to `decoding`, where the heads that share a KV head are its
// queries, and the causal mask and the window bound its keys. In the other array it has no queries.
DEVICE void separate_if_decoding(const DecodingParams& p, int batch) {
  const Geometry& g = p.geometry;
  Sequence other = sequence_of(g, batch), decoding = other;
  const KeptTokens keys = BlockInfo::of<true, false>(g, {batch, 0, 0}).visible;
  decoding.sq = other.sq == 1 ? g.q_heads / g.kv_heads : 0;
  decoding.first_key = keys.first, decoding.end_key = max(keys.first, keys.end);
  other.sq *= other.sq != 1;
  p.decoding[batch] = decoding, p.others[batch] = other;
}

}  // namespace sparge
