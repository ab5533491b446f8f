"""Exact attention on a paged cache. The sequences with one query get a launch of their own."""

import ctypes
from dataclasses import replace
from functools import lru_cache

from sparge._attention import fields
from sparge._attention.blocks import BlockLayout, GpuSelector, Selector, SelectPlan, SparseBlocks
from sparge._attention.copies import OnCopies
from sparge._attention.fields import MASK_FIELDS, SPAN
from sparge._attention.given import GivenMap, keeps_every_block
from sparge._attention.inputs import DeviceInputs
from sparge._attention.kernels import uses_triton
from sparge._attention.kernels.warp_tiles import LONE_WAVE_QUERIES
from sparge._attention.problem import Problem
from sparge._runtime.arch import Arch
from sparge._runtime.device import Device
from sparge._runtime.launcher import Launcher, Workspace
from sparge._runtime.params import new_params, struct_types
from sparge._runtime.session import Session
from sparge._runtime.support import SUPPORT

_SEQUENCES = MASK_FIELDS.index("geometry.sequences")


def for_pages(selector: Selector, problem: Problem) -> GpuSelector:
    """The selectors' own kernels read no FP8 cache, and the 8-bit main loops no pages."""
    if problem.is_quantized or (problem.kv.fp8_dtype and not isinstance(selector, GivenMap)):
        return OnCopies(selector)
    return _EVERY_BLOCK if keeps_every_block(selector) else selector


def _every_block(problem: Problem) -> BlockLayout:
    blkq = SPAN if problem.sq <= SPAN else 2 * SPAN
    return BlockLayout(problem, 1, 1, blkq, SPAN, problem.is_uniform)


def _decoding(arch: Arch, problem: Problem) -> BlockLayout:
    """Widening an FP8 cache through shared memory would take NVIDIA longer than reading it. So
    there each warp is a workgroup of the mma.sync loop, and widens its own keys in registers."""
    packed = problem.with_packed_heads()
    has_loop = problem.backend == "cuda" and not uses_triton(arch, problem.main_loop)
    fitting = [x for x in LONE_WAVE_QUERIES if x >= packed.sq]
    if has_loop and problem.kv.fp8_dtype and fitting:
        return _every_block(replace(packed, main_loop="cuda-mma"))._replace(blkq=fitting[0])
    return _every_block(packed)


class DecodingPlan(SelectPlan):
    """In the decoding launch, a GQA group's heads share a Q block, and the keys are split."""

    def __init__(self, device: Device, problem: Problem) -> None:
        is_mixed = bool(problem.total_q) and problem.batch > 1 and problem.sq > 1
        decodes = (is_mixed or problem.sq == 1) and problem.can_pack_heads
        layouts = {"others": _every_block(problem)} if problem.sq > 1 or not decodes else {}
        if decodes:
            layouts["decoding"] = _decoding(device.arch, problem)
        self._layouts = layouts
        first, *later = layouts.values()
        size = problem.batch * ctypes.sizeof(struct_types()["Sequence"])
        self._space = Workspace({"decoding": size, "others": size})
        super().__init__(first, self._space.size, later)

        self._launches = []
        if decodes and (problem.total_q or problem.is_positional):
            p = new_params("DecodingParams")
            fields.set_geometry(p.geometry, problem, SPAN, SPAN)
            self._launcher = Launcher(p, MASK_FIELDS, self._space)
            self._launches = [
                device.bind(SUPPORT, "separate_decoding", p, problem.batch, device.wave)
            ]

    def launch(self, stream: int, inputs: DeviceInputs, workspace: int) -> SparseBlocks:
        if not self._launches:
            return SparseBlocks(self.layout, inputs)
        self._launcher.run(self._launches, stream, inputs.mask, workspace)
        before, after = inputs.mask[:_SEQUENCES], inputs.mask[_SEQUENCES + 1 :]
        first, *later = (
            SparseBlocks(
                x, replace(inputs, mask=(*before, workspace + self._space.offsets[name], *after))
            )
            for name, x in self._layouts.items()
        )
        first.later_slabs = later
        return first


_plan_decoding = lru_cache(maxsize=256)(DecodingPlan)


class _EveryBlock:
    def plan(self, device: Device, problem: Problem, want_map: bool) -> DecodingPlan:
        return _plan_decoding(device, problem)

    def on_gpu(
        self, session: Session, plan: DecodingPlan, inputs: DeviceInputs, workspace: int
    ) -> SparseBlocks:
        return plan.launch(session.stream, inputs, workspace)


_EVERY_BLOCK = _EveryBlock()
