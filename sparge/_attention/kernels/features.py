"""The features that are compiled into a main loop."""

import math
from dataclasses import dataclass
from typing import Any

from host_ref.geometry import NO_WINDOW
from sparge._attention.args import OPTIONS
from sparge._attention.problem import Problem
from sparge._core.shapes import SMALLEST_SCALE
from sparge._masks.tables import MASK_DTYPES
from sparge._runtime.jit.source import Program
from sparge._score_mod import ScoreModProgram

FLAGS = [name for name, option in OPTIONS.items() if option.is_compiled]
# The elements of Q and K, and of V, for each `precision`
ROUNDED = {None: (None, None), "int8": ("int8", None), "int8_fp8": ("int8", "float8_e4m3")}
SCALES_FOR_LISTS = 2.0**-16, 2.0**6  # See attention/weight_product.h.


@dataclass(frozen=True)
class Features:
    scale_is_usual: bool = True  # Any other takes one more multiplication for each logit.
    block_means: bool = False
    masked: bool = False  # By lengths, padding or a window
    options: tuple[str, ...] = ()  # Those of the `FLAGS` that are on
    score_mod: ScoreModProgram | None = None
    qk_element: str | None = None  # These two are None in 16 bits.
    v_element: str | None = None
    key_lists: bool = False
    token_mask: bool = False
    bias_dtype: str | None = None
    paged: bool = False
    cache_element: str | None = None  # Of an FP8 cache, which is paged

    @classmethod
    def of(cls, problem: Problem) -> "Features":
        fp8 = problem.dtype.removesuffix("uz").removesuffix("fn")  # In the GPU's own kind
        qk, v = (fp8, fp8) if problem.is_fp8 else ROUNDED[problem.options.get("precision")]
        least, most = SCALES_FOR_LISTS if problem.kv.has_lists else (SMALLEST_SCALE, math.inf)
        return cls(
            scale_is_usual=least < problem.scale < most and not problem.kv.fp8_dtype,
            block_means=problem.kv.has_means,
            masked=problem.has_lengths or problem.window != NO_WINDOW or problem.kv.is_paged,
            options=tuple(name for name in FLAGS if name in problem.options),
            score_mod=problem.options.get("score_mod"),
            qk_element=qk,
            v_element=v,
            key_lists=problem.kv.has_lists,
            token_mask=bool(problem.token_mask),
            bias_dtype=problem.token_mask.bias_dtype if problem.token_mask else None,
            paged=problem.kv.is_paged,
            cache_element=problem.kv.fp8_dtype,
        )

    @property
    def gathers(self) -> bool:
        return self.key_lists or self.paged

    @property
    def has_weights(self) -> bool:
        return self.block_means or self.key_lists

    @property
    def qk_bytes(self) -> int:
        return 1 if self.qk_element else 2

    @property
    def v_bytes(self) -> int:
        return 1 if self.v_element else 2

    @property
    def has_integer_exp(self) -> bool:
        """As `HAS_INTEGER_EXP` in attention/integer_exp.h."""
        only_scales = not ("softcap" in self.options or self.score_mod or self.bias_dtype)
        is_int8_fp8 = (self.qk_element, self.v_element) == ROUNDED["int8_fp8"]
        return is_int8_fp8 and self.scale_is_usual and only_scales

    @property
    def has_scale_for_each_key(self) -> bool:
        return self.key_lists and self.qk_bytes == 1

    def row_bytes(self, qk_dim: int, v_dim: int) -> tuple[int, int]:
        """Of a key and a value in shared memory, where a gathered row fills whole cache lines."""
        of_key = self.qk_bytes * qk_dim
        return of_key + -of_key % 128 * self.key_lists, self.v_bytes * v_dim

    def program(self, file: str, out_dtype: str, config: Any, **more: int) -> Program:
        """`config` is a dataclass that holds these features and an architecture's constants."""
        given = (vars(config) | vars(self)).items()
        qk, v = self.qk_element or out_dtype, self.v_element or out_dtype
        constants = {name: value for name, value in given if isinstance(value, int)} | more
        named: dict[str, int | str] = {f"has_{name}": name in self.options for name in FLAGS}
        named |= {"has_score_mod": self.score_mod is not None, "qk_element": qk, "v_element": v}
        named["cache_element"] = self.cache_element or out_dtype
        named["bias_dtype"] = MASK_DTYPES.index(self.bias_dtype)
        preamble = self.score_mod.source() if self.score_mod else ""
        return Program(file, out_dtype, (*constants.items(), *named.items()), preamble=preamble)


PLAIN = Features()
