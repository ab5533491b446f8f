"""The first-use check: on a GPU family that sparge never ran on, one tiny comparison with the host.

It runs on NumPy arrays and a side stream, so torch, its tracers and a captured graph see nothing.
"""

import hashlib
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import host_ref
from host_ref.geometry import NO_WINDOW
from sparge._attention import host
from sparge._attention.args import AttentionArgs, as_args
from sparge._attention.blocks import BlockLayout
from sparge._attention.given import GivenMap
from sparge._attention.inputs import send_inputs
from sparge._attention.kernels import KERNELS, TritonLoop
from sparge._attention.kernels.features import Features
from sparge._attention.kv import KvLayout
from sparge._attention.plan import AttentionPlan, plan_attention
from sparge._attention.problem import Problem
from sparge._core.arrays import Place, numpy_dtype
from sparge._core.checks import check_choice
from sparge._core.errors import OutOfMemoryError
from sparge._core.shapes import contiguous_strides
from sparge._masks.spec import MaskSpec
from sparge._runtime.arch import Arch, written_for
from sparge._runtime.device import Device
from sparge._runtime.jit import triton
from sparge._runtime.jit.cache import Built, cache_directory, cached_build
from sparge._runtime.jit.source import kernel_files
from sparge._runtime.session import side_session

SWITCH = "SPARGE_FIRST_USE_CHECK"
# Both end in a short block. Under the causal mask, a Q block has whole, partial and hidden tiles.
QUERIES, KEYS, Q_HEADS = 144, 300, 2
WINDOW = 200, None
PAGES = 3
# The cap and the sink bite, and no tile is skipped.
SAMPLE_VALUES = {"softcap": 2.0, "pvthreshd": 1000.0, "sinks": 5.0}
TILE_QUERIES = 16  # The error is that of the worst such tile, so that no wave's fault is diluted.
# Relative L1 error. Rounding P and the output costs at most half of these.
TOLERANCE, TOLERANCE_IN_8_BITS = {"bfloat16": 2.0**-6, "float16": 2.0**-9}, 2.0**-3
_lock = threading.Lock()
_failures: dict[tuple[Device, str], str] = {}  # For each sample; empty if it passed


@lru_cache(maxsize=256)
def check_first_use(device: Device, layout: BlockLayout) -> None:
    """Raises if the main loop that is planned for `layout` gives wrong results on this GPU."""
    if not is_switched_on():
        return
    kernel, problem = type(plan_attention(device, layout).main_loop), layout.problem
    sample = BlockLayout(sample_of(problem), 1, Q_HEADS, layout.blkq, layout.blkk)
    measure = partial(_measure, device, kernel, sample, problem.place)
    check_once(
        "Attention", device, kernel, sample, measure, _second_path(device.arch, kernel, problem)
    )


def is_switched_on() -> bool:
    check_choice(SWITCH, switch := os.environ.get(SWITCH) or "1", ("0", "1"))
    return switch == "1"


def check_once(
    what: str,
    device: Device,
    kernel: Any,
    sample: BlockLayout,
    measure: Callable[[], float],
    cure: str,
) -> None:
    """`measure` gives the kernel's error on the sample. The verdict is cached."""
    where = f"{device.name} ({device.target})"
    name = f"{kernel.__name__} on {where}: {sample}"

    def compare() -> Built:
        """As an entry of the cache, with no binary. Its log says what failed, if anything."""
        try:
            return b"", _failure(sample.problem, measure())
        except OutOfMemoryError:
            raise
        except RuntimeError as fault:  # It may not be the kernel's, so it is not kept.
            raise RuntimeError(
                f"{what} could not run its first-use check on {where}: {fault}. {cure}"
            ) from fault

    with _lock:
        if (device, name) not in _failures:
            toolchain = f"{_versions(device, kernel)} {name}"
            built = cached_build("the first-use check", _sources(), toolchain, compare)
            _failures[device, name] = built[1]
    if failure := _failures[device, name]:
        raise RuntimeError(
            f"{what} failed its first-use check on {where}, a family that sparge has never run on: "
            f"{failure}. {cure} Please report this, with the file from sparge-doctor --report. To "
            f"check again, delete {cache_directory()}; to compute anyway, set {SWITCH}=0."
        )


def _failure(problem: Problem, error: float) -> str:
    tolerance = TOLERANCE_IN_8_BITS if problem.is_quantized else TOLERANCE[problem.out_dtype]
    if error <= tolerance:
        return ""
    return (
        f"in {problem.dtype} with a head size of {problem.dim}, its relative L1 error against the "
        f"host is {error:.2g}, and the limit is {tolerance:.2g}"
    )


