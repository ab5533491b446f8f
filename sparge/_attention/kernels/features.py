"""The variants that are compiled into a main loop."""

from dataclasses import dataclass
from typing import Any

from sparge._attention.problem import SMALLEST_SCALE, Problem
from sparge._core.dtypes import FP8_DTYPES
from sparge._runtime.device import Device
from sparge._runtime.jit.source import Program
from sparge._score_mod import ScoreModProgram


@dataclass(frozen=True)
class Features:
    scale_is_positive: bool = True
    block_means: bool = False
    masked: bool = False  # By more than the causal mask
    options: tuple[str, ...] = ()  # Those that are given, of the ones with a `Config` flag
    score_mod: ScoreModProgram | None = None
    byte_elements: tuple[str, str] | None = None  # Of Q and K, and of V, if they have 8 bits

    @classmethod
    def of(cls, problem: Problem) -> "Features":
        fp8 = problem.dtype.removesuffix("uz").removesuffix("fn")  # In the GPU's own kind
        rounded = ("int8", "float8_e4m3") if problem.precision else None
        return cls(
            scale_is_positive=problem.scale > SMALLEST_SCALE,
            block_means=problem.block_means,
            masked=problem.ragged or problem.window != (None, None),
            options=("softcap",) * (problem.softcap > 0) + ("pvthreshd",) * problem.skips,
            score_mod=problem.hook,
            byte_elements=(fp8, fp8) if problem.is_fp8 else rounded,
        )

    @property
    def element_bytes(self) -> int:
        return 1 if self.byte_elements else 2

    def program(self, file: str, out_dtype: str, config: Any, **more: int) -> Program:
        """`config` is a dataclass that holds these features and an architecture's constants."""
        given = (vars(config) | vars(self)).items()
        qk, v = self.byte_elements or (out_dtype, out_dtype)
        constants = {name: value for name, value in given if isinstance(value, int)} | more
        named: dict[str, int | str] = {
            "has_score_mod": self.score_mod is not None,
            **{f"has_{name}": name in self.options for name in ("softcap", "pvthreshd")},
            "qk_element": qk,
            "v_element": v,
        }
        preamble = self.score_mod.source() if self.score_mod else ""
        return Program(file, out_dtype, (*constants.items(), *named.items()), preamble=preamble)


PLAIN = Features()


def check_fp8(device: Device, name: str, dtype: str) -> None:
    """For an input that is in FP8, or that `precision` rounds to it."""
    if device.target == "gfx90a":
        cure = "Cast the inputs to 16 bits." if dtype in FP8_DTYPES else "Leave precision out."
        raise RuntimeError(f"{device.name} (gfx90a) has no fp8 instructions. {cure}")
    if dtype.endswith("fnuz") and device.target != "gfx942":
        ocp = "float8_e5m2" if "e5m2" in dtype else "float8_e4m3fn"
        raise TypeError(
            f"{name} is {dtype}, the FNUZ format of MI300, but {device.name} computes in the "
            f"OCP formats. Convert the inputs with x.float().to(torch.{ocp})."
        )
