"""The fixed attention patterns of video models, each as a `TokenMask`.

`grid` is `(frames, height, width)` in tokens, which lie in row-major order. `text_tokens` more
follow the video, or with `text_first` precede it. `device=None` gives a mask for NumPy arrays.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from host_ref.token_mask import BLKQ
from sparge._classify.api import token_mask
from sparge._classify.token_mask import TokenMask
from sparge._core.arrays import moved
from sparge._core.checks import as_count, as_flag, as_real

__all__ = ["block_causal", "radial", "sliding_tile"]

_MAX_TOKENS = 2**22  # The classes of so many blocks take 8 GiB.


def block_causal(
    grid: Sequence[int],
    frames_per_block: int = 1,
    *,
    window_frames: int | None = None,
    sink_frames: int = 0,
    independent_first_frame: bool = False,
    text_tokens: int = 0,
    text_first: bool = False,
    device: Any = None,
) -> TokenMask:
    """A frame sees its own block of frames and all earlier ones, as in CausVid and Self-Forcing.

    With `window_frames` it sees only that many, counted back from the end of its block, and the
    first `sink_frames`. With `independent_first_frame`, frame 0 is a block by itself. The video
    sees the text. The text sees only itself, or it would carry later frames to earlier ones.
    """
    frames, height, width = _as_sizes("grid", grid)
    block = as_count("frames_per_block", frames_per_block, least=1)
    sinks = min(as_count("sink_frames", sink_frames), frames)
    window = frames + block
    if window_frames is not None:
        window = as_count("window_frames", window_frames, least=1)
    elif sinks:
        raise ValueError(
            f"sink_frames is {sink_frames}, but without window_frames all earlier frames are "
            "visible anyway. Pass window_frames too, or leave sink_frames out."
        )
    if window < block:
        raise ValueError(
            f"window_frames is {window}, but it includes a query's own block, so it must be at "
            f"least frames_per_block, which is {block}."
        )
    alone = int(as_flag("independent_first_frame", independent_first_frame))
    per_frame = height * width
    is_text = _text_flags(frames * per_frame, text_tokens, text_first)
    shape, video_start = (len(is_text),) * 2, int(is_text.argmin())

    end = ((np.arange(frames) - alone) // block + 1) * block + alone
    frame_ranges = np.stack([end - window, end]).clip(0, frames)
    ranges = _with_text(video_start + per_frame * frame_ranges.repeat(per_frame, 1), is_text)
    # The text and the sinks that touch a query's range join it.
    sink_stop = video_start + sinks * per_frame
    ranges[0, ranges[0] <= sink_stop] = 0
    if not is_text[-1] and (sink_stop == 0 or not ranges[0].any()):
        ranges[1, is_text] = video_start
        return token_mask(shape, key_ranges=moved(ranges.T.copy(), device))

    bounds, text = moved(ranges, device), moved(is_text, device)

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        is_near = (kv_idx >= bounds[0, q_idx]) | (kv_idx < sink_stop)
        return text[kv_idx] | (is_near & (kv_idx < bounds[1, q_idx]))

    return token_mask(shape, mask_mod=mask_mod, device=device)


def sliding_tile(
    grid: Sequence[int],
    tile: Sequence[int],
    window: Sequence[int] | Sequence[Sequence[int]],
    *,
    text_tokens: int = 0,
    text_first: bool = False,
    device: Any = None,
) -> TokenMask:
    """Sliding Tile Attention: a tile of the grid sees the `window` of tiles that is centred on it.

    `tile` is `(frames, height, width)` in tokens, and the last tile of an axis may be shorter.
    `window` is the same in tiles, or a list with one for each query head. At a border it moves
    inward, and keeps its size. The text sees all tokens, and all see the text.
    """
    grid, tile = _as_sizes("grid", grid), _as_sizes("tile", tile)
    counts = np.array([-(-size // step) for size, step in zip(grid, tile, strict=True)])
    windows = _as_windows(window, counts)
    is_text = _text_flags(math.prod(grid), text_tokens, text_first)
    tiles = _tile_coordinates(grid, tile, is_text)
    coordinates = moved(tiles, device)
    sizes, last_starts = (moved(x.astype(np.int32), device) for x in (windows, counts - windows))

    def in_window(h: Any, q_idx: Any, kv_idx: Any) -> Any:
        visible = True
        for axis in range(3):
            size, key = sizes[h, axis], coordinates[axis, kv_idx]
            start = (coordinates[axis, q_idx] - size // 2).clamp(0, last_starts[h, axis])
            visible = visible & (key >= start) & (key < start + size)
        return visible

    return _tiled_mask(in_window, tiles, is_text, device, heads=len(windows))


def radial(
    grid: Sequence[int],
    decay_factor: float = 1.0,
    *,
    tile: int = 128,
    sink_frames: int = 1,
    text_tokens: int = 0,
    text_first: bool = False,
    device: Any = None,
) -> TokenMask:
    """Radial Attention: a band around a query's place in each frame, which narrows with distance.

    A frame of `n` tokens is cut into tiles of `tile` consecutive ones. For frames `d` apart, let
    `span = 2 ** (n.bit_length() - d.bit_length())`. Tile `a` sees tile `b` if `d <= 1`, or if

        abs(a - b) <= max(1, decay_factor * span / tile)  and  d % max(1, tile // span) == 0

    All tokens see the first `sink_frames` and the text, and the text sees all tokens.
    """
    frames, height, width = _as_sizes("grid", grid)
    if not 0 < (decay_factor := as_real("decay_factor", decay_factor)) < math.inf:
        raise ValueError(f"decay_factor is {decay_factor}, but must be positive and finite.")
    tile = as_count("tile", tile, least=1)
    sinks = min(as_count("sink_frames", sink_frames), frames)
    per_frame = height * width
    is_text = _text_flags(frames * per_frame, text_tokens, text_first)
    tiles = _tile_coordinates((frames, per_frame), (1, tile), is_text)

    def half_width(distance: int) -> int:
        """In tiles. It is -1 for a frame that is skipped."""
        span = 2.0 ** (per_frame.bit_length() - distance.bit_length())
        if distance <= 1:
            return per_frame
        if distance % max(1, tile // span):
            return -1
        return int(min(max(1, decay_factor * span / tile), per_frame))

    half_widths = moved(np.array([half_width(d) for d in range(frames)], np.int32), device)
    frame, place = (moved(x, device) for x in tiles)

    def in_band(h: Any, q_idx: Any, kv_idx: Any) -> Any:
        limit = half_widths[abs(frame[q_idx] - frame[kv_idx])]
        return (abs(place[q_idx] - place[kv_idx]) <= limit) | (frame[kv_idx] < sinks)

    return _tiled_mask(in_band, tiles, is_text, device)


def _tiled_mask(
    sees: Callable[..., Any], tiles: NDArray, is_text: NDArray, device: Any, heads: int = 1
) -> TokenMask:
    """In tile order. `sees(h, q_idx, kv_idx)` decides within the video, and the text is dense."""
    text, tokens = moved(is_text, device), len(is_text)

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return sees(h, q_idx, kv_idx) | text[q_idx] | text[kv_idx]

    order = _tile_order(tiles, is_text)
    return token_mask((1, heads, tokens, tokens), mask_mod=mask_mod, order=order, device=device)


def _tile_order(tiles: NDArray, is_text: NDArray) -> NDArray | None:
    """Tile after tile, and then the text. None if the tokens are in that order already.

    Tiles go by the largest power of two that divides their size, so that a short tile at a border
    does not push the whole ones after it off the edges of the blocks.
    """
    number = np.ravel_multi_index(tuple(tiles), tiles.max(1) + 1)
    alignment = np.gcd(np.bincount(number[~is_text])[number], BLKQ)
    order = np.lexsort((number, -alignment, is_text))
    return None if (order == np.arange(len(order))).all() else order


def _tile_coordinates(grid: Sequence[int], tile: Sequence[int], is_text: NDArray) -> NDArray:
    """`[axes, tokens]`"""
    places = np.indices(grid).reshape(len(grid), -1)
    return _with_text(places // np.array(tile)[:, None], is_text)


def _with_text(video: NDArray, is_text: NDArray) -> NDArray:
    """From `[rows, video tokens]` to int32 `[rows, tokens]`, with zeros for the text."""
    table = np.zeros((len(video), len(is_text)), np.int32)
    table[:, ~is_text] = video
    return table


def _text_flags(video_tokens: int, text_tokens: Any, text_first: Any) -> NDArray:
    text_tokens = as_count("text_tokens", text_tokens)
    if (tokens := video_tokens + text_tokens) > _MAX_TOKENS:
        raise ValueError(
            f"grid and text_tokens make {tokens:,} tokens, but the limit is {_MAX_TOKENS:,}. "
            "The grid counts tokens, not pixels: 81 frames of 480 x 832 in Wan are (21, 30, 52)."
        )
    if as_flag("text_first", text_first):
        return np.arange(tokens) < text_tokens
    return np.arange(tokens) >= video_tokens


def _as_sizes(name: str, value: Any) -> tuple[int, ...]:
    sizes = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(sizes, (list, tuple)) or len(sizes) != 3:
        raise TypeError(f"{name} is {value!r}, but must be (frames, height, width).")
    return tuple(as_count(f"{name}[{axis}]", x, least=1) for axis, x in enumerate(sizes))


def _as_windows(value: Any, counts: NDArray) -> NDArray:
    """`[heads or 1, 3]`, cut to the `counts` of tiles."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, (list, tuple)) and value and np.ndim(value[0]):
        windows = [_as_sizes(f"window[{head}]", x) for head, x in enumerate(value)]
    else:
        windows = [_as_sizes("window", value)]
    for window in windows:
        if any(size % 2 == 0 and size < count for size, count in zip(window, counts, strict=True)):
            raise ValueError(
                f"window is {window}, but a size must be odd, so that it has a centre, or cover "
                f"its whole axis. It counts tiles, of which the grid has {tuple(counts.tolist())}."
            )
    return np.minimum(windows, counts)
