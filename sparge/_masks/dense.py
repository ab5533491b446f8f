"""Finds the cheapest options of `attention` that express a dense `attn_mask`. It needs torch."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from host_ref.token_mask import HIDING_BIAS
from sparge._core.arrays import with_four_axes, without_repeats
from sparge._core.shapes import broadcasts

ELEMENTS_AT_ONCE = 2**27
SAMPLED_ROWS = 128
DOES_NOT_FIT = "its attn_mask does not fit q and k"
PAIRS = "visible_pairs"  # Among the options: what a token mask leaves of one head, if that is known


class ParsedMask(NamedTuple):
    options: dict[str, Any]  # Keyword arguments of `attention`, and perhaps `PAIRS`
    active_queries: Tensor | None = None  # bool [B, Sq]: those that see a key. None if all do.

    @property
    def has_token_mask(self) -> bool:
        """Whether it is more than padding, a causal mask and a window."""
        return "attn_mask" in self.options or "key_ranges" in self.options

    @property
    def is_padding_or_causal(self) -> bool:
        return not self.has_token_mask and "window_size" not in self.options


def is_causal_bias(mask: Tensor) -> bool:
    """Whether it is from torch's `causal_lower_right` or `causal_upper_left`."""
    module = sys.modules.get("torch.nn.attention.bias")  # Importing it would load torch.compile.
    return module is not None and type(mask) is module.CausalBias


def parse_causal_bias(bias: Any, sq: int, sk: int) -> ParsedMask | str:
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return ParsedMask({"is_causal": True})  # As torch does, whatever the lengths
    if bias.seq_len_q != sq or bias.seq_len_kv != sk:
        return DOES_NOT_FIT
    return ParsedMask({"is_causal": True, "q_offset": sk - sq})


