"""`sparge.patterns` against plain definitions, which are written here as loops over dense masks."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch

import sparge
from sparge.patterns import block_causal, radial, sliding_tile
from tests.inputs import make_qkv
from tests.truth import assert_attention

FULL = 1  # In `TokenMask.blocks`
TEXTS = {
    "no text": {},
    "text last": {"text_tokens": 7},
    "text first": {"text_tokens": 70, "text_first": True},
}


def plain_block_causal(
    grid, frames_per_block=1, window_frames=None, sink_frames=0, independent_first_frame=False
):
    frames, size = grid[0], grid[1] * grid[2]
    seen = np.zeros((frames, frames + frames_per_block), bool)
    starts = [0] * independent_first_frame
    starts += range(independent_first_frame, frames + frames_per_block, frames_per_block)
    for start, stop in itertools.pairwise(starts):
        history = list(range(stop))
        seen[start:stop, history[:sink_frames] + history[-(window_frames or stop) :]] = True
    return seen[None, :, :frames].repeat(size, 1).repeat(size, 2)


def plain_sliding_tile(grid, tile, window):
    def along(length, step, size):
        """The window is the `size` nearest tiles."""
        tiles = range(-(-length // step))
        nearest = [sorted(tiles, key=lambda other: abs(other - own))[:size] for own in tiles]
        return [[k // step in nearest[q // step] for k in range(length)] for q in range(length)]

    heads = [map(along, grid, tile, sizes) for sizes in np.reshape(window, (-1, 3))]
    return np.stack([np.kron(np.kron(frames, rows), columns) for frames, rows, columns in heads])


def plain_radial(grid, decay_factor=1.0, tile=128, sink_frames=1):
    frames, size = grid[0], grid[1] * grid[2]
    first = np.arange(size) // tile * tile
    apart = abs(first[:, None] - first)

    def between(i, j):
        if abs(i - j) <= 1 or j < sink_frames:
            return np.ones((size, size), bool)
        span = 2 ** np.floor(np.log2(size)) / 2 ** np.floor(np.log2(abs(i - j)))
        is_skipped = span < tile and abs(i - j) % int(tile / span) != 0
        return (apart <= max(tile, decay_factor * span)) & (not is_skipped)

    return np.block([[between(i, j) for j in range(frames)] for i in range(frames)])[None]


PLAIN = {block_causal: plain_block_causal, sliding_tile: plain_sliding_tile, radial: plain_radial}


def plain(pattern, grid, text_tokens=0, text_first=False, **options):
    """`[heads or 1, tokens, tokens]`"""
    video = PLAIN[pattern](grid, **options)
    padding = (text_tokens, 0) if text_first else (0, text_tokens)
    rows = np.pad(video, [(0, 0), padding, (0, 0)], constant_values=pattern is not block_causal)
    return np.pad(rows, [(0, 0), (0, 0), padding], constant_values=True)


CASES = {
    "causal frames": (block_causal, (5, 5, 9), {}),
    "a short last block": (block_causal, (8, 3, 11), {"frames_per_block": 3}),
    "one block": (block_causal, (2, 3, 11), {"frames_per_block": 5}),
    "a window": (block_causal, (7, 5, 7), {"frames_per_block": 2, "window_frames": 3}),
    "sinks": (block_causal, (7, 5, 7), {"window_frames": 2, "sink_frames": 2}),
    "sinks in reach": (block_causal, (5, 5, 7), {"window_frames": 3, "sink_frames": 2}),
    "a first frame": (
        block_causal,
        (10, 4, 7),
        dict(frames_per_block=3, window_frames=4, sink_frames=1, independent_first_frame=True),
    ),
    "whole tiles": (sliding_tile, (4, 8, 15), {"tile": (1, 2, 3), "window": (3, 1, 3)}),
    "short tiles": (sliding_tile, (5, 7, 11), {"tile": (2, 2, 2), "window": (1, 3, 5)}),
    "wide windows": (sliding_tile, (4, 5, 12), {"tile": (2, 9, 3), "window": (2, 6, 1)}),
    "single tokens": (sliding_tile, (1, 14, 15), {"tile": (1, 1, 1), "window": (1, 5, 7)}),
    "two windows": (sliding_tile, (5, 6, 8), {"tile": (1, 4, 2), "window": [(1, 2, 3), (3, 1, 1)]}),
    "radial": (radial, (10, 5, 9), {"tile": 8}),
    "a narrow band": (radial, (6, 8, 8), {"decay_factor": 0.3, "tile": 3, "sink_frames": 0}),
    "a wide band": (radial, (9, 4, 9), {"decay_factor": 1.5, "tile": 4, "sink_frames": 2}),
    "a long video": (radial, (40, 2, 3), {"tile": 1}),
    "the default tile": (radial, (5, 13, 20), {}),
    "one token": (radial, (1, 1, 1), {}),
}


@pytest.mark.every_case
@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("case", CASES)
def test_a_pattern_equals_its_plain_definition(case, text):
    pattern, grid, options = CASES[case]
    dense = pattern(grid, **options, **TEXTS[text]).to_dense()
    assert isinstance(dense, np.ndarray)
    np.testing.assert_array_equal(dense[0], plain(pattern, grid, **options, **TEXTS[text]))


def check_attention(device, case, text):
    pattern, grid, options = CASES[case]
    visible = torch.from_numpy(plain(pattern, grid, **options, **TEXTS[text])).to(device)
    q, k, v = make_qkv(device, visible.shape[1])
    out = sparge.attention(q, k, v, pattern(grid, **options, **TEXTS[text], device=device))
    assert_attention(out, q, k, v, attn_mask=visible)


ATTENDED = ["a short last block", "sinks", "short tiles", "two windows", "radial"]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("case", ATTENDED)
def test_attention_on_the_host(case, text):
    check_attention("cpu", case, text)


@pytest.mark.full("each pattern compiles a kernel that classifies it")
@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("case", ATTENDED)
def test_attention_on_a_gpu(any_gpu, case, text):
    check_attention(any_gpu, case, text)


@pytest.mark.parametrize("text_first", [False, True])
@pytest.mark.parametrize(
    ("pattern", "grid", "options"),
    [
        (sliding_tile, (4, 16, 24), {"tile": (2, 8, 8), "window": (1, 1, 3)}),
        (sliding_tile, (3, 16, 24), {"tile": (2, 16, 8), "window": (1, 1, 1)}),
        (radial, (4, 16, 24), {"decay_factor": 0.5}),
    ],
)
def test_tiles_of_whole_blocks_leave_none_partial(pattern, grid, options, text_first):
    mask = pattern(grid, **options, text_tokens=50, text_first=text_first)
    assert np.unique(mask.blocks).tolist() == [0, FULL]


def test_short_tiles_follow_the_whole_ones():
    """Each row of tiles has two of 128 tokens and one of 48."""
    mask = sliding_tile((2, 16, 19), (2, 8, 8), (1, 1, 1))
    np.testing.assert_array_equal(mask.blocks[0, 0, :4, :8], FULL * np.eye(4).repeat(2, 1))


def test_tokens_that_are_in_order_are_not_gathered():
    assert radial((3, 8, 16), text_tokens=9).order is None
    assert block_causal((3, 5, 7), text_tokens=9).order is None
    assert radial((3, 8, 17)).order is not None


@pytest.mark.parametrize(
    "options",
    [{}, {"window_frames": 2}, TEXTS["text first"], {"window_frames": 3, "sink_frames": 2}],
)
def test_one_range_of_keys_for_each_query_needs_no_function(options):
    assert block_causal((5, 5, 7), **options)._tables.key_ranges is not None


def test_sizes_may_be_arrays():
    window = np.array([[1, 1, 3]])
    mask = sliding_tile(torch.tensor([2, 4, 8]), torch.Size([1, 2, 2]), window)
    expected = plain_sliding_tile((2, 4, 8), (1, 2, 2), window)
    np.testing.assert_array_equal(mask.to_dense()[0], expected)


@pytest.mark.full("it starts a process")
def test_patterns_need_no_torch():
    code = (
        "import sys, sparge.patterns as p; p.radial((3, 9, 20)); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


GRID = (8, 8, 8)
TILES = {"grid": GRID, "tile": (2, 2, 2)}


@pytest.mark.parametrize(
    ("pattern", "options", "error", "message"),
    [
        (radial, {"grid": (30, 52)}, TypeError, r"grid is \(30, 52\), but must be \(frames, "),
        (radial, {"grid": (2, 0, 4)}, ValueError, r"grid\[1\] is 0, but must be at least 1"),
        (radial, {"grid": (2, 4, 6.5)}, TypeError, r"grid\[2\] must be an integer"),
        (radial, {"grid": (81, 480, 832)}, ValueError, "counts tokens, not pixels"),
        (radial, {"text_tokens": -1}, ValueError, "text_tokens is -1"),
        (radial, {"text_first": "after"}, TypeError, "text_first must be True or False"),
        (radial, {"decay_factor": 0}, ValueError, "must be positive"),
        (radial, {"tile": (2, 2, 2)}, TypeError, "tile must be an integer"),
        (radial, {"sink_frames": -1}, ValueError, "sink_frames is -1"),
        (block_causal, {"frames_per_block": 0}, ValueError, "frames_per_block is 0"),
        (block_causal, {"window_frames": -1}, ValueError, "window_frames is -1"),
        (block_causal, {"frames_per_block": 3, "window_frames": 2}, ValueError, "own block"),
        (block_causal, {"sink_frames": 1}, ValueError, "Pass window_frames too"),
        (sliding_tile, {"tile": 128, "window": (1, 1, 1)}, TypeError, "tile is 128"),
        (sliding_tile, TILES | {"window": (1, 2, 1)}, ValueError, r"odd.*has \(4, 4, 4\)"),
        (sliding_tile, TILES | {"window": [(1, 1, 1), (3, 3)]}, TypeError, r"window\[1\] is"),
        (sliding_tile, TILES | {"window": []}, TypeError, r"window is \[\]"),
    ],
)
def test_bad_arguments(pattern, options, error, message):
    with pytest.raises(error, match=message):
        pattern(**{"grid": GRID} | options)
