"""What only the CDNA kernels have: two compilers, tile configurations, and chiplets."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import sparge
from benchmarks import tiles
from sparge._attention.kernels import warp
from sparge._runtime.device import open_device
from sparge._runtime.params import new_params
from sparge._runtime.support import SUPPORT
from sparge.bench.inputs import synthetic
from sparge.bench.machine import Machine
from tests.inputs import BLOCK_SIZES, make_qkv, random_map
from tests.isa import matrix
from tests.truth import assert_attention, checked_blockmap


@pytest.mark.parametrize(("blkq", "blkk"), BLOCK_SIZES)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_each_compiler_and_block_size(gfx942, compiler, dim, blkq, blkk):
    dtype = torch.bfloat16 if blkk == 64 else torch.float16
    qkv = make_qkv(gfx942, 150, 333, kv_heads=1, dim=dim, dtype=dtype)
    q, k, v = qkv if blkq == 128 else (x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv)
    options = {"is_causal": True, "q_offset": 170}
    rule = {"cdfthreshd": 0.6, "simthreshd1": 0.1, "smooth_k": blkk == 64}
    blocks = checked_blockmap(q, k, blkq=blkq, blkk=blkk, **rule, **options)
    out, lse = sparge.attention(q, k, v, blocks, return_lse=True, **options)
    assert_attention(out, q, k, v, blocks, lse=lse, **options)


@pytest.mark.parametrize(
    "config",
    [x for dim in (64, 128) for blkq in (64, 128) for x in tiles.candidates(dim, blkq)[1:-3]],
    ids=lambda c: "-".join(str(int(x)) for x in vars(c).values() if isinstance(x, int)),
)
def test_the_other_tile_configurations(gfx942, monkeypatch, config):
    monkeypatch.setattr(warp, "choose_config", lambda *_: config)
    q, k, v = make_qkv(gfx942, 140, 300, heads=1, dim=config.qk_dim)
    blocks = random_map(q, k, 32 * config.waves, seed=1)
    options = {"is_causal": True, "q_offset": 140}
    assert_attention(sparge.attention(q, k, v, blocks, **options), q, k, v, blocks, **options)


@pytest.mark.parametrize(("units", "q_blocks"), [(304, 5), (304, 59), (228, 42), (76, 19)])
def test_chiplets_take_every_q_block_once(gfx942, hip_runtime, monkeypatch, units, q_blocks):
    config = replace(warp.choose_config(64, 64, 64), q_blocks_per_chiplet=3)
    monkeypatch.setattr(warp, "choose_config", lambda *_: config)
    hip_runtime.compute_units = units
    q, k, v = make_qkv(gfx942, 1, heads=q_blocks)
    blocks = sparge.BlockMap.from_mask(torch.ones(1, 1, dtype=torch.bool), blkq=64, blkk=64)
    assert torch.equal(sparge.attention(q, k, v, blocks), v)


def test_a_chiplet_takes_runs_of_neighbouring_q_blocks(gfx942, hip_runtime, monkeypatch):
    """Head h's Q block keeps h + 1 K blocks, so the length of a trace tells which one it took."""
    config = replace(warp.choose_config(64, 64, 64), q_blocks_per_chiplet=3)
    monkeypatch.setattr(warp, "choose_config", lambda *_: config)
    hip_runtime.compute_units, hip_runtime.tracing = 76, True
    mask = torch.ones(12, 12, dtype=torch.bool).tril()[:, None]
    blocks = sparge.BlockMap.from_mask(mask, blkq=64, blkk=64)
    sparge.attention(*make_qkv(gfx942, 1, 12 * 64, heads=12, kv_heads=1), blocks)
    traces = hip_runtime.launches[-1].traces[:: config.waves]
    q_blocks = [sum(x.instruction.name == "s_barrier" for x in trace) // 2 - 1 for trace in traces]
    assert (q_blocks[0::2], q_blocks[1::2]) == ([0, 1, 2, 9, 10, 11], [3, 4, 5, 6, 7, 8])


def test_small_float16_p_survives_where_mfma_flushes_denormals(gfx942):
    """As gfx90a's does. A sink holds the first key, and the others have 2**-17 of its P."""
    q, k, v = make_qkv(gfx942, 1, 2000, heads=1, dtype=torch.float16)
    q[:], k[:], v[:] = 0, 0, 1
    q[..., 0], k[:, :, 0, 0], v[:, :, 0] = 1, 17 * math.log(2), 0
    values = matrix.VALUES["f16"]
    kept = values.copy()
    try:
        values[abs(values) < 2**-14] = 0
        out, lse = sparge.attention(q, k, v, scale=1, return_lse=True)
    finally:
        values[:] = kept
    assert_attention(out, q, k, v, lse=lse, scale=1)


@pytest.mark.parametrize("sorts_windows", [False, True])
def test_a_long_queue_holds_every_q_block_once(hip_runtime, compiler, sorts_windows):
    """The last 512 Q blocks go longest first, and so does each window before them, if asked."""
    q_blocks = 1300
    counts = np.random.default_rng(0).integers(0, 40, q_blocks, np.int32)
    order, work_index = np.full(q_blocks, -1, np.int32), np.zeros(1, np.int32)
    for array in (counts, order, work_index):
        hip_runtime.memory.add_array(array)
    p = new_params("AttentionParams")
    g = p.geometry
    g.batch = g.q_heads = g.kv_heads = 1
    g.blkq, g.blkk, g.nq, g.nk, g.sq, g.sk = 64, 64, q_blocks, 40, 64 * q_blocks, 64 * 40
    g.window_left, g.q_blocks = np.inf, q_blocks
    p.lut = p.valid_block_num = counts.ctypes.data
    p.queue.order, p.queue.next_work_index = order.ctypes.data, work_index.ctypes.data
    p.queue.workers, p.queue.sorts_windows = 8, sorts_windows
    open_device("hip", 0).bind(SUPPORT, "schedule_q_blocks", p, 1 + 3 * sorts_windows, 512)(0)

    for first, end in ((0, 512), (512, 788), (788, q_blocks)):
        assert sorted(order[first:end]) == [*range(first, end)]
        falls = (np.diff(counts[order[first:end]]) <= 0).all()
        assert falls == (sorts_windows or end == q_blocks)


def test_the_tile_search_takes_gpu_tensors_and_notices_a_wrong_result(gfx942, monkeypatch):
    right = warp.choose_config(64, 64, 64)
    wrong = replace(right, waves=1, waves_per_simd=1)  # Leaves half of the queries out.
    monkeypatch.setattr(tiles, "candidates", lambda *_: [right, wrong])
    machine = Machine("hip", "gfx942 interpreter", torch.device("cpu"))
    results = tiles.sweep(machine, synthetic(1, 1, 1, 100, 64, "bfloat16", "BHSD", 0), 64)
    assert [agrees for _, agrees in results.values()] == [True, False]
