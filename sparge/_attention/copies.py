"""Contiguous 16-bit copies of FP8 or paged operands, for the kernels that cannot read those."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from sparge._attention import fields
from sparge._attention.blocks import Selector, SelectPlan, SparseBlocks
from sparge._attention.fields import POOL_THREADS, SOURCE_FIELDS, SPAN, padded_dim
from sparge._attention.inputs import DeviceInputs
from sparge._attention.kernels import choose_kernel
from sparge._attention.kv import KvLayout
from sparge._attention.problem import Problem
from sparge._core.shapes import contiguous_strides
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program
from sparge._runtime.launcher import Launcher, Workspace
from sparge._runtime.params import new_params
from sparge._runtime.session import Session


def copy_program(dtype: str, wide_dtype: str, dim: int, paged: bool) -> Program:
    constants = ("dim", padded_dim(dim)), ("wide_element", wide_dtype), ("paged", paged)
    return Program("quantize/copy.hip", dtype, constants, exact=True)


class CopyPlan:
    """`problem` is what is left to do on the copies, which include the scales. Q is copied only if
    it is FP8."""

    def __init__(self, device: Device, given: Problem) -> None:
        choose_kernel(device.arch, given)  # Raises if no main loop takes such operands.
        q_shape, k_shape = given.token_shapes
        q_copy = contiguous_strides((*q_shape, given.dim), "BHSD")
        self.problem = replace(
            given,
            dtype=given.out_dtype,
            q_strides=q_copy if given.is_fp8 else given.q_strides,
            kv=KvLayout.contiguous(k_shape, given.dim, given.v_dim),
        )
        p = new_params("CopyParams")
        fields.set_geometry(p.geometry, given, SPAN, SPAN)
        p.dims[:] = given.dim, given.dim, given.v_dim
        self._sides = sides = range(0 if given.is_fp8 else 1, 3 if given.v_dim else 2)
        strides = self.problem.strides
        for side in sides:
            fields.set_source(p.sources[side], given, side)
            fields.set_strides(p.copies[side], strides[side])
        self._space = Workspace(
            {f"copies.{i}.data": 2 * given.batch * strides[i].batch for i in sides}
        )
        self._launcher = Launcher(p, SOURCE_FIELDS, self._space)
        batch, heads, nq, nk = given.map_shape(SPAN, SPAN)
        blocks = batch * sum(given.kv_heads * nk if side else heads * nq for side in sides)
        dtypes = given.kv.fp8_dtype or given.dtype, given.out_dtype
        program = copy_program(*dtypes, max(given.dim, given.v_dim), given.kv.is_paged)
        self._launch = device.bind(program, "copy_blocks", p, blocks, POOL_THREADS)

    def launch(self, session: Session, inputs: DeviceInputs) -> DeviceInputs:
        workspace = session.scratch(self._space.size)
        values = *(*inputs.operands, 0)[:3], *inputs.mask, *inputs.scales
        self._launcher.run([self._launch], session.stream, values, workspace)
        copies = self._space.addresses(workspace, self._space.offsets)
        operands = *inputs.operands[: self._sides.start], *copies
        return DeviceInputs(operands, inputs.mask, options=inputs.options)


plan_copies = lru_cache(maxsize=256)(CopyPlan)


@dataclass(kw_only=True)
class _Plans(SelectPlan):
    copies: CopyPlan
    selection: SelectPlan


class OnCopies(NamedTuple):
    """A `GpuSelector` that copies K and V, and runs `selector` on the copies."""

    selector: Selector

    def plan(self, device: Device, problem: Problem, want_map: bool) -> _Plans:
        copies = plan_copies(device, problem)
        x = self.selector.plan(device, copies.problem, want_map)
        return _Plans(x.layout, x.workspace_bytes, x.later_layouts, copies=copies, selection=x)

    def on_gpu(
        self, session: Session, plan: _Plans, inputs: DeviceInputs, workspace: int
    ) -> SparseBlocks:
        copies = plan.copies.launch(session, inputs)
        return self.selector.on_gpu(session, plan.selection, copies, workspace)
