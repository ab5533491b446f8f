"""The portable main loop, in Triton. It mirrors the headers of `hip_kernels/common/`.

`sparge/_attention/kernels/triton.py` describes the constants and chooses them.
"""

import triton
import triton.language as tl

LOG2_E, LN_2 = tl.constexpr(1.4426950408889634), tl.constexpr(0.6931471805599453)
LOWEST = tl.constexpr(-3e38)  # Finite, so that a masked score minus it is no NaN
HIDDEN = tl.constexpr(float("-inf"))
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
    """Short of the positive factor that `_accumulate` applies."""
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
def _weights(logits: tl.tensor, top: tl.tensor, to_exponent: tl.tensor) -> tl.tensor:
    """The top's exponent is rounded, so its weight is only near 1. For a huge top it might
    overflow, so there the factor is a power of two: float32 is too coarse for that to show."""
    power = (to_exponent.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    factor = tl.where(tl.abs(top) < 2.0**24 / to_exponent, to_exponent, power)
    return tl.exp2(tl.fma(logits, factor, -(top * factor)))


@triton.jit
def _accumulate(
    out: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,
    logits: tl.tensor,
    v: tl.tensor,
    to_exponent: tl.tensor,
) -> tl.tuple:
    new_top = tl.maximum(top, tl.max(logits, 1))
    weights = _weights(logits, new_top[:, None], to_exponent)
    fade = tl.exp2((top - new_top) * to_exponent)
    out = tl.dot(weights.to(v.dtype), v, out * fade[:, None])
    return out, new_top, mass * fade + tl.sum(weights, 1)


@triton.jit
def _steps(lut: tl.tensor, at: tl.tensor, is_read: tl.tensor) -> tl.tensor:
    """How far these entries lie from the ones before. A null `lut` lists every block."""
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
    """The first entry from `entry` on whose block lies outside [low, high), or has a hole in its
    WORDS words of `key_bits`. So a damaged LUT leads nowhere outside K and V."""
    stop = end
    for start in range(entry, end, SCANNED):
        at = start + tl.arange(0, SCANNED)
        steps = _steps(lut, at, (at > entry) & (at < end))
        blocks = block + tl.cumsum(steps, 0)
        fits = (blocks >= low) & (blocks < high)
        for word in tl.static_range(WORDS):
            fits &= tl.load(key_bits + blocks * WORDS + word, fits & _is_set(key_bits), -1) == -1
        stop = tl.minimum(stop, tl.min(tl.where(fits, end, at)))
        block += tl.sum(steps)
    return stop


@triton.jit
def _without_holes(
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
    """A workgroup takes QUERIES queries of a row through one part of its blocks."""
    p = params.common
    g, parts = p.geometry, p.split.count
    tiles = g.blkq // QUERIES
    ticket, first_in_row = tl.program_id(0) // tiles, tl.program_id(0) % tiles * QUERIES
    row, part = ticket // parts, ticket % parts
    if _is_set(p.queue.order):
        row = tl.load(p.queue.order + row)
    q_block, batch_head = row % g.nq, row // g.nq
    batch, head = batch_head // g.q_heads, batch_head % g.q_heads
    kv_head = head // (g.q_heads // g.kv_heads)

    q_start, k_start, sq, first_key, end_key = 0, 0, g.sq, 0, g.sk
    key_bits = g.key_bits
    if MASKED:
        if _is_set(g.sequences):
            sequence = g.sequences + 6 * batch
            q_start, k_start = tl.load(sequence), tl.load(sequence + 1)
            sq = tl.load(sequence + 2, g.is_varlen != 0, sq)
            if g.keys_are_ordered == 0:
                first_key, end_key = tl.load(sequence + 3), tl.load(sequence + 4)
        owner = tl.where(g.keys_are_ordered != 0, batch * g.kv_heads + kv_head, batch)
        key_bits += tl.where(_is_set(key_bits), owner.to(tl.int64) * 2 * tl.cdiv(g.sk, 64), 0)

    # The query `own` sees the kept keys from `lowest + own` to `diagonal + own`.
    first_query, own = q_block * g.blkq + first_in_row, tl.arange(0, QUERIES)
    queries, offset = tl.minimum(sq - first_query, QUERIES), g.q_offset.all
    if _is_set(g.q_offset.each):
        offset = tl.load(g.q_offset.each + batch)
    lowest = first_query + _clamp(offset - g.window_left, -g.sq, g.sk).to(tl.int32)
    diagonal = first_query + _clamp(offset + g.window_right, -g.sq, g.sk).to(tl.int32)
    diagonal = tl.where(g.has_diagonal != 0, diagonal, g.sk)
    first_key, end_key = tl.maximum(first_key, lowest), tl.minimum(end_key, diagonal + queries)
    is_blind = (first_key >= end_key) | (queries <= 0)
    first_block = tl.where(is_blind, 0, first_key // BLKK)
    end_block = tl.where(is_blind, 0, tl.cdiv(end_key, BLKK))

    lut, length, block = p.lut, end_block - first_block, first_block
    if _is_set(lut):
        map_row = batch * p.map_batch_stride + head * p.map_head_stride + q_block
        lut += map_row.to(tl.int64) * g.nk
        length, block = _clamp(tl.load(p.valid_block_num + map_row), 0, end_block), tl.load(lut)
    entry = (length.to(tl.int64) * part // parts).to(tl.int32)
    end = (length.to(tl.int64) * (part + 1) // parts).to(tl.int32)
    for passed in range(0, entry, SCANNED):
        at = passed + 1 + tl.arange(0, SCANNED)
        block += tl.sum(_steps(lut, at, at <= entry))

    x = params.operands
    q_stride, k_stride, v_stride = x.q.token_stride, x.k.token_stride, x.v.token_stride
    q = _head(x.q, batch, head, q_start) + first_query * q_stride
    q = _load(q, q_stride, own < queries, DIM)
    keys, values = _head(x.k, batch, kv_head, k_start), _head(x.v, batch, kv_head, k_start)
    to_exponent = LOG2_E * (p.softcap if HAS_SOFTCAP else p.scale if POSITIVE else 1.0)
    out = tl.zeros((QUERIES, _columns(V_DIM).shape[1]), tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)
    top = mass + LOWEST / tl.maximum(to_exponent, 1.0)

    # A run of blocks that every query sees whole needs no mask. Those before and after it do.
    STEPS: tl.constexpr = BLKK // KEYS
    first_whole = tl.cdiv(tl.maximum(first_key, lowest + queries - 1), BLKK) if MASKED else 0
    end_whole = tl.minimum(end_key, diagonal + 1) // BLKK
    for run in tl.static_range(0 if MASKED else 1, 3):
        low, high = first_whole if run == 1 else 0, (first_whole, end_whole, end_block)[run]
        high = tl.minimum(high, end_block)
        stop = _end_of_run(
            lut, entry, block, end, low, high, key_bits, BLKK // 32 if MASKED and run == 1 else 0
        )
        ahead = _steps(lut, entry + 1, entry + 1 < end)  # Read a step before it is needed
        for step in range(entry * STEPS, stop * STEPS):
            start = block * BLKK + step % STEPS * KEYS
            key = start + tl.arange(0, KEYS)
            is_kept, keeps_any = tl.full((KEYS,), 1, tl.int1), True
            if run != 1:
                is_kept = (key >= first_key) & (key < end_key)
                if MASKED:
                    is_kept, keeps_any = _without_holes(is_kept, key_bits, start, end_key)
                    keeps_any &= start + KEYS > first_key
            if keeps_any:
                k = _load(keys + start * k_stride, k_stride, is_kept, DIM)
                logits = _logits(q, k, p, HAS_SOFTCAP, POSITIVE)
                if run != 1:
                    is_seen = key[None, :] <= tl.minimum(diagonal + own, end_key - 1)[:, None]
                    if MASKED:
                        is_seen &= is_kept[None, :] & (key[None, :] >= (lowest + own)[:, None])
                    logits = tl.where(is_seen, logits, HIDDEN)
                v = _load(values + start * v_stride, v_stride, is_kept, V_DIM)
                out, top, mass = _accumulate(out, top, mass, logits, v, to_exponent)
            block += tl.where(step % STEPS == STEPS - 1, ahead, 0)
            following = (step + 1) // STEPS + 1
            ahead = _steps(lut, following, following < end)
        entry = stop

    if BLOCK_MEANS:
        weights = p.block_means.log_weights + row.to(tl.int64) * p.block_means.pitch
        weights = tl.multiple_of(weights.to(tl.pointer_type(tl.float16)), 16)
        end_tile = tl.where(part == parts - 1, tl.cdiv(end_block, KEYS), 0)
        for tile in range(first_block // KEYS, end_tile):
            mean = tile * KEYS + tl.arange(0, KEYS)
            at, exists = g.nk * BLKK + tile * KEYS, mean < g.nk
            logits = _logits(
                q, _load(keys + at * k_stride, k_stride, exists, DIM), p, HAS_SOFTCAP, POSITIVE
            )
            logits += (tl.load(weights + mean) / to_exponent)[None, :]
            v = _load(values + at * v_stride, v_stride, exists, V_DIM)
            out, top, mass = _accumulate(out, top, mass, logits, v, to_exponent)

    # The top's weight counts as the product rounded it, so that a lone key gives its value exactly.
    best = _weights(top, top, to_exponent)
    out *= tl.where(mass == 0, 0.0, 1 / (mass - best + best.to(q.dtype).to(tl.float32)))[:, None]
    lse = (top * to_exponent + tl.log2(mass)) * LN_2
    exists, columns = own < queries, _columns(V_DIM)
    is_stored = exists[:, None] & (columns < V_DIM)
    if parts > 1:
        slot = (row * parts + part).to(tl.int64) * p.split.queries + first_in_row + own
        tl.store(p.split.out + slot[:, None] * V_DIM + columns, out, is_stored)
        tl.store(p.split.lse + slot, lse, exists)
    else:
        token = first_query + own
        if _is_set(p.block_means.q_order):
            order = p.block_means.q_order + batch_head.to(tl.int64) * g.sq
            token = tl.load(order + token, exists)
            token = tl.where(token < 0, sq - 1, tl.minimum(token, sq - 1))
        rows = _head(p.out, batch, head, q_start) + token[:, None] * p.out.token_stride
        tl.store(rows + columns, out.to(q.dtype), is_stored)
        lses = p.lse + batch * p.lse_batch_stride + head * p.lse_head_stride + q_start
        tl.store(lses + token, lse, exists & _is_set(p.lse))
