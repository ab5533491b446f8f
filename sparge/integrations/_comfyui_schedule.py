"""Which of a sampler's steps and of a model's layers are sparse, and how long an order lasts."""

import re
from typing import Any

from sparge._core.checks import as_real
from sparge._dropin.router_impl import Dense

BEFORE_START = Dense("its step is before start_percent")
AFTER_END = Dense("its step is after end_percent")
DENSE_LAYER = Dense("its layer is in dense_layers")
SIGMA_TOLERANCE = 1e-4  # Relative: a sampler's sigmas are rounded.
MOST_REUSE_STEPS = 4


def parse_layers(text: str) -> list[range]:
    """From a list such as `0, 1, 27-29`, whose ranges include both ends."""
    if not isinstance(text, str):
        raise TypeError(f'dense_layers is {text!r}, but must be text such as "0, 1, 27-29".')
    layers, text = [], text.replace("\N{EN DASH}", "-")
    for word in re.findall(r"[^\s,;]+", re.sub(r"\s*-\s+", "-", text)):  # "0 -1" is no range.
        found = re.fullmatch(r"(\d+)(?:-(\d+))?", word)
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise ValueError(
                f"dense_layers has {word!r}, but needs numbers from 0 and rising ranges, such as "
                '"0, 1, 27-29". Leave it empty for none.'
            )
        layers.append(range(int(found[1]), int(found[2] or found[1]) + 1))
    return layers


def default_reuse_steps(steps: int) -> int:
    """A tenth of a sampler's steps. After a large change, an order costs more than it saves."""
    return max(1, min(steps // 10, MOST_REUSE_STEPS))


class Schedule:
    """A function for `blocks`. Its percentages are ComfyUI's: each stands for a sigma."""

    def __init__(
        self, selector: Any, start_percent: float, end_percent: float, dense_layers: str
    ) -> None:
        self._selector, self._dense_layers = selector, parse_layers(dense_layers)
        self._percents = (
            as_real("start_percent", start_percent),
            as_real("end_percent", end_percent),
        )
        if not 0 <= start_percent < end_percent <= 1:
            raise ValueError(
                f"start_percent is {start_percent} and end_percent is {end_percent}, but both must "
                "be from 0 to 1, and the start below the end. For all steps, set them to 0 and 1."
            )
        self._outside: Dense | None = None
        self._layers = 0

    def begin_sampling(self) -> None:
        self._layers = 0

    def begin_pass(self, sigma: float, model_sampling: Any) -> None:
        """A later node may have shifted `model_sampling`, so it is asked only now."""
        start, end = (float(model_sampling.percent_to_sigma(x)) for x in self._percents)
        if self._percents[0] > 0 and sigma > start * (1 + SIGMA_TOLERANCE):
            self._outside = BEFORE_START
        else:
            self._outside = AFTER_END if sigma < end * (1 - SIGMA_TOLERANCE) else None

    def __call__(self, layer: int, step: int) -> Any:
        self._layers = max(self._layers, layer + 1)
        is_dense = any(layer in x for x in self._dense_layers)
        return self._outside or (DENSE_LAYER if is_dense else self._selector)

    def missing_layers(self) -> str | None:
        """A note for the report, if `dense_layers` names some that the model lacks."""
        last = max([x[-1] for x in self._dense_layers], default=0)
        if not 0 < self._layers <= last:
            return None
        return f"dense_layers names layer {last}, but the last layer is {self._layers - 1}"
