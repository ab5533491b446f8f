"""The targets of token masks, and what each way to give a mask costs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import sparge
from benchmarks.targets import compare
from benchmarks.targets.compare import Figure, K, Result, local_qkv, random_qkv
from sparge import patterns
from sparge.bench.machine import Machine
from sparge.bench.timing import Call

TOKENS = 32 * K
WAN_GRID = (21, 30, 52)
# Text fills Wan's 32,760 tokens up to 32K, since FlexAttention is slower at a ragged length.
TEXT_TOKENS = 8
DOCUMENTS = (5000, 1211, 9000, 333, 7100, 2750, 6021, 1353)
TILED_GRID, TILE, WINDOW = (16, 32, 64), (4, 8, 8), (3, 3, 3)
ROUNDS, BURST_MS = 4, 60
MAX_DIFFERENCE = 0.01  # Relative L2. Rounding to bfloat16 gives about 0.003.

Qkv = tuple[Any, Any, Any]
MaskMod = Callable[[Any, Any, Any, Any], Any]


def masks(machine: Machine) -> Iterator[Result]:
    """Beside FlexAttention, which compiles once: all its masks have the same `mask_mod` code."""
    qkv, place = random_qkv(TOKENS), machine.place
    flex = partial(torch.compile(flex_attention, dynamic=False, fullgraph=True), *qkv)
    documents = _document_ranges(place, DOCUMENTS)
    for name, mask, ranges in (
        ("block-causal", _block_causal(place), _frame_ranges(place)),
        ("documents", _from_ranges(documents), documents),
    ):
        theirs = partial(flex, block_mask=_block_mask(_in_ranges(ranges), place))
        yield _beside_flex(machine, name, mask, partial(sparge.attention, *qkv, mask), theirs)

    tiles = _block_mask(_in_window, place)
    if tiles.kv_num_blocks.any():
        raise RuntimeError(f"Tiles of {TILE} leave FlexAttention partial blocks. Use whole ones.")
    tiles.mask_mod = _in_ranges(documents)  # It runs only in partial blocks.
    mask = _sliding_tiles(place)
    ours = partial(sparge.attention, *qkv, mask.without_order())
    yield _beside_flex(machine, "sliding tiles", mask, ours, partial(flex, block_mask=tiles))


def mask_costs(machine: Machine) -> Iterator[Result]:
    """With no peer, so FlexAttention does not compile."""
    qkv = random_qkv(TOKENS)
    yield from _visible_pairs(machine, qkv)
    yield from _gathering(machine, qkv)
    yield from _classifying(machine)
    yield from _mask_arguments(machine, qkv)
    yield from _selectors(machine, qkv)


def _beside_flex(machine: Machine, name: str, mask: Any, ours: Call, theirs: Call) -> Result:
    _check_same(f"{name} and FlexAttention", ours(), theirs())
    ms = machine.time({"ours": ours, "theirs": theirs}, 2 * ROUNDS, BURST_MS)
    what = f"{name}, 32K at {mask.density:.2f} / FlexAttention"
    return compare.time_ratio(what, ms["ours"], ms["theirs"], 1.4)


def _visible_pairs(machine: Machine, qkv: Qkv) -> Iterator[Result]:
    place = machine.place
    tested = {
        "block-causal": _block_causal(place),
        "documents": _from_ranges(_document_ranges(place, DOCUMENTS)),
        "sliding tiles": _sliding_tiles(place),
        "Wan's tiles": _wan_tiles(place),
        "radial": _radial(place),
    }
    calls = {name: partial(sparge.attention, *qkv, x.without_order()) for name, x in tested.items()}
    calls["causal"] = partial(sparge.attention, *qkv, is_causal=True)
    ms = machine.time(calls, ROUNDS, BURST_MS)
    causal = ms["causal"] / ((TOKENS + 1) / (2 * TOKENS))
    for name, mask in tested.items():
        visible = _visible_share(mask, qkv)
        detail = f"{ms[name]:.3f} ms for {visible:.3f} of the pairs; causal {ms['causal']:.3f} ms"
        what = f"time per visible pair, {name} / is_causal"
        yield Figure(what, ms[name] / visible / causal, 0, detail)


def _gathering(machine: Machine, qkv: Qkv) -> Iterator[Result]:
    place = machine.place
    for name, mask in (
        ("sliding tiles", _sliding_tiles(place)),
        ("radial", _radial(place)),
    ):
        gathering = partial(sparge.attention, *qkv, mask)
        q, k, v = (x[:, :, mask.order] for x in qkv)
        in_order = partial(sparge.attention, q, k, v, mask.without_order())
        _check_same(f"{name} in the two orders", gathering()[:, :, mask.order], in_order())
        ms = machine.time({"gathering": gathering, "in order": in_order}, ROUNDS, BURST_MS)
        yield _times(f"time of {name} with gathering / in order", ms["gathering"], ms["in order"])


def _classifying(machine: Machine) -> Iterator[Result]:
    place, ranges = machine.place, _frame_ranges(machine.place)
    classify = partial(sparge.token_mask, (TOKENS, TOKENS), device=place)
    calls: dict[str, Call] = {
        "key_ranges": partial(classify, key_ranges=ranges),
        "a mask_mod": partial(classify, mask_mod=_in_ranges(ranges)),
        "a boolean attn_mask": partial(classify, attn_mask=_dense(ranges)),
        "block_causal": partial(_block_causal, place),
        "sliding_tile": partial(_sliding_tiles, place),
        "radial": partial(_radial, place),
    }
    for name, ms in machine.time(calls, ROUNDS).items():
        yield Figure(f"ms to classify 32K, {name}", ms, 0)


def _mask_arguments(machine: Machine, qkv: Qkv) -> Iterator[Result]:
    """The block-causal mask in each form that `attention` takes."""
    ranges = _frame_ranges(machine.place)
    mask_mod, visible = _in_ranges(ranges), _dense(ranges)
    additive = torch.zeros_like(visible, dtype=qkv[0].dtype).masked_fill_(~visible, -torch.inf)
    bits = sparge.token_mask((TOKENS, TOKENS), mask_mod=mask_mod, device=machine.place)
    attend = partial(sparge.attention, *qkv)
    prebuilt = partial(attend, _block_causal(machine.place))
    calls: dict[str, Call] = {
        "a prebuilt mask_mod": partial(attend, bits),
        "key_ranges=": partial(attend, key_ranges=ranges),
        "mask_mod=": partial(attend, mask_mod=mask_mod),
        "a BlockMask": partial(attend, _block_mask(mask_mod, machine.place)),
        "a boolean attn_mask=": partial(attend, attn_mask=visible),
        "an additive attn_mask=": partial(attend, attn_mask=additive),
    }
    for name, call in calls.items():
        _check_same(f"{name} and the prebuilt mask", call(), prebuilt())
    ms = machine.time(calls | {"prebuilt": prebuilt}, ROUNDS, BURST_MS)
    for name in calls:
        yield _times(f"time with {name} / prebuilt key ranges", ms[name], ms["prebuilt"])


def _selectors(machine: Machine, qkv: Qkv) -> Iterator[Result]:
    """On random input `Within` runs dense, its worst case, so it also gets local input."""
    mask = _block_causal(machine.place)
    for name, inputs, selector in (
        ("Budget(0.25)", qkv, sparge.Budget(0.25)),
        ("Within(0.05)", qkv, sparge.Within(0.05)),
        ("Within(0.05), local", local_qkv(TOKENS), sparge.Within(0.05)),
    ):
        sparse = partial(sparge.attention, *inputs, selector, attn_mask=mask)
        _, stats = sparse(return_stats=True)
        calls = {"sparse": sparse, "dense": partial(sparge.attention, *inputs, mask)}
        ms = machine.time(calls, ROUNDS, BURST_MS)
        detail = f"{ms['sparse']:.3f} against {ms['dense']:.3f} ms, at {stats.density:.2f}"
        yield Figure(
            f"block-causal, {name} / the mask alone", ms["dense"] / ms["sparse"], 0, detail
        )


def _visible_share(mask: sparge.TokenMask, qkv: Qkv) -> float:
    """With all logits 0, a query's LSE is the log of its keys. `to_dense` would take seconds."""
    q, k, v = qkv
    _, lse = sparge.attention(torch.zeros_like(q), k, v, mask.without_order(), return_lse=True)
    return float(lse.exp().mean()) / TOKENS


