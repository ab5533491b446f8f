"""The target of the Triton back end."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import sparge
from benchmarks.targets.compare import HEADS, RATE_TURN_MS, K, Result, random_map, random_qkv
from sparge.bench.machine import Machine

TOKENS = 32 * K


def triton(machine: Machine) -> Iterator[Result]:
    """TFLOP/s on kept blocks, at sparge's default block size and at FlexAttention's."""
    from sparge.bench.peers import flex_attention

    for dim, blkk, density in product((128, 64), (64, 128), (0.5, 0.125)):
        qkv = random_qkv(TOKENS, dim)
        blocks = random_map(TOKENS, 128, blkk, density)
        ours = partial(sparge.attention, *qkv, blocks, backend="triton")
        ms = machine.time({"ours": ours, "flex": flex_attention(qkv, blocks)}, 4, RATE_TURN_MS)
        work = blocks.density * 4 * HEADS * TOKENS**2 * dim / 1e9
        what = f"Triton, D{dim} 32K, 128x{blkk} at {density} / FlexAttention"
        detail = f"{work / ms['ours']:.0f} / {work / ms['flex']:.0f} TFLOP/s"
        yield Result(what, ms["flex"] / ms["ours"], 1, detail)
