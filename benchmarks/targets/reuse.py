"""What it costs and saves to take the order or the selection of an earlier denoising step.

A video capture is the current step. A changed copy of it stands in for the earlier step, or for
another guidance branch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, geometric_mean
from typing import Any

import torch

import sparge
from benchmarks.targets.captures import find_captures
from benchmarks.targets.compare import Result
from sparge.bench.machine import Machine

WITHIN, BUDGET = sparge.Within(0.05), sparge.Budget(1 / 16)
FRAMES = 32  # Of a capture's tokens


def _noised(share: float, qkv: Sequence[Any]) -> list[Any]:
    """The noise in each channel is this share of the channel's standard deviation."""
    generator = torch.Generator(qkv[0].device).manual_seed(0)
    noise = (torch.randn(x.shape, generator=generator, device=x.device) for x in qkv)
    return [
        (x + share * x.float().std(2, keepdim=True) * y).to(x.dtype)
        for x, y in zip(qkv, noise, strict=True)
    ]


def _a_frame_later(qkv: Sequence[Any]) -> list[Any]:
    return [x.roll(-(x.shape[2] // FRAMES), 2) for x in qkv]


CHANGES: dict[str, Callable[[Sequence[Any]], list[Any]]] = {
    "noise 0.1": partial(_noised, 0.1),
    "noise 0.3": partial(_noised, 0.3),
    "next frame": _a_frame_later,
    "noise 1": partial(_noised, 1),
}
NEAR = "noise 0.1", "noise 0.3"  # After these an order must save time.


def _stats(qkv: Sequence[Any]) -> Any:
    q, k, v = qkv
    return sparge.attention(q, k, v, WITHIN, return_stats=True)[1]


def reuse(machine: Machine) -> Iterator[Result]:
    """`Within` must keep its error with any order. This also runs on the host."""
    captures = find_captures("video", machine.place)
    fresh_density = fmean(x.measure(WITHIN)[1] for x in captures)
    fresh_errors = [x.measure(BUDGET)[0] for x in captures]
    for name, change in CHANGES.items():
        within, budget, selection = [], [], []
        for capture, fresh_error in zip(captures, fresh_errors, strict=True):
            earlier = _stats(change(capture.qkv))
            within.append(capture.measure(replace(WITHIN, order=earlier.order)))
            budget.append(capture.measure(replace(BUDGET, order=earlier.order))[0] / fresh_error)
            selection.append(capture.measure(earlier.blocks)[0])
        errors, densities = zip(*within, strict=True)
        detail = (
            f"density {fmean(densities):.3f} against {fresh_density:.3f}, "
            f"Budget's error x {geometric_mean(budget):.2f}, "
            f"with the selection {max(selection) / WITHIN.rel_l1:.2f}"
        )
        what = f"error of Within / its target, order from {name}"
        yield Result(what, max(errors) / WITHIN.rel_l1, 1.1, detail, is_limit=True)


def reuse_speed(machine: Machine) -> Iterator[Result]:
    """Whole calls, so the density that an old order adds counts against it."""
    times = []
    for capture in find_captures("video", machine.place):
        attend = partial(sparge.attention, *capture.widened)
        calls: dict[Any, Any] = {"fresh": partial(attend, WITHIN)}
        for name in NEAR:
            earlier = _stats(CHANGES[name](capture.widened))
            calls[name, "order"] = partial(attend, replace(WITHIN, order=earlier.order))
            calls[name, "selection"] = partial(attend, earlier.blocks)
        times.append(machine.time(calls, 4))
    for name in NEAR:
        order, selection = (
            geometric_mean(ms["fresh"] / ms[name, kept] for ms in times)
            for kept in ("order", "selection")
        )
        what = f"Within, order from {name} / a new order"
        yield Result(what, order, 1, f"with the selection {selection:.2f}")
