"""`Side`: what one main loop of the backward pass computes. See `backward/params.h`."""

from dataclasses import dataclass, replace
from typing import Any

from sparge._attention.fields import padded_dim
from sparge._attention.kernels.features import PLAIN, Features
from sparge._attention.problem import Problem
from sparge._runtime.jit.source import Program


@dataclass(frozen=True)
class Side:
    """Where dK and dV do not fit the registers together, the key side takes a launch for each."""

    qk_dim: int
    v_dim: int
    owns_keys: bool
    features: Features = PLAIN
    sums_first: bool = True  # dQ or dK
    sums_second: bool = False  # dV

    @classmethod
    def of(cls, dim: int, v_dim: int, owns_keys: bool, features: Features = PLAIN) -> "Side":
        return cls(padded_dim(dim), padded_dim(v_dim), owns_keys, features, sums_second=owns_keys)

    def apart(self) -> list["Side"]:
        """The launches that sum one gradient each."""
        return [replace(self, sums_second=False)] + [
            replace(self, sums_first=False)
        ] * self.owns_keys

    @property
    def summed_columns(self) -> int:
        return self.qk_dim * self.sums_first + self.v_dim * self.sums_second

    @property
    def own_steps(self) -> int:
        """The depth of the own operands that it multiplies, in steps of 16 columns."""
        return (self.qk_dim + self.v_dim * self.sums_first) // 16

    def program(self, file: str, dtype: str, config: Any, **more: int) -> Program:
        constants = {name: x for name, x in vars(self).items() if isinstance(x, int)}
        program = self.features.program(file, dtype, config, **constants, **more)
        if (score_mod := self.features.score_mod) is None:
            return program
        slope = score_mod.derivative().source("ScoreModSlope")
        return replace(program, preamble=program.preamble + slope)


def is_masked(problem: Problem) -> bool:
    """Whether tokens may be padding, or hidden altogether. A window needs no flag here."""
    return problem.has_lengths or bool(problem.token_mask)


def features_of(problem: Problem) -> Features:
    return replace(Features.of(problem), masked=is_masked(problem), scale_is_usual=True)
