"""`Router`: the public face of a `RouterImpl`. Unlike that class, it does not import torch."""

from typing import Any

from sparge._dropin.report import Report

MIN_TOKENS = 8192  # On Hopper, `Budget(0.25)` is slower than dense attention a little below this.
TOO_SHORT = "it is too short to gain. See min_tokens"


class Router:
    """What `patch` and each integration return. It tracks one generation at a time."""

    def __init__(self, _impl: Any) -> None:
        self._impl = _impl

    def report(self) -> Report:
        """Counts all calls so far. This synchronizes with the device."""
        return self._impl.stats.report()

    def reset(self) -> None:
        """Begins a new generation: steps count from 0, and nothing is reused."""
        self._impl.reset()
