"""The parameters of a main loop that works out its own addresses, as CDNA's and Triton's do."""

from collections.abc import Sequence

from sparge._attention.fields import set_source
from sparge._attention.problem import Problem
from sparge._runtime.arch import Kernel
from sparge._runtime.params import field_writer, new_params

PARAMS = "StridedAttentionParams"


class StridedLoop(Kernel):
    """`whole` is the kernel's struct. The caller fills in its `AttentionParams`, `params`."""

    def __init__(self, problem: Problem, chiplets: int = 1) -> None:
        self.whole = new_params(PARAMS)
        self.params, operands = self.whole.common, self.whole.operands
        operands.dim, operands.chiplets = problem.dim, chiplets
        for side, name in enumerate("qkv"):
            set_source(getattr(operands, name), problem, side)
        self._write = field_writer(operands, "q.data", "k.data", "v.data")

    def point_at(self, operands: Sequence[int]) -> None:
        self._write(*operands)
