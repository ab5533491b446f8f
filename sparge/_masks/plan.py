"""The plan that describes each sequence on the device, from its lengths and its padding."""

import ctypes
from collections.abc import Sequence
from functools import lru_cache

from host_ref.geometry import count_blocks
from sparge._attention.fields import SPAN, set_geometry, set_output, value_fields
from sparge._attention.problem import Problem
from sparge._runtime.device import Device
from sparge._runtime.jit.source import constant
from sparge._runtime.launcher import Launcher, Workspace
from sparge._runtime.params import new_params, struct_types
from sparge._runtime.support import SUPPORT

SEQUENCE_THREADS = constant("SEQUENCE_THREADS")


class SequencePlan:
    """`mask_batch` is that of the padding mask, or 0 without one."""

    def __init__(self, device: Device, problem: Problem, mask_batch: int) -> None:
        p = new_params("SequenceParams")
        set_geometry(p.geometry, problem, SPAN, SPAN)
        set_output(p, problem)
        p.mask_stride = problem.sk if mask_batch > 1 else 0
        p.total_tokens[:] = problem.packed or (0, 0)
        sizes = {"sequences": problem.batch * ctypes.sizeof(struct_types()["Sequence"])}
        if mask_batch:
            sizes["key_bits"] = 8 * problem.batch * count_blocks(problem.sk, SPAN)
        self._space = Workspace(sizes)
        self.workspace_bytes = self._space.size
        lengths = value_fields("kv_lens", "cu_seqlens.0", "cu_seqlens.1")
        self._launcher = Launcher(p, (*lengths, "key_mask", "out.data", "lse"), self._space)
        self._launch = device.bind(
            SUPPORT, "describe_sequences", p, problem.batch, SEQUENCE_THREADS
        )

    def launch(
        self,
        stream: int,
        lengths: Sequence[float],
        key_mask: int,
        out_and_lse: tuple[int, int],
        workspace: int,
    ) -> tuple[int, int]:
        """`lengths` is three `DeviceValues`, joined. Returns the sequences and the key bits."""
        self._launcher.run([self._launch], stream, (*lengths, key_mask, *out_and_lse), workspace)
        offsets = self._space.offsets
        return workspace + offsets["sequences"], workspace + offsets["key_bits"] if key_mask else 0


plan_sequences = lru_cache(maxsize=256)(SequencePlan)
