"""What sparge can do on a GPU, found by asking its kernels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from sparge._attention import kernels as attention
from sparge._attention import problem as attention_problem
from sparge._attention.args import PRECISIONS
from sparge._attention.backward import plan as backward
from sparge._attention.kernels.features import FLAGS
from sparge._core.arrays import Place, is_gpu, native_backend
from sparge._gemm import plan as gemm
from sparge._gemm import problem as gemm_problem
from sparge._indexer import plan as indexer
from sparge._masks.tables import MaskLayout
from sparge._mla import plan as mla
from sparge._mla import problem as mla_problem
from sparge._runtime.arch import Arch, written_for
from sparge._runtime.device import open_device
from sparge._runtime.operands import asked_loop

BACKWARD = "the backward pass"


@cache
def missing_features(arch: Arch, main_loop: str = "auto") -> Sequence[str]:
    """Those for which no kernel supports a small problem."""
    x, fp8 = np.zeros((1, 1, 1, 576), np.float16), "float8_e4m3fn"
    plain = attention_problem.describe([x[..., :64]] * 3, "BHSD", False, None, "host")
    settings = mla_problem.Settings(1.0, False, False, False, "host")
    latents = mla_problem.describe(mla_problem.Inputs(x, x), settings)
    segments = gemm_problem.Segments((1,), None), gemm_problem.Settings(True, True, None, "host")
    product = gemm_problem.describe(gemm_problem.Operands(x[0, 0], x[0]), None, *segments)

    def lacks(kernels: Any, problem: Any) -> bool:
        kernels = [x for x in kernels if x is attention.TritonLoop or main_loop != "triton"]
        posed = arch.for_loop(main_loop)
        return not any(kernel.supports(posed, problem) for kernel in written_for(posed, kernels))

    problems = {"FP8 inputs": replace(plain, dtype=fp8)}
    problems["single keys"] = replace(plain, kv=plain.kv._replace(has_lists=True))
    problems["paged caches"] = replace(plain, kv=plain.kv._replace(table_entries=1))
    problems["token masks"] = replace(plain, token_mask=MaskLayout(1, 1))
    options: dict[str, tuple[str, Any]] = {x: (x, True) for x in FLAGS if x != "precision"}
    options |= {name: ("precision", name) for name in PRECISIONS}
    problems |= {name: replace(plain, option_items=(item,)) for name, item in options.items()}
    missing = [name for name, problem in problems.items() if lacks(attention.KERNELS, problem)]
    if attention.uses_triton(arch, main_loop):
        missing.append(BACKWARD)
    elif lacks(backward.KERNELS, plain):
        missing.append(f"{BACKWARD} in {plain.dtype}")
    missing += ["MLA"] * lacks(mla.KERNELS, latents)
    missing += ["the indexer"] * lacks(indexer.KERNELS, replace(plain, dtype=fp8))
    if lacks(gemm.KERNELS, product):
        return [*missing, "the segment GEMM"]
    return missing + ["FP8 in the segment GEMM"] * lacks(gemm.KERNELS, replace(product, dtype=fp8))


def missing_at(place: Place) -> Sequence[str]:
    """For tensors on this torch device, with `backend="auto"`."""
    if not is_gpu(place):
        return []
    arch = open_device(native_backend(place), place.index or 0).arch
    return missing_features(arch, asked_loop("auto"))


def lowest_precision(place: Place) -> str | None:
    return next((x for x in ("int8_fp8", "int8") if x not in missing_at(place)), None)


def describe_features(arch: Arch, main_loop: str = "auto") -> str:
    if not (missing := missing_features(arch, main_loop)):
        return "all"
    return "all but " + " and ".join(filter(None, [", ".join(missing[:-1]), missing[-1]]))


def default_backend(arch: Arch) -> str:
    if attention.uses_triton(arch):
        return "triton"
    return "hip" if arch.target.startswith("gfx") else "cuda"
