"""`SparseBlocks`, which the forward pass takes, and what a selector must do to give it one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from sparge._attention.args import AttentionArgs
from sparge._attention.inputs import DeviceInputs, HostInputs
from sparge._attention.problem import Problem
from sparge._core.arrays import Array
from sparge._runtime.device import Device
from sparge._runtime.session import Session

UNKNOWN_DENSITY = 1 / 16  # What `precision="auto"` assumes where only the data can tell


class BlockLayout(NamedTuple):
    """What is known of a `SparseBlocks` before it is chosen. The forward pass is planned for it."""

    problem: Problem  # With the strides of any copies that the selector makes
    map_batch: int  # 1 broadcasts, here and in `map_heads`.
    map_heads: int
    blkq: int
    blkk: int
    is_uniform: bool = False  # Whether each Q block is known to take the same work
    slab_size: int | None = None  # If it covers only so many of the Q blocks


@dataclass(slots=True)
class SparseBlocks:
    """The blocks to compute. Arrays are NumPy's on the host, and addresses on a GPU."""

    layout: BlockLayout
    inputs: Any  # The selector's `HostInputs` or `DeviceInputs`, with any copies that it made
    lut: Any = None  # As in `BlockMap`, like the counts. None keeps every block.
    counts: Any = None
    # With these, a skipped block's mean key and value replace it, and this is added to its logit.
    log2_weights: Any = None
    q_order: Any = None  # The token at each position of the blocks; None is the caller's order.
    k_order: Any = None
    chosen: Sequence[Any] = ()  # What `stats.blocks` is made of. On a GPU, buffers or None
    # Single keys to compute too: as `host_ref.attention` takes them, or the `SLAB_FIELDS`.
    key_lists: Any = ()
    # Asking for the next slab of Q blocks chooses its keys, in the memory of the previous one.
    later_slabs: Iterable["SparseBlocks"] = ()
    means: tuple[int, ...] = (0, 0)  # Of K and of V, if those are paged


@dataclass
class SelectPlan:
    """What a selector prepares once for each problem on a GPU."""

    layout: BlockLayout
    workspace_bytes: int = 0
    later_layouts: Sequence[BlockLayout] = ()  # Those of later slabs that differ from `layout`


class GpuSelector(Protocol):
    def plan(self, device: Device, problem: Problem, want_map: bool) -> SelectPlan: ...

    def on_gpu(
        self, session: Session, plan: Any, inputs: DeviceInputs, workspace: int
    ) -> SparseBlocks: ...


class Selector(GpuSelector, Protocol):
    def check(self, problem: Problem, args: AttentionArgs) -> None:
        """Raises if it does not fit the call."""

    def on_host(self, problem: Problem, inputs: HostInputs) -> SparseBlocks: ...


class Blocks:
    """The base of all that `attention` takes as `blocks`."""

    def _selector(self, q: Array, args: AttentionArgs) -> Selector:
        """Makes the checks that need no `Problem`. torch.compile traces it."""
        raise NotImplementedError

    def _keys_in_blocks(self, visible: float) -> float:
        """About how many of a query's visible keys it keeps, or 0 if it keeps single keys."""
        return visible * UNKNOWN_DENSITY

    def _growth_under(self, precision: str) -> float:
        """How many times as many keys it keeps under this `precision`."""
        return 1

    def _torch_ops(self) -> Any:
        """A module whose `attention` is that of `forward`, as ops that torch can trace."""
        raise NotImplementedError

    def _for_reuse(self, chosen: Sequence[Array], visibility: Any) -> Any:
        """The call's `stats.blocks`, from its `SparseBlocks.chosen`."""
        raise NotImplementedError
