"""Warns, once and with the cause, of a generation in which no call was sparse."""

import sys
import warnings

from sparge._core.errors import SlowPathWarning
from sparge._dropin.call import SdpaCall
from sparge._dropin.router import ALL_DENSE, DENSE_BY_SCHEDULE, FEW_QUERIES, TOO_SHORT
from sparge._dropin.stats import Stats

_CURE = (
    "It takes this thread's calls to torch's SDPA and flex_attention, and not flash or linear "
    'attention. In diffusers, call set_attention_backend("native"). In xDiT, select the back end '
    "that sparge replaced. In ComfyUI, the model must pass transformer_options to its attention"
)


class Diagnosis:
    """Follows the calls of one generation at a time."""

    def __init__(self, stats: Stats, min_tokens: int) -> None:
        self._stats, self._min_tokens = stats, min_tokens
        self._begin()

    def _begin(self) -> None:
        self.has_run = False  # Set where the model is known to have run, even if it made no call.
        self.is_quiet = False  # Set after a warning, and where calls escape the counts.
        self.scheduled_reasons: set[str] = set()  # Why the function for `blocks` kept calls dense
        self._before = self._stats.snapshot()
        self._most_queries = self._most_keys = self._self_attention_calls = 0
        self._longest_short = 0, 0  # The keys and queries of the longest call that was too short

    def see(self, call: SdpaCall, is_short: bool) -> None:
        sq, sk = call.query.shape[-2], call.key.shape[-2]
        if not (isinstance(sq, int) and isinstance(sk, int)):  # Comparing would bind a tracer's.
            self.is_quiet = True
            return
        self._self_attention_calls += sq <= sk
        if sq > self._most_queries:
            self._most_queries = sq
        if sk > self._most_keys:
            self._most_keys = sk
        if is_short and (sk, sq) > self._longest_short:
            self._longest_short = sk, sq

    def check_self_attention(self) -> None:
        """After a pass that ran every layer of a model, a bypass is certain."""
        self._warn(self._bypass())

    def end_generation(self) -> None:
        try:
            if sys.exc_info()[0] is None:  # An error or an interrupt is cause enough.
                self._warn(self.cause())
        finally:
            self._begin()

    def _bypass(self) -> str | None:
        if not self._most_queries:
            return f"sparge saw no attention call. {_CURE}"
        if self._most_queries > self._most_keys:  # These tokens never came as keys.
            return f"sparge saw cross-attention, but not the model's self-attention. {_CURE}"
        return None

    def cause(self) -> str | None:
        """Why no call so far was sparse, unless their warnings have said it."""
        counts = self._stats.snapshot().since(self._before)
        reasons = counts.dense + counts.passed_on
        if counts.sparse or reasons[ALL_DENSE] or not (self.has_run or self._most_queries):
            return None
        if reasons[FEW_QUERIES]:
            return (
                f"No attention call was sparse, because {FEW_QUERIES}. Use Budget, or prefill in "
                "longer chunks"
            )
        if reasons[DENSE_BY_SCHEDULE]:
            return (
                "No attention call was sparse, because blocks was None for every layer and step. "
                "Keep fewer of them dense, or run more steps"
            )
        if scheduled := sorted(self.scheduled_reasons & reasons.keys()):
            return (
                f"No attention call was sparse: {', or '.join(scheduled)}. Keep fewer steps or "
                "layers dense, or run more steps"
            )
        if self._most_queries and not reasons[TOO_SHORT]:  # Each call has warned, or raised.
            return None
        if bypass := self._bypass():
            return bypass
        fallbacks = counts.passed_on.total() - counts.passed_on[TOO_SHORT]
        if 2 * fallbacks >= self._self_attention_calls:  # Their warnings have given the cause.
            return None
        keys, queries = self._longest_short
        return (
            f"No attention call was sparse: {queries} queries and {keys} keys are too few for "
            f"min_tokens={self._min_tokens}. Lower it, or leave sparge off at this size"
        )

    def _warn(self, cause: str | None) -> None:
        if cause is not None and not self.is_quiet:
            self.is_quiet = True
            warnings.warn(f"{cause}.", SlowPathWarning, stacklevel=1)
