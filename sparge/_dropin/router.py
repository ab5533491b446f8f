"""`Router`: the part of an `Arbiter` that users see. It needs no torch."""

from typing import TYPE_CHECKING

from sparge._dropin.report import Report

if TYPE_CHECKING:
    from sparge._dropin.arbiter import Arbiter

MIN_TOKENS = 8192  # On Hopper, `Budget(0.25)` loses to dense attention not far below this.
TOO_SHORT = "it is too short to gain. See min_tokens"


class Router:
    """What `patch` and each integration return. It follows one generation at a time."""

    def __init__(self, _arbiter: "Arbiter") -> None:
        self._arbiter = _arbiter

    def report(self) -> Report:
        """All calls so far. It waits for the device."""
        return self._arbiter.tally.report()

    def reset(self) -> None:
        """Begins a new generation: steps count from 0, and nothing is reused."""
        self._arbiter.reset()
