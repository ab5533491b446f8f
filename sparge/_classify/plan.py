"""Classifying on a GPU: class each block, list each row's blocks, and store the partial ones."""

import math
from functools import lru_cache
from typing import Any

from host_ref.geometry import count_blocks
from host_ref.token_mask import BLKK, BLKQ
from sparge._classify.sources import Sources
from sparge._core.arrays import dtype_name
from sparge._masks.tables import MASK_DTYPES, MaskTables, element_strides
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program, constant
from sparge._runtime.launcher import Launcher
from sparge._runtime.params import new_params
from sparge._runtime.session import Session
from sparge._score_mod import MAX_TABLES, ScoreModProgram

EVALUATED_BLOCKS = constant("EVALUATED_BLOCKS")
_FIELDS = (
    *("blocks", "extents", "lut", "counts", "row_offsets", "stored_counts"),
    *("attn_mask.data", "key_ranges", "known"),
    *(f"tables.{i}.data" for i in range(MAX_TABLES)),
    "bits",
)


def classify_program(function: ScoreModProgram | None, mask_dtype: str | None) -> Program:
    constants = (
        ("has_function", function is not None),
        ("mask_dtype", MASK_DTYPES.index(mask_dtype)),
    )
    preamble = function.source() if function else ""
    return Program("classify/classify.hip", None, constants, preamble=preamble)


class ClassifyPlan:
    def __init__(
        self,
        device: Device,
        shape: tuple[int, int, int, int],
        function: ScoreModProgram | None,
        table_shapes: tuple[tuple[int, ...], ...],
        mask_shape: tuple[int, ...],
        mask_dtype: str | None,
        range_batch: int,
    ) -> None:
        p = new_params("ClassifyParams")
        batch, p.heads, p.sq, p.sk = shape
        self.shape = batch, p.heads, count_blocks(p.sq, BLKQ), count_blocks(p.sk, BLKK)
        p.range_stride = p.sq * (range_batch > 1)
        p.blocks_in_group = EVALUATED_BLOCKS if function or mask_dtype else device.wave
        for table, sizes in zip(p.tables, table_shapes, strict=False):
            table.sizes[: len(sizes)] = sizes
        if mask_dtype:
            p.attn_mask.strides[:] = element_strides(mask_shape)
            p.attn_mask.row_strides[:] = element_strides(mask_shape[:3])
        self._launcher = Launcher(p, _FIELDS)

        def bind(kernel: str, groups: int) -> Any:
            return device.bind(
                classify_program(function, mask_dtype), kernel, p, groups, device.wave
            )

        rows = math.prod(self.shape[:3])
        groups = rows * count_blocks(self.shape[3], p.blocks_in_group)
        self._classify = [bind("classify_blocks", groups), bind("list_blocks", rows)]
        if mask_dtype not in (None, "bool"):
            self._classify.insert(0, bind("find_row_offsets", math.prod(mask_shape[:3])))
        self._store = [bind("store_bits", groups)] if function or mask_dtype else []

    def launch(self, session: Session, sources: Sources, room: int | None) -> MaskTables:
        """As `forward.classify`."""
        rows = self.shape[:3]
        made = [session.empty(x, "int32") for x in (self.shape, (*rows, 2), self.shape, rows)]
        offsets = None
        if sources.attn_mask is not None and sources.has_bias:
            offsets = session.empty(sources.attn_mask.shape[:3], "float32")
        stored_counts = session.empty(rows, "int32")
        tables = [*sources.function._tables] if sources.function else []
        given = [*sources[3:], *tables, *[None] * (MAX_TABLES - len(tables))]
        values = (
            *(0 if x is None else x.data_ptr() for x in (*made, offsets, stored_counts)),
            *(0 if x is None else session.address_of(x) for x in given),
        )
        self._launcher.run(self._classify, session.stream, (*values, 0))
        room = int(session.deliver(stored_counts).sum()) if room is None else room
        bits = session.empty((max(room, 1), BLKQ), "int64")
        self._launcher.run(self._store, session.stream, (*values, bits.data_ptr()))
        return MaskTables(*[*made, bits, offsets]).map_arrays(session.deliver)


_plan = lru_cache(maxsize=256)(ClassifyPlan)


def plan_classify(device: Device, sources: Sources) -> ClassifyPlan:
    shape, _, function, mask, ranges, _ = sources
    return _plan(
        device,
        shape,
        function and function._program,
        tuple(tuple(x.shape) for x in function._tables) if function else (),
        *(((), None) if mask is None else (tuple(mask.shape), dtype_name(mask.dtype))),
        0 if ranges is None else len(ranges),
    )