def parse_dense_mask(
    mask: Tensor, q: Tensor, sk: int, in_graph: bool, is_reused: bool
) -> ParsedMask | str:
    """The mask as options of `attention`, or the reason why torch would refuse it.

    Reading a mask synchronizes with the device, so `in_graph` it is used unread. So is a boolean
    one that broadcasts over heads and queries. Unless the result `is_reused`, only some rows are
    read of a mask that neither is causal nor has cheaper options than `attn_mask` or `key_ranges`.
    """
    is_usual = mask.device == q.device and (mask.dtype == torch.bool or mask.is_floating_point())
    if not is_usual or not broadcasts(mask.shape, (*q.shape[:-1], sk)):
        return DOES_NOT_FIT
    mask = without_repeats(with_four_axes(mask))
    mask, sq = mask.expand(-1, -1, -1, sk), q.shape[-2]
    if mask.dtype == torch.bool and mask.shape[1] == mask.shape[2] == 1:
        return ParsedMask({"key_padding_mask": mask[:, 0, 0]})
    if in_graph or _starts_as_pure_bias(mask):
        return ParsedMask({"attn_mask": mask})
    if not is_reused and (step := mask.shape[2] // SAMPLED_ROWS) > 1:
        sample = _find_pattern(_scan(mask, step), sq)
        if not sample.is_band and not sample.is_causal:
            return ParsedMask({"attn_mask": mask, PAIRS: sample.pairs})
    rows = _scan(mask, 1)
    return _as_options(mask, rows, _find_pattern(rows, sq))


def parse_key_ranges(ranges: Tensor, keys: Tensor) -> ParsedMask:
    """The same for `[B or 1, Sq, 2]` ranges, from 0 to Sk, of the bool `[B or 1, Sk]` kept keys."""
    batch, sq = max(len(ranges), len(keys)), ranges.shape[1]
    keys, (first, stop) = keys.expand(batch, -1), ranges.expand(batch, -1, -1).unbind(2)
    before = torch.nn.functional.pad(keys.cumsum(1), (1, 0))
    count = (before.gather(1, stop) - before.gather(1, first)).clamp(min=0)
    bounds = [(x * (count > 0))[:, None] for x in (first, stop, count)]
    rows = _Rows._make([torch.arange(sq, device=keys.device), *bounds, keys, keys.new_zeros(())])
    return _as_options(None, rows, _find_pattern(rows, sq))


def with_diagonal(parsed: ParsedMask) -> ParsedMask:
    """Adds to an `attn_mask` that was not read the lowest causal mask that hides nothing more.

    It gives a decoder the selectors' rules for causal masks, and waits for nothing.
    """
    mask = parsed.options["attn_mask"]
    seen = mask if mask.dtype == torch.bool else ~(mask <= HIDING_BIAS)
    sq, sk = mask.shape[2:]
    is_active, from_end = seen.flip(3).to(torch.uint8).max(3)
    beyond = sk - 1 - from_end - torch.arange(sq, device=mask.device)
    offset = beyond.masked_fill(is_active == 0, -sq).max()
    return ParsedMask(parsed.options | {"is_causal": True, "q_offset": offset})


def _starts_as_pure_bias(mask: Tensor) -> bool:
    """Whether the first query has a bias and sees every key, which rules out all other options."""
    if mask.dtype == torch.bool:
        return False
    least, greatest = torch.stack(mask[:, :, 0].aminmax()).tolist()
    return least > HIDING_BIAS and not least == greatest == 0


class _Rows(NamedTuple):
    """What some rows of a mask see. `first`, `stop` and `count` are `[B, H, rows]`."""

    queries: Tensor  # The indices of these rows
    first: Tensor
    stop: Tensor  # One past the last visible key, or 0
    count: Tensor
    keys: Tensor  # bool [B, Sk]: those that any of these rows sees
    has_bias: Tensor


def _scan(mask: Tensor, step: int) -> _Rows:
    """Of every `step`th row, up to the last."""
    batch, heads, sq, sk = mask.shape
    start, parts = (sq - 1) % step, []
    keys = torch.zeros(batch, sk, dtype=torch.bool, device=mask.device)
    has_bias = keys.new_zeros(())
    for chunk in mask[:, :, start::step].split(max(ELEMENTS_AT_ONCE // (batch * heads * sk), 1), 2):
        seen = chunk
        if mask.dtype != torch.bool:
            seen = ~(chunk <= HIDING_BIAS)  # A NaN is a bias.
            has_bias |= (seen != (chunk == 0)).any()
        flags = seen.view(torch.uint8)
        keys |= flags.amax((1, 2)).bool()
        parts.append(torch.stack([flags.argmax(3), sk - flags.flip(3).argmax(3), _count(flags)]))
    first, stop, count = torch.cat(parts, 3)
    queries = torch.arange(start, sq, step, device=mask.device)
    return _Rows(queries, first, stop * (count > 0), count, keys, has_bias)


def _count(flags: Tensor) -> Tensor:
    """Sums 128 at a time as bytes, since a plain `sum` first copies all of them to int64."""
    whole = flags.shape[3] // 128
    runs = flags[..., : whole * 128].unflatten(3, (whole, 128)).sum(4, dtype=torch.uint8)
    return runs.sum(3) + flags[..., whole * 128 :].sum(3)


class _Pattern(NamedTuple):
    """Each flag `is_...` but `is_causal` says that a rule, less the padding, gives the mask."""

    low: int  # The bounds of `key - query` over the visible pairs
    high: int
    diagonal: int  # `key - query` for the last query and the last visible key, or 0 if that is more
    pairs: int  # In one head, on average
    is_unbounded: bool  # A query sees all keys, or none
    is_triangle: bool  # ... all up to `query + high`, or none
    is_band: bool  # ... all from `query + low` to `query + high`, or none
    is_ranges: bool  # ... all from `first` to `stop`
    has_gaps: bool  # Some of those ranges hold padding
    sees_all_keys: bool
    has_all_queries: bool

    @property
    def is_causal(self) -> bool:
        """Whether it lies within a causal mask."""
        return self.high <= self.diagonal


def _find_pattern(rows: _Rows, sq: int) -> _Pattern:
    """A row holds all the keys between two bounds on it if it holds as many as there are."""
    queries, first, stop, count, keys, has_bias = rows
    sk, is_idle = keys.shape[1], count == 0
    before = torch.nn.functional.pad(keys.cumsum(1), (1, 0))[:, None].expand(-1, count.shape[1], -1)

    def keys_before(places: Tensor) -> Tensor:
        return before.gather(2, places.clamp(0, sk).expand_as(count))

    low = (first - queries).masked_fill(is_idle, sk).min()
    high = (stop - 1 - queries).masked_fill(is_idle, -sq).max()
    bounds = torch.stack([first, stop, count])
    is_plain = (bounds == bounds[:, :, :1]).all() & ~has_bias
    triangle = keys_before(queries + high + 1)
    band, ranges = triangle - keys_before(queries + low), keys_before(stop) - keys_before(first)
    expected = torch.stack([before[..., -1:].expand_as(count), triangle, band, ranges])
    rules = ((count == expected) | is_idle).flatten(1).all(1) & is_plain
    numbers = torch.stack([low, high, (stop.max() - sq).clamp(min=0), count.sum()])
    flags = torch.stack([(count != stop - first).any(), keys.all(), ~is_idle.any()])
    found = torch.cat([numbers, rules, flags]).tolist()
    return _Pattern._make([*found[:3], found[3] * sq // count.numel(), *map(bool, found[4:])])


def _as_options(mask: Tensor | None, rows: _Rows, pattern: _Pattern) -> ParsedMask:
    """`is_causal` is set even where it hides nothing more, since selectors have rules for it."""
    causal = {"is_causal": True, "q_offset": pattern.high}
    padding = {} if pattern.sees_all_keys else {"key_padding_mask": rows.keys}
    if not pattern.is_band:
        options = {PAIRS: pattern.pairs, **(causal if pattern.is_causal else {})}
        if not pattern.is_ranges:
            return ParsedMask({"attn_mask": mask, **options})
        ranges = torch.stack([rows.first[:, 0], rows.stop[:, 0]], 2).int().squeeze(0)
        return ParsedMask({"key_ranges": ranges} | options | (padding if pattern.has_gaps else {}))

    band: dict[str, Any]
    if pattern.is_triangle:
        band = {} if pattern.is_unbounded else causal
    elif pattern.is_causal:
        band = {**causal, "window_size": (pattern.high - pattern.low, None)}
    else:
        offset = max(pattern.diagonal, pattern.low)
        band = {"q_offset": offset, "window_size": (offset - pattern.low, pattern.high - offset)}
    return ParsedMask(band | padding, None if pattern.has_all_queries else rows.count[:, 0] > 0)
