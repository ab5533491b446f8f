"""The variants that are compiled into a main loop."""

from dataclasses import dataclass
from typing import Any

from sparge._arguments.problem import FP8_DTYPES, SMALLEST_SCALE, Problem
from sparge._hooks import Hook
from sparge._runtime.device import Device
from sparge._runtime.source import Program


@dataclass(frozen=True)
class Features:
    scale_is_positive: bool = True
    stand_ins: bool = False
    masked: bool = False  # By more than the causal mask
    capped: bool = False
    skips: bool = False
    hook: Hook | None = None
    byte_elements: tuple[str, str] | None = None  # Of Q and K, and of V, if they have 8 bits

    @classmethod
    def of(cls, problem: Problem) -> "Features":
        fp8 = problem.dtype.removesuffix("uz").removesuffix("fn")  # In the GPU's own kind
        rounded = ("int8", "float8_e4m3") if problem.precision else None
        return cls(
            scale_is_positive=problem.scale > SMALLEST_SCALE,
            stand_ins=problem.stand_ins,
            masked=problem.ragged or problem.window != (None, None),
            capped=problem.softcap > 0,
            skips=problem.skips,
            hook=problem.hook,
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
            "hooked": self.hook is not None,
            "qk_element": qk,
            "v_element": v,
        }
        preamble = self.hook.source() if self.hook else ""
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
