"""Times several calls fairly: their runs are interleaved, and each gets its median."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from sparge.bench.progress import progress

Call = Callable[[], object]
Key = TypeVar("Key")
BURST_MS = 30.0
# As long as one dense call at 128K. In a shorter burst, a call's time depends on the previous call.
LONG_BURST_MS = 220


def wall_ms(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return 1e3 * (time.perf_counter() - start) / repeats


def device_ms(call: Call, repeats: int) -> float:
    """Times with events on torch's current stream. Python's time counts if the GPU waits for it."""
    import torch

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def time_interleaved(
    calls: Mapping[Key, Call],
    timer: Callable[[Call, int], float],
    rounds: int,
    burst_ms: float = BURST_MS,
) -> dict[Key, float]:
    """Milliseconds for each call, after a warm-up.

    A call repeats for about `burst_ms` in each round. Odd rounds go backward, to cancel drift.
    """
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    repeats = {}
    with progress(len(calls) * (rounds + 1), "timing") as step:
        for key, call in calls.items():
            call()
            repeats[key] = math.ceil(burst_ms / max(timer(call, 1), 0.01))
            step()
        for number in range(rounds):
            for key in list(calls)[:: -1 if number % 2 else 1]:
                samples[key].append(timer(calls[key], repeats[key]))
                step()
    return {key: statistics.median(times) for key, times in samples.items()}
