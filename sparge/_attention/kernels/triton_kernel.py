"""The portable main loop, in Triton. It mirrors the headers of `hip_kernels/attention/`.

`sparge/_attention/kernels/triton.py` describes the constants and chooses them.
"""

import triton
import triton.language as tl

LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
LOWEST = tl.constexpr(-3e38)  # Finite, so that a masked score minus it is not NaN
MASKED_OUT = tl.constexpr(float("-inf"))
SCANNED = tl.constexpr(256)  # Entries of the LUT at a time


@triton.jit
def _is_set(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def _head(x: tl.tuple, batch: tl.tensor, head: tl.tensor, start: tl.tensor) -> tl.tensor:
    return x.data + batch * x.batch_stride + head * x.head_stride + start * x.start_stride


@triton.jit
def _columns(DIM: tl.constexpr) -> tl.tensor:
    """Never fewer than 64: on Hopper, Triton 3.6 makes wrong code for a V tile of 32."""
    return tl.arange(0, 64 << (DIM > 64) + (DIM > 128))[None, :]


@triton.jit
def _load(first: tl.tensor, stride: tl.tensor, is_read: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """A tile of tokens. What is not read is zero."""
    offsets = tl.arange(0, is_read.shape[0])[:, None] * stride + _columns(DIM)
    return tl.load(first + offsets, is_read[:, None] & (_columns(DIM) < DIM), 0.0)


@triton.jit
def _logits(
    q: tl.tensor, k: tl.tensor, p: tl.tuple, HAS_SOFTCAP: tl.constexpr, POSITIVE: tl.constexpr
) -> tl.tensor:
    """Without the positive factor, which `_accumulate` folds into its exp2."""
    x = tl.dot(q, k.T)
    if HAS_SOFTCAP:
        x *= p.scale / p.softcap
        # Near zero the first form of tanh would lose its digits to the subtraction.
        far, square = 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1), x * x
        x = tl.where(square < 0.015, x + x * square * (square * (2 / 15) - 1 / 3), far)
    elif not POSITIVE:
        x *= p.scale
    return x


@triton.jit
def _exp(logits: tl.tensor, row_max: tl.tensor, scale_log2: tl.tensor) -> tl.tensor:
    """P = exp2(logits * scale_log2 - row_max * scale_log2). The second product is rounded, so the
    largest P is only near 1. For a huge row_max it could overflow, so there the factor is rounded
    to a power of two, which float32 is too coarse to show."""
    power = (scale_log2.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    factor = tl.where(tl.abs(row_max) < 2.0**24 / scale_log2, scale_log2, power)
    return tl.exp2(tl.fma(logits, factor, -(row_max * factor)))


@triton.jit
def _accumulate(
    out: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    logits: tl.tensor,
    v: tl.tensor,
    scale_log2: tl.tensor,
) -> tl.tuple:
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    p = _exp(logits, new_max[:, None], scale_log2)
    rescale = tl.exp2((row_max - new_max) * scale_log2)
    out = tl.dot(p.to(v.dtype), v, out * rescale[:, None])
    return out, new_max, row_sum * rescale + tl.sum(p, 1)


@triton.jit
def _deltas(lut: tl.tensor, at: tl.tensor, is_read: tl.tensor) -> tl.tensor:
    """The deltas at these entries of the LUT. A null `lut` lists every block."""
    return tl.load(lut + at, is_read & _is_set(lut), is_read.to(tl.int32))


@triton.jit
def _end_of_run(
    lut: tl.tensor,
    entry: tl.tensor,
    block: tl.tensor,
    end: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    key_bits: tl.tensor,
    WORDS: tl.constexpr,
) -> tl.tensor:
    """The first entry from `entry` on whose block lies outside [low, high), or has a masked key in
    its WORDS words of `key_bits`. So a damaged LUT reads nothing outside K and V."""
    stop = end
    for start in range(entry, end, SCANNED):
        at = start + tl.arange(0, SCANNED)
        deltas = _deltas(lut, at, (at > entry) & (at < end))
        blocks = block + tl.cumsum(deltas, 0)
        fits = (blocks >= low) & (blocks < high)
        for word in tl.static_range(WORDS):
            fits &= tl.load(key_bits + blocks * WORDS + word, fits & _is_set(key_bits), -1) == -1
        stop = tl.minimum(stop, tl.min(tl.where(fits, end, at)))
        block += tl.sum(deltas)
    return stop


@triton.jit
def _apply_key_bits(
    is_kept: tl.tensor, key_bits: tl.tensor, start: tl.tensor, end_key: tl.tensor
) -> tl.tuple:
    """Applies `key_bits` to the tile of keys at `start`. Also tells if any of its bits is set."""
    key, union = tl.arange(0, is_kept.shape[0]), 0
    for word in tl.static_range(is_kept.shape[0] // 32):
        exists = start + 32 * word < end_key
        bits = tl.load(key_bits + start // 32 + word, exists & _is_set(key_bits), -1)
        is_kept &= (key // 32 != word) | (bits >> key % 32 & 1 != 0)
        union |= tl.where(exists, bits, 0)
    return is_kept, union != 0


@triton.jit
def attention(
    params: tl.tuple,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLKK: tl.constexpr,
    MASKED: tl.constexpr,
    BLOCK_MEANS: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr,
    POSITIVE: tl.constexpr,
) -> None:
    """A workgroup takes QUERIES queries of a Q block through one split of its K blocks."""
    p = params.common
    g, splits = p.geometry, p.split.count
    tiles = g.blkq // QUERIES
    work_index, first_row = tl.program_id(0) // tiles, tl.program_id(0) % tiles * QUERIES
    index, split = work_index // splits, work_index % splits
    if _is_set(p.queue.order):
        index = tl.load(p.queue.order + index)
    q_block, batch_head = index % g.nq, index // g.nq
    batch, head = batch_head // g.q_heads, batch_head % g.q_heads
    kv_head = head // (g.q_heads // g.kv_heads)

    q_start, k_start, sq, first_key, end_key = 0, 0, g.sq, 0, g.sk
    key_bits = g.key_bits
    if MASKED:
        if _is_set(g.sequences):
            sequence = g.sequences + 7 * batch
            q_start, k_start = tl.load(sequence), tl.load(sequence + 1)
            sq = tl.load(sequence + 2, g.is_varlen != 0, sq)
            if g.keys_are_ordered == 0:
                first_key, end_key = tl.load(sequence + 3), tl.load(sequence + 4)
        bits_row = tl.where(g.keys_are_ordered != 0, batch * g.kv_heads + kv_head, batch)
        key_bits += tl.where(_is_set(key_bits), bits_row.to(tl.int64) * 2 * tl.cdiv(g.sk, 64), 0)

    # Query `row` sees the kept keys from `window_start + row` to `diagonal + row`.
    first_query, row = q_block * g.blkq + first_row, tl.arange(0, QUERIES)
    queries, offset = tl.minimum(sq - first_query, QUERIES), g.q_offset.all
    if _is_set(g.q_offset.each):
        offset = tl.load(g.q_offset.each + batch)
    window_start = first_query + _clamp(offset - g.window_left, -g.sq, g.sk).to(tl.int32)
    diagonal = first_query + _clamp(offset + g.window_right, -g.sq, g.sk).to(tl.int32)
    diagonal = tl.where(g.has_diagonal != 0, diagonal, g.sk)
    first_key, end_key = (
        tl.maximum(first_key, window_start),
        tl.minimum(end_key, diagonal + queries),
    )
    is_empty = (first_key >= end_key) | (queries <= 0)
    first_block = tl.where(is_empty, 0, first_key // BLKK)
    end_block = tl.where(is_empty, 0, tl.cdiv(end_key, BLKK))

    lut, length, block = p.lut, end_block - first_block, first_block
    if _is_set(lut):
        map_row = batch * p.map_batch_stride + head * p.map_head_stride + q_block
        lut += map_row.to(tl.int64) * g.nk
        length, block = _clamp(tl.load(p.valid_block_num + map_row), 0, end_block), tl.load(lut)
    entry = (length.to(tl.int64) * split // splits).to(tl.int32)
    end = (length.to(tl.int64) * (split + 1) // splits).to(tl.int32)
    for passed in range(0, entry, SCANNED):
        at = passed + 1 + tl.arange(0, SCANNED)
        block += tl.sum(_deltas(lut, at, at <= entry))

    x = params.operands
    q_stride, k_stride, v_stride = x.q.token_stride, x.k.token_stride, x.v.token_stride
    q = _head(x.q, batch, head, q_start) + first_query * q_stride
    q = _load(q, q_stride, row < queries, DIM)
    keys, values = _head(x.k, batch, kv_head, k_start), _head(x.v, batch, kv_head, k_start)
    scale_log2 = LOG2_E * (p.softcap if HAS_SOFTCAP else p.scale if POSITIVE else 1.0)
    out = tl.zeros((QUERIES, _columns(V_DIM).shape[1]), tl.float32)
    row_sum = tl.zeros((QUERIES,), tl.float32)
    row_max = row_sum + LOWEST / tl.maximum(scale_log2, 1.0)

    # A run of full blocks needs no mask. The partial ones before and after it do.
    STEPS: tl.constexpr = BLKK // KEYS
    first_full = tl.cdiv(tl.maximum(first_key, window_start + queries - 1), BLKK) if MASKED else 0
    end_full = tl.minimum(end_key, diagonal + 1) // BLKK
    for run in tl.static_range(0 if MASKED else 1, 3):
        low, high = first_full if run == 1 else 0, (first_full, end_full, end_block)[run]
        high = tl.minimum(high, end_block)
        stop = _end_of_run(
            lut, entry, block, end, low, high, key_bits, BLKK // 32 if MASKED and run == 1 else 0
        )
        ahead = _deltas(lut, entry + 1, entry + 1 < end)  # Read a step before it is needed
        for step in range(entry * STEPS, stop * STEPS):
            start = block * BLKK + step % STEPS * KEYS
            key = start + tl.arange(0, KEYS)
            is_kept, keeps_any = tl.full((KEYS,), 1, tl.int1), True
            if run != 1:
                is_kept = (key >= first_key) & (key < end_key)
                if MASKED:
                    is_kept, keeps_any = _apply_key_bits(is_kept, key_bits, start, end_key)
                    keeps_any &= start + KEYS > first_key
            if keeps_any:
                k = _load(keys + start * k_stride, k_stride, is_kept, DIM)
                logits = _logits(q, k, p, HAS_SOFTCAP, POSITIVE)
                if run != 1:
                    is_visible = key[None, :] <= tl.minimum(diagonal + row, end_key - 1)[:, None]
                    if MASKED:
                        is_visible &= is_kept[None, :] & (
                            key[None, :] >= (window_start + row)[:, None]
                        )
                    logits = tl.where(is_visible, logits, MASKED_OUT)
                v = _load(values + start * v_stride, v_stride, is_kept, V_DIM)
                out, row_max, row_sum = _accumulate(out, row_max, row_sum, logits, v, scale_log2)
            block += tl.where(step % STEPS == STEPS - 1, ahead, 0)
            following = (step + 1) // STEPS + 1
            ahead = _deltas(lut, following, following < end)
        entry = stop

    if BLOCK_MEANS:
        log_weights = p.block_means.log_weights + index.to(tl.int64) * p.block_means.pitch
        log_weights = tl.multiple_of(log_weights.to(tl.pointer_type(tl.float16)), 16)
        end_tile = tl.where(split == splits - 1, tl.cdiv(end_block, KEYS), 0)
        for tile in range(first_block // KEYS, end_tile):
            mean = tile * KEYS + tl.arange(0, KEYS)
            at, exists = g.nk * BLKK + tile * KEYS, mean < g.nk
            logits = _logits(
                q, _load(keys + at * k_stride, k_stride, exists, DIM), p, HAS_SOFTCAP, POSITIVE
            )
            logits += (tl.load(log_weights + mean) / scale_log2)[None, :]
            v = _load(values + at * v_stride, v_stride, exists, V_DIM)
            out, row_max, row_sum = _accumulate(out, row_max, row_sum, logits, v, scale_log2)

    # The largest P is summed as PV rounded it, so that a lone key gives its value exactly.
    largest_p = _exp(row_max, row_max, scale_log2)
    out *= tl.where(
        row_sum == 0, 0.0, 1 / (row_sum - largest_p + largest_p.to(q.dtype).to(tl.float32))
    )[:, None]
    lse = (row_max * scale_log2 + tl.log2(row_sum)) * LN_2
    exists, columns = row < queries, _columns(V_DIM)
    is_stored = exists[:, None] & (columns < V_DIM)
    if splits > 1:
        partial = (index * splits + split).to(tl.int64) * p.split.queries + first_row + row
        tl.store(p.split.out + partial[:, None] * V_DIM + columns, out, is_stored)
        tl.store(p.split.lse + partial, lse, exists)
    else:
        token = first_query + row
        if _is_set(p.q_order):
            order = p.q_order + batch_head.to(tl.int64) * g.sq
            token = tl.load(order + token, exists)
            token = tl.where(token < 0, sq - 1, tl.minimum(token, sq - 1))
        rows = _head(p.out, batch, head, q_start) + token[:, None] * p.out.token_stride
        tl.store(rows + columns, out.to(q.dtype), is_stored)
        lses = p.lse + batch * p.lse_batch_stride + head * p.lse_head_stride + q_start
        tl.store(lses + token, lse, exists & _is_set(p.lse))
