"""The plan that describes each sequence on the device, from its lengths, padding and pages."""

import ctypes
from functools import lru_cache

from host_ref.geometry import count_blocks
from sparge._attention.fields import SPAN, set_geometry, set_output
from sparge._attention.problem import Problem
from sparge._masks.spec import MaskSpec
from sparge._runtime.device import Device
from sparge._runtime.jit.source import constant
from sparge._runtime.launcher import Launcher, Workspace
from sparge._runtime.params import new_params, struct_types
from sparge._runtime.sending import send, value_fields
from sparge._runtime.session import Session
from sparge._runtime.support import SUPPORT


class SequencePlan:
    """`mask_batch` is that of the padding mask, or 0 without one."""

    def __init__(self, device: Device, problem: Problem, mask_batch: int) -> None:
        p = new_params("SequenceParams")
        set_geometry(p.geometry, problem, SPAN, SPAN)
        set_output(p, problem)
        p.mask_stride = problem.sk if mask_batch > 1 else 0
        p.total_tokens[:] = (problem.total_q, problem.kv.tokens) if problem.total_q else (0, 0)
        sizes = {"sequences": problem.batch * ctypes.sizeof(struct_types()["Sequence"])}
        if mask_batch or problem.kv.table_entries:
            sizes["key_bits"] = 8 * problem.batch * count_blocks(problem.sk, SPAN)
        self._problem, self._space = problem, Workspace(sizes)
        lengths = value_fields("kv_lens", "cu_seqlens.0", "cu_seqlens.1")
        self._launcher = Launcher(
            p, (*lengths, "key_mask", "geometry.pages.table", "out.data", "lse"), self._space
        )
        grid = problem.batch, constant("SEQUENCE_THREADS")
        self._launch = device.bind(SUPPORT, "describe_sequences", p, *grid)

    def launch(
        self, session: Session, mask: MaskSpec, table: int, results: tuple[int, int]
    ) -> tuple[int, int]:
        """Returns the addresses of the sequences and of their key bits."""
        problem, padding, at = self._problem, mask.key_padding_mask, self._space.offsets
        values = (
            *send(session, mask.kv_lens, problem.batch, problem.sk),
            *send(session, mask.cu_seqlens_q, problem.batch + 1),
            *send(session, mask.cu_seqlens_k, problem.batch + 1),
            0 if padding is None else session.address_of(padding),
            table,
            *(results if problem.total_q else (0, 0)),
        )
        workspace = session.scratch(self._space.size)
        self._launcher.run([self._launch], session.stream, values, workspace)
        return workspace + at["sequences"], workspace + at["key_bits"] if "key_bits" in at else 0


plan_sequences = lru_cache(maxsize=256)(SequencePlan)