def _times(what: str, ours: float, other: float) -> Figure:
    return Figure(*compare.time_ratio(what, ours, other, 0, limit=True))


def _check_same(what: str, ours: Any, other: Any) -> None:
    difference = float((ours.float() - other.float()).norm() / other.float().norm())
    if not difference <= MAX_DIFFERENCE:
        raise RuntimeError(f"The outputs of {what} differ by {difference:.3g} of their norm.")


def _block_causal(place: Any) -> sparge.TokenMask:
    return patterns.block_causal(WAN_GRID, text_tokens=TEXT_TOKENS, text_first=True, device=place)


def _sliding_tiles(place: Any) -> sparge.TokenMask:
    return patterns.sliding_tile(TILED_GRID, TILE, WINDOW, device=place)


def _wan_tiles(place: Any) -> sparge.TokenMask:
    """The tiles do not divide this grid."""
    return patterns.sliding_tile(WAN_GRID, TILE, WINDOW, text_tokens=TEXT_TOKENS, device=place)


def _radial(place: Any) -> sparge.TokenMask:
    return patterns.radial(WAN_GRID, text_tokens=TEXT_TOKENS, device=place)


def _frame_ranges(place: Any) -> Any:
    """The key ranges of `_block_causal`."""
    frames, height, width = WAN_GRID
    ranges = _document_ranges(place, (TEXT_TOKENS, *[height * width] * frames))
    ranges[:, 0] = 0
    return ranges


def _document_ranges(place: Any, lengths: Sequence[int]) -> Any:
    sizes = torch.tensor(lengths)
    bounds = torch.stack([sizes.cumsum(0) - sizes, sizes.cumsum(0)], 1)
    return bounds.repeat_interleave(sizes, 0).to(place, torch.int32)


def _from_ranges(ranges: Any) -> sparge.TokenMask:
    return sparge.token_mask((TOKENS, TOKENS), key_ranges=ranges)


def _in_ranges(ranges: Any) -> MaskMod:
    starts, stops = (x.clone(memory_format=torch.contiguous_format) for x in ranges.unbind(1))
    return lambda b, h, q_idx, kv_idx: (kv_idx >= starts[q_idx]) & (kv_idx < stops[q_idx])


def _dense(ranges: Any) -> Any:
    index = torch.arange(TOKENS, device=ranges.device)
    return _in_ranges(ranges)(0, 0, index[:, None], index)


def _in_window(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    """Sliding tiles, for tokens that are in tile order."""
    visible, stride = True, TILE[0] * TILE[1] * TILE[2]
    for axis in 2, 1, 0:
        count, half = TILED_GRID[axis] // TILE[axis], WINDOW[axis] // 2
        centre, key = (
            (q_idx // stride % count).clamp(half, count - 1 - half),
            kv_idx // stride % count,
        )
        visible = visible & (key >= centre - half) & (key <= centre + half)
        stride *= count
    return visible


def _block_mask(mask_mod: MaskMod, place: Any) -> BlockMask:
    return create_block_mask(mask_mod, None, None, TOKENS, TOKENS, device=place)
