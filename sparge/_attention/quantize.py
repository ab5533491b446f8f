"""The plan that writes Q, K and V in 8 bits, as the main loops read them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from host_ref.geometry import count_blocks
from sparge._attention import fields
from sparge._attention.fields import POOL_THREADS, SOURCE_FIELDS, SPAN, means_pitch, padded_dim
from sparge._attention.inputs import DeviceInputs
from sparge._attention.kernels import choose_kernel
from sparge._attention.problem import Problem
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program, constant
from sparge._runtime.launcher import Launcher, Workspace
from sparge._runtime.params import new_params
from sparge._runtime.session import Session

QUANTIZED_FIELDS = ("q", "k", "v", "q_factors", "k_scales", "v_scales")  # Of `Quantized`
SCALES_IN_SPAN = SPAN // constant("SCALED_RUN") * constant("SCALES_IN_RUN")
STATS_GROUPS_PER_UNIT = 16


def quantize_program(
    dtype: str, dim: int, v_dim: int, fp8_pv: bool = True, key_lists: bool = False
) -> Program:
    dims = ("dim", padded_dim(dim)), ("v_dim", padded_dim(v_dim))
    constants = *dims, ("fp8_pv", fp8_pv), ("key_lists", key_lists)
    return Program("quantize/quantize.hip", dtype, constants, exact=True)


def _prepare(device: Device, problem: Problem, blkq: int, blkk: int) -> tuple[Any, Program]:
    choose_kernel(device.arch, problem)  # Raises if no main loop takes these 8 bits.
    p = new_params("QuantizeParams")
    fields.set_geometry(p.geometry, problem, blkq, blkk)
    for side, source in enumerate(p.sources):
        fields.set_source(source, problem, side)
    p.dims[:] = problem.dim, problem.dim, problem.v_dim
    p.scale = problem.scale
    shape = problem.dtype, problem.dim, problem.v_dim
    return p, quantize_program(*shape, problem.has_fp8_pv, problem.kv.has_lists)


class QuantizePlan:
    def __init__(self, device: Device, problem: Problem, blkq: int, blkk: int) -> None:
        p, program = _prepare(device, problem, blkq, blkk)
        batch, q_heads, nq, nk = problem.map_shape(blkq, blkk)
        heads, q_blocks = batch * problem.kv_heads, batch * q_heads * nq
        dim, v_dim = padded_dim(problem.dim), padded_dim(problem.v_dim)
        keys = nk * blkk + means_pitch(nk) * problem.kv.has_means
        self.spans = p.to.spans = keys // SPAN
        v_heads, in_span = (
            heads * problem.has_fp8_pv,
            SPAN if problem.kv.has_lists else SCALES_IN_SPAN,
        )
        most_splits = count_blocks(
            STATS_GROUPS_PER_UNIT * device.compute_units, 2 * heads + v_heads
        )
        p.splits = min(max(nk, q_blocks // heads), most_splits)
        sizes = {
            "to.q": q_blocks * blkq * dim,
            "to.k": heads * keys * dim,
            "to.v": v_heads * keys * v_dim,
            "to.q_factors": 8 * q_blocks * blkq,
            "to.k_scales": 4 * heads * self.spans * in_span,
            "to.v_scales": 4 * v_heads * v_dim,
            "partial_stats.0": 4 * heads * p.splits * dim,
            "partial_stats.1": 4 * heads * p.splits * dim,
            "partial_stats.2": 4 * v_heads * p.splits * v_dim,
            "partial_squares": 4 * heads * p.splits * dim,
            "mean_key": 4 * heads * dim,
            "balance": 4 * heads * dim,
        }
        self._space = Workspace(sizes)
        self._outputs = [self._space.offsets[f"to.{name}"] for name in QUANTIZED_FIELDS]
        pooled = [f"pooled.{i}.{name}" for i in range(2) for name in ("rows", "similarity")]
        self._launcher = Launcher(p, (*SOURCE_FIELDS, *pooled), self._space)

        stats = [("reduce_head_stats", (2 * heads + v_heads) * p.splits)]
        stats += [("combine_head_stats", heads + v_heads)]
        blocks = q_blocks + heads * (keys // blkk) + v_heads * self.spans
        steps = [*([] if problem.is_fp8 else stats), ("quantize_blocks", blocks)]
        self._launches = [device.bind(program, name, p, n, POOL_THREADS) for name, n in steps]

    def launch(
        self, session: Session, inputs: DeviceInputs, pooled: Sequence[int] = (0, 0, 0, 0)
    ) -> DeviceInputs:
        """The same pass can pool Q and K for a block map. `pooled` has its `POOLED_FIELDS`."""
        workspace = session.scratch(self._space.size)
        values = *inputs.operands, *inputs.mask, *inputs.scales, *pooled
        self._launcher.run(self._launches, session.stream, values, workspace)
        arrays = tuple(map(workspace.__add__, self._outputs))
        return DeviceInputs(inputs.operands, inputs.mask, inputs.scales, inputs.options, arrays)


@lru_cache(maxsize=256)
def plan_quantize(device: Device, problem: Problem, blkq: int, blkk: int) -> QuantizePlan | None:
    """None if attention runs in 16 bits."""
    return QuantizePlan(device, problem, blkq, blkk) if problem.is_quantized else None
