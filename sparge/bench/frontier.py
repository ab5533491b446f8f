"""`--frontier`: error against time, for each method at several settings."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import sparge
from sparge._core.arrays import is_gpu
from sparge._core.checks import DenseRanges
from sparge._select.selectors import LEAST_ERRORS
from sparge.bench.measure import Workload
from sparge.bench.progress import progress

DENSITIES = (0.0625, 0.125, 0.25, 0.5)
CDFS = (0.5, 0.8, 0.95)
ERRORS = (0.1, 0.05, 0.02)
REUSED = "Budget, order reused"


def _settings(workload: Workload, dense_ranges: DenseRanges) -> Iterator[tuple[str, float, Any]]:
    """`MeanSim` runs with no similarity test, and if causal with the sink that LLMs need."""
    is_causal = workload.problem.is_causal
    rule = partial(sparge.MeanSim, attention_sink=is_causal, dense_ranges=dense_ranges)
    yield from (("MeanSim, top-k", x, rule(topk=x)) for x in DENSITIES)
    yield from (("MeanSim, CDF", x, rule(cdfthreshd=x, simthreshd1=-1)) for x in CDFS)
    for name in ("Budget",) if is_causal else ("Budget", REUSED):
        yield from ((name, x, sparge.Budget(x, dense_ranges=dense_ranges)) for x in DENSITIES)
    if workload.pvthreshd in (None, math.inf):
        errors = [x for x in ERRORS if x >= LEAST_ERRORS.get(workload.precision or "", 0)]
        yield from (("Within", x, sparge.Within(x, dense_ranges=dense_ranges)) for x in errors)


def measure_frontier(workload: Workload, dense_ranges: DenseRanges) -> dict[str, Any]:
    """The figures, under their JSON keys. Off a GPU, each point is run and timed just once."""
    settings = list(_settings(workload, dense_ranges))
    points, calls, order = [], {}, None
    with progress(len(settings), "frontier") as step:
        for number, (method, setting, selector) in enumerate(settings):
            selector = replace(selector, order=order) if method == REUSED else selector
            start = time.perf_counter()
            out, stats = workload.attend(selector, return_stats=True)
            elapsed_ms = 1e3 * (time.perf_counter() - start)
            point = {"method": method, "setting": setting, "ms": elapsed_ms}
            points.append(point | {"density": stats.density, "rel_l1": workload.error(out)})
            calls[number] = partial(workload.attend, selector)
            order = order or stats.order
            step()

    dense, _, notes = workload.peers()
    ms = workload.time({**dense, **calls} if is_gpu(workload.machine.place) else dense)
    for number, point in enumerate(points):
        point["ms"] = ms.get(number, point["ms"])
    return workload.figures({name: ms[name] for name in dense}, notes) | {"frontier": points}