def sample_of(problem: Problem) -> Problem:
    """Tiny, and for the same compiled kernel, less score_mod, token mask, means and key lists."""
    features = Features.of(problem)
    options = {name: x for name, x in problem.options.items() if name != "score_mod"}
    pages = PAGES if features.paged else 1
    kv = KvLayout.contiguous((pages, 1, KEYS // pages), problem.dim, problem.v_dim)
    return replace(
        problem,
        batch=1,
        q_heads=Q_HEADS,
        kv_heads=1,
        sq=QUERIES,
        sk=KEYS,
        layout="BHSD",
        is_causal=True,
        scale=problem.dim**-0.5 * (1 if features.scale_is_usual else -1),
        place=None,
        in_place=(False,) * 3,
        q_strides=contiguous_strides((1, Q_HEADS, QUERIES, problem.dim), "BHSD"),
        kv=kv._replace(table_entries=PAGES * features.paged, fp8_dtype=problem.kv.fp8_dtype),
        total_q=None,
        has_lengths=features.paged,
        window=WINDOW if features.masked else NO_WINDOW,
        token_mask=None,
        option_items=tuple((name, SAMPLE_VALUES.get(name, x)) for name, x in options.items()),
        table_shapes=(),
        out_strides=None,
        packed_heads=1,
    )


def _measure(device: Device, kernel: Any, sample: BlockLayout, place: Place) -> float:
    problem = sample.problem
    operands, given, args = sample_inputs(sample)
    expected = host.forward(
        given.on_host(problem, host.read_inputs(problem, operands, args)), False
    )
    with side_session(problem.backend, place) as session:
        plan = AttentionPlan(device, sample, kernel)
        out = session.empty(problem.out_shape, problem.out_dtype)
        out_and_lse = out.data_ptr(), 0
        inputs = send_inputs(session, problem, operands, args, out_and_lse)
        blocks = given.on_gpu(session, given.plan(device, problem, False), inputs, 0)
        plan.launch(session, blocks, out_and_lse, session.scratch(plan.workspace_bytes or 1))
        return worst_error(session.deliver(out), expected[0])


def sample_inputs(sample: BlockLayout) -> tuple[list[NDArray], GivenMap, AttentionArgs]:
    problem, random = sample.problem, np.random.default_rng(0)
    dtypes = problem.dtype, *[problem.kv.fp8_dtype or problem.dtype] * 2
    operands = [
        random.standard_normal(shape).astype(numpy_dtype(dtype))
        for (shape, _), dtype in zip(problem.tensors, dtypes, strict=True)
    ]
    kept = np.ones(problem.map_shape(sample.blkq, sample.blkk), bool)
    kept[:, 0, :, 1] = False  # The first head skips a K block.
    mask = MaskSpec(is_causal=True, q_offset=KEYS - QUERIES, window=problem.window)
    mask = mask._replace(kv_lens=KEYS if problem.has_lengths else None)
    args = as_args("BHSD", problem.scale, problem.backend, mask, **problem.options)
    if problem.kv.is_paged:
        args.mask = mask._replace(max_seqlen_k=KEYS)
        args.block_table = np.roll(np.arange(PAGES, dtype=np.int32), 1)[None]
    return operands, GivenMap(*host_ref.encode_lut(kept), sample.blkq, sample.blkk), args


@np.errstate(all="ignore")  # A NaN is the result, and fails.
def worst_error(out: NDArray, expected: NDArray, rows: int = TILE_QUERIES) -> float:
    tiles = -1, rows * out.shape[-1]
    out, expected = (x.astype(np.float32).reshape(tiles) for x in (out, expected))
    return float((np.abs(out - expected).sum(1) / np.abs(expected).sum(1)).max())


def _second_path(arch: Arch, failed: Any, problem: Problem) -> str:
    last = 'torch\'s own attention, or pass backend="host" to compute on the CPU'
    if failed is TritonLoop:
        kernels: list[Any] = written_for(arch, KERNELS)
        is_left = any(x is not failed and x.supports(arch, problem) for x in kernels)
        tuned = f'pass backend="{problem.backend}", or ' * is_left
        return f"That is the Triton back end. Instead, {tuned}use {last}."
    if not find_spec("triton"):
        return (
            f'The second path, backend="triton", needs Triton, which is not installed. Use {last}.'
        )
    if not TritonLoop.supports(arch, problem):
        return (
            'The second path, backend="triton", lacks a feature of this call; sparge-doctor '
            f"--backend triton lists them. Do without it, or use {last}."
        )
    return 'Pass backend="triton" or set SPARGE_BACKEND=triton, for the second path.'


def _versions(device: Device, kernel: Any) -> str:
    return f"{device.versions()} {triton.version() if kernel is TritonLoop else ''}"


@cache
def _sources() -> str:
    """A digest of all that decides the result: the kernels, and the code that plans them."""
    digest = hashlib.sha256("".join(kernel_files().values()).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
