"""The plans that change the precision of Q, K and V: to 8 bits, or from FP8 to 16."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from host_ref.geometry import count_blocks
from sparge._attention.fields import (
    MASK_FIELDS,
    SPAN,
    Sent,
    means_pitch,
    padded_dim,
    set_geometry,
    set_source,
    set_strides,
    value_fields,
)
from sparge._attention.kernels.features import check_fp8
from sparge._attention.problem import Problem
from sparge._core.shapes import contiguous_strides
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program, constant
from sparge._runtime.launcher import Launcher, Workspace
from sparge._runtime.params import new_params
from sparge._select.meansim.plan import POOL_THREADS

QUANTIZED = ("q", "k", "v", "q_factors", "k_scales", "v_scales")  # The arrays of `Quantized`
SCALES_IN_SPAN = SPAN // constant("SCALED_RUN") * constant("SCALES_IN_RUN")
SURVEYS_ON_UNIT = 16
NO_POOLING = (0, 0, 0, 0)
_INPUTS = (
    *(f"sources.{i}.data" for i in range(3)),
    *MASK_FIELDS,
    *value_fields(*(f"scales.{i}" for i in range(3))),
)


def quantize_program(dtype: str, out_dtype: str, dim: int, v_dim: int) -> Program:
    constants = ("dim", padded_dim(dim)), ("v_dim", padded_dim(v_dim)), ("wide_element", out_dtype)
    return Program("quantize/quantize.hip", dtype, constants, exact=True)


def _prepare(device: Device, problem: Problem, blkq: int, blkk: int) -> tuple[Any, Program]:
    check_fp8(device, "q", problem.dtype)
    p = new_params("QuantizeParams")
    set_geometry(p.geometry, problem, blkq, blkk)
    for side, source in enumerate(p.sources):
        set_source(source, problem, side)
    p.dims[:] = problem.dim, problem.dim, problem.v_dim
    p.scale = problem.scale
    return p, quantize_program(problem.dtype, problem.out_dtype, problem.dim, problem.v_dim)


class QuantizePlan:
    def __init__(self, device: Device, problem: Problem, blkq: int, blkk: int) -> None:
        p, program = _prepare(device, problem, blkq, blkk)
        batch, q_heads, nq, nk = problem.map_shape(blkq, blkk)
        heads, rows = batch * problem.kv_heads, batch * q_heads * nq
        dim, v_dim = padded_dim(problem.dim), padded_dim(problem.v_dim)
        keys = nk * blkk + means_pitch(nk) * problem.block_means
        self.spans = p.to.spans = keys // SPAN
        p.splits = min(nk, count_blocks(SURVEYS_ON_UNIT * device.compute_units, 2 * heads))
        sizes = {
            "to.q": rows * blkq * dim,
            "to.k": heads * keys * dim,
            "to.v": heads * keys * v_dim,
            "to.q_factors": 8 * rows * blkq,
            "to.k_scales": 4 * heads * self.spans * SCALES_IN_SPAN,
            "to.v_scales": 4 * heads * v_dim,
            "partial_stats.0": 4 * heads * p.splits * dim,
            "partial_stats.1": 4 * heads * p.splits * v_dim,
            "mean_key": 4 * heads * dim,
        }
        self.space = Workspace(sizes)
        pooled = [f"pooled.{i}.{name}" for i in range(2) for name in ("rows", "similarity")]
        self._launcher = Launcher(p, (*_INPUTS, *pooled), self.space)

        survey = [("reduce_head_stats", 2 * heads * p.splits), ("combine_head_stats", 2 * heads)]
        blocks = rows + heads * (keys // blkk + self.spans)
        steps = [*([] if problem.is_fp8 else survey), ("quantize_blocks", blocks)]
        self._launches = [device.bind(program, name, p, n, POOL_THREADS) for name, n in steps]

    def launch(
        self,
        stream: int,
        operands: Sequence[int],
        sent: Sent,
        workspace: int,
        pooled: Sequence[int],
    ) -> None:
        """`pooled` is where a block map wants Q and K pooled."""
        values = *operands, *sent.masks, *sent.qk_scales, *sent.v_scale, *pooled
        self._launcher.run(self._launches, stream, values, workspace)


class WidenPlan:
    """`problem` is what is left to do on the 16-bit copies."""

    def __init__(self, device: Device, fp8: Problem) -> None:
        p, program = _prepare(device, fp8, SPAN, SPAN)
        q_shape, k_shape = fp8.order_shapes
        shapes = (*q_shape, fp8.dim), (*k_shape, fp8.dim), (*k_shape, fp8.v_dim)
        strides = tuple(contiguous_strides(shape, "BHSD") for shape in shapes)
        self.problem = replace(fp8, dtype=fp8.out_dtype, strides=strides)
        for tensor, steps in zip(p.widened, strides, strict=True):
            set_strides(tensor, steps)
        sizes = {f"widened.{i}.data": 2 * fp8.batch * x.batch for i, x in enumerate(strides)}
        self._space = Workspace(sizes)
        self.workspace_bytes = self._space.size
        self._launcher = Launcher(p, _INPUTS, self._space)
        batch, heads, nq, nk = fp8.map_shape(SPAN, SPAN)
        blocks = batch * (heads * nq + 2 * fp8.kv_heads * nk)
        self._launch = device.bind(program, "widen_blocks", p, blocks, POOL_THREADS)

    def launch(self, stream: int, operands: Sequence[int], sent: Sent, workspace: int) -> list[int]:
        """Returns the copies."""
        values = *operands, *sent.masks, *sent.qk_scales, *sent.v_scale
        self._launcher.run([self._launch], stream, values, workspace)
        return self._space.addresses(workspace, self._space.offsets)


plan_widening = lru_cache(maxsize=256)(WidenPlan)
