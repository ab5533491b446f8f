"""`Report`: where a model's attention calls went."""

from dataclasses import dataclass

from sparge._core.stored import Stored


@dataclass(frozen=True)
class Report(Stored):
    """Print it for a summary.

    Attributes:
        sparse: The calls that sparge computed with a selector or a map.
        density: Their mean density, or `None` if none was measured.
        dense: For each reason, the calls that sparge computed exactly.
        passed_on: For each reason, the calls that fell back to torch or to the previous function.
    """

    sparse: int
    density: float | None
    dense: dict[str, int]
    passed_on: dict[str, int]

    def __str__(self) -> str:
        density = "" if self.density is None else f", at a mean density of {self.density:.3f}"
        lines = [f"{self.sparse:6} sparse{density}"]
        for way, counts in (("dense", self.dense), ("passed on", self.passed_on)):
            lines += [f"{count:6} {way}: {reason}" for reason, count in counts.items()]
        return "\n".join(["sparge's attention calls:", *lines])
