"""The Triton main loop: its tile sizes, and its launch."""

from functools import cache
from typing import NamedTuple

from sparge._attention.kernels.features import Features
from sparge._attention.kernels.strided import PARAMS, StridedLoop
from sparge._attention.problem import Problem
from sparge._runtime.arch import Arch, Refusal, Support, arch_of
from sparge._runtime.device import Device
from sparge._runtime.jit import triton
from sparge._runtime.jit.source import Launch, Prebuilt

WAVES_PER_UNIT = 8  # As many as the registers of a compute unit hold


class Tiles(NamedTuple):
    queries: int
    keys: int
    waves: int
    stages: int  # Tiles of K and V in shared memory, or on their way there
    registers: int | None = None  # The limit for a thread


class TritonKernel(NamedTuple):
    tiles: Tiles
    code: Prebuilt
    made: triton.Metadata

    @property
    def shared_bytes(self) -> int:
        return self.made.shared


def choose_tiles(target: str, width: int, blkq: int, blkk: int, masked: bool) -> Tiles:
    """`width` is the greater head size. Hopper's tiles are timed, and the others spill little."""
    mma = arch_of(target).mma
    queries = blkq if width <= 128 or mma == "wgmma" else 64
    waves = 8 if queries == 128 else 4
    if mma == "mfma":  # Each wave takes 32 queries, as an MFMA does.
        return Tiles(queries, 64 if width <= 64 else 32, queries // 32, 1)
    if mma == "wmma":
        return Tiles(queries, 64 if width <= 64 else 32, waves if width <= 128 else 8, 1)
    if mma == "wgmma" and width <= 64 and queries == 128 and not masked:
        return Tiles(queries, 64, 8, 4, 128)  # Two workgroups share an SM. Masks would spill.
    if width <= 64:
        return Tiles(queries, 64, 4, 3)
    if mma == "wgmma" and width <= 128:
        return Tiles(queries, blkk if queries == 128 else 64, waves, 3)
    return Tiles(queries, 64 if queries == 128 or width <= 128 else 32, waves, 2)


def build_kernel(
    target: str, dtype: str, dim: int, v_dim: int, blkk: int, features: Features, tiles: Tiles
) -> TritonKernel:
    triton.version()
    from sparge._attention.kernels.triton_kernel import attention

    constants = {
        "DIM": dim,
        "V_DIM": v_dim,
        "QUERIES": tiles.queries,
        "KEYS": tiles.keys,
        "BLKK": blkk,
        "MASKED": features.masked,
        "BLOCK_MEANS": features.block_means,
        "HAS_SOFTCAP": ("softcap" in features.options),
        "POSITIVE": features.scale_is_usual,
    }
    options = {"num_warps": tiles.waves, "num_stages": tiles.stages, "enable_fp_fusion": True}
    options |= {"maxnreg": tiles.registers} if tiles.registers else {}
    wave = arch_of(target).wave
    return TritonKernel(
        tiles, *triton.build(attention, PARAMS, dtype, constants, options, target, wave)
    )


@cache
def fitting_kernel(
    target: str, dtype: str, dim: int, v_dim: int, blkq: int, blkk: int, features: Features
) -> TritonKernel:
    """Tiles shrink until they fit, as versions of Triton take different shared memory."""
    tiles = choose_tiles(target, max(dim, v_dim), blkq, blkk, features.masked)
    while True:
        kernel = build_kernel(target, dtype, dim, v_dim, blkk, features, tiles)
        if kernel.shared_bytes <= 1024 * arch_of(target).shared_kib:
            return kernel
        if tiles.keys > 32:
            tiles = tiles._replace(keys=tiles.keys // 2)
        elif tiles.queries > 32:
            tiles = tiles._replace(queries=tiles.queries // 2, waves=tiles.waves // 2)
        else:
            raise RuntimeError(
                f"Triton {triton.version()} makes no kernel that fits the shared memory of "
                f'{target}. Try another version, or pass backend="host".'
            )


class TritonLoop(StridedLoop):
    mma = "mfma", "wmma", "wgmma", "mma_sync", "tcgen05"

    @classmethod
    def supports(cls, arch: Arch, problem: Problem, other_backend: str = "host") -> Support:
        """A refusal offers `other_backend`."""
        lacking = [name for name in problem.options if name != "softcap"]
        lacking += ["single keys"] * problem.kv.has_lists
        lacking += ["a token mask (mask_mod, attn_mask or key_ranges)"] * bool(problem.token_mask)
        lacking += ["block_table"] * bool(problem.kv.table_entries)
        is_fp8 = problem.is_fp8 or problem.kv.fp8_dtype
        if not lacking and not is_fp8:
            return True
        what = "FP8" if is_fp8 else lacking[0]
        cure = "Cast the inputs to 16 bits" if is_fp8 else "Leave it out"
        return Refusal(
            f"The Triton back end does not take {what} on {arch}. {cure}, or pass "
            f'backend="{other_backend}", which takes it.'
        )

    def __init__(self, device: Device, problem: Problem, blkq: int, blkk: int) -> None:
        shape = problem.dim, problem.v_dim, blkq, blkk
        kernel = fitting_kernel(device.target, problem.dtype, *shape, Features.of(problem))
        self._device, self._kernel, self._groups_per_q_block = (
            device,
            kernel,
            blkq // kernel.tiles.queries,
        )
        super().__init__(problem)
        self.workers = (
            device.compute_units * WAVES_PER_UNIT // (kernel.tiles.waves * self._groups_per_q_block)
        )

    def bind(self, work_items: int) -> Launch:
        kernel = self._kernel
        grid = (
            work_items * self._groups_per_q_block,
            kernel.tiles.waves * self._device.wave,
            kernel.shared_bytes,
        )
        return self._device.bind(kernel.code, "attention", self.whole, *grid)
