"""The selector that chooses nothing: it passes on the caller's map, or keeps every block."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from host_ref.token_mask import BLKK, BLKQ
from sparge._attention.args import AttentionArgs
from sparge._attention.blocks import BlockLayout, Selector, SelectPlan, SparseBlocks
from sparge._attention.checks import warn_of_padding
from sparge._attention.inputs import DeviceInputs, HostInputs
from sparge._attention.problem import Problem
from sparge._core.arrays import Array, dtype_name, place_of, to_numpy
from sparge._core.checks import as_block_size, check_place
from sparge._runtime.device import Device
from sparge._runtime.session import Session


@dataclass(slots=True)
class GivenMap:
    lut: Array = None
    counts: Array = None
    blkq: int = 128
    blkk: int = 128
    packs_heads: bool = True  # Whether it may, for one query

    def check(self, problem: Problem, args: AttentionArgs) -> None:
        lut, counts, blkq, blkk = self.lut, self.counts, self.blkq, self.blkk
        if lut is not None:
            lut_kind = lut.shape, lut.dtype, place_of("lut", lut)
            counts_kind = counts.shape, counts.dtype, place_of("valid_block_num", counts)
            _check_map(problem, blkq, blkk, lut_kind, counts_kind)
        if problem.total_q:
            warn_of_padding(args.mask, problem.map_shape(blkq, blkk), selects=False)

    def on_host(self, problem: Problem, inputs: HostInputs) -> SparseBlocks:
        if self.lut is None:
            return SparseBlocks(BlockLayout(problem, 1, 1, self.blkq, self.blkk), inputs)
        lut, counts = to_numpy(self.lut), to_numpy(self.counts)
        layout = BlockLayout(problem, len(lut), lut.shape[1], self.blkq, self.blkk)
        return SparseBlocks(layout, inputs, lut, counts)

    def plan(self, device: Device, problem: Problem, want_map: bool) -> SelectPlan:
        shape = None if self.lut is None else self.counts.shape
        return _plan(problem, shape, self.blkq, self.blkk, self.packs_heads)

    def on_gpu(
        self, session: Session, plan: SelectPlan, inputs: DeviceInputs, workspace: int
    ) -> SparseBlocks:
        if self.lut is None:
            return SparseBlocks(plan.layout, inputs)
        lut, counts = session.address_of(self.lut), session.address_of(self.counts)
        return SparseBlocks(plan.layout, inputs, lut, counts)


DENSE = GivenMap()


def keeps_every_block(selector: object) -> bool:
    return isinstance(selector, GivenMap) and selector.lut is None


def with_token_mask(selector: Selector, args: AttentionArgs) -> Selector:
    """In place of every block, those that a token mask does not leave empty."""
    if (tables := args.mask.token_mask) is not None and keeps_every_block(selector):
        return GivenMap(tables.lut, tables.counts, BLKQ, BLKK)
    return selector


@lru_cache(maxsize=256)
def _plan(
    problem: Problem, counts_shape: Sequence[int] | None, blkq: int, blkk: int, packs_heads: bool
) -> SelectPlan:
    if counts_shape is not None:
        return SelectPlan(BlockLayout(problem, counts_shape[0], counts_shape[1], blkq, blkk))
    is_decoding = problem.sq == 1 and not (problem.is_positional or problem.total_q)
    if (
        is_decoding
        and packs_heads
        and problem.q_heads > problem.kv_heads
        and problem.can_pack_heads
    ):
        problem = problem.with_packed_heads()
    return SelectPlan(BlockLayout(problem, 1, 1, blkq, blkk, problem.is_uniform))


@lru_cache(maxsize=256)
def _check_map(problem: Problem, blkq: int, blkk: int, *arrays: tuple[Any, ...]) -> None:
    as_block_size("blkq", blkq)
    as_block_size("blkk", blkk)
    for _, dtype, place in arrays:
        check_place("The block map", "blocks", place, problem.place)
        if dtype_name(dtype) != "int32":
            raise TypeError(f"A block map's LUT and counts must be int32, not {dtype_name(dtype)}.")
    shape, counts_shape = (tuple(shape) for shape, _, _ in arrays)
    batch, heads, nq, nk = needed = problem.map_shape(blkq, blkk)
    if shape[2:] != (nq, nk) or shape[0] not in (1, batch) or shape[1] not in (1, heads):
        raise ValueError(
            f"The block map has shape {list(shape)}, but {problem.sq} queries and {problem.sk} "
            f"keys in blocks of {blkq} x {blkk} need {list(needed)}, where the batch "
            "and the heads may be 1. Check the map's blkq and blkk, and the layout."
            + (" Those lengths are max_seqlen_q and max_seqlen_k." if problem.total_q else "")
        )
    if counts_shape != shape[:3]:
        raise ValueError(
            f"valid_block_num has shape {list(counts_shape)}, but the LUT needs {list(shape[:3])}."
        )
