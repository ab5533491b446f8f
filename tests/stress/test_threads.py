"""Every operation from many threads at once, each on a stream of its own."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sparge._runtime.device import open_device
from tests.stress.workload import Workload, operations_on


@pytest.fixture
def eager_switching():
    """So that threads interleave within a call"""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def assert_as_if_alone(device, operations, lengths, rounds):
    """A thread for each of the `lengths`. All make each first call at once, then drift apart."""
    workloads = [Workload(device, *pair, seed) for seed, pair in enumerate(lengths)]
    together = threading.Barrier(len(lengths))
    open_device.cache_clear()  # Leaves no module loaded and no plan made

    def wait():
        if device == "cuda":
            torch.cuda.synchronize()

    def work(thread):
        later = operations * (rounds - 1)
        random.Random(thread).shuffle(later)
        results = []
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for index, name in enumerate(operations + later):
                if index < len(operations):
                    together.wait()
                try:
                    results.append((name, getattr(workloads[thread], name)(*lengths[thread])))
                except BaseException:
                    together.abort()
                    raise
        return results

    wait()
    with ThreadPoolExecutor(len(lengths)) as pool:
        futures = [pool.submit(work, thread) for thread in range(len(lengths))]
    for error in (future.exception() for future in futures):
        if error and not isinstance(error, threading.BrokenBarrierError):
            raise error
    wait()
    for workload, pair, future in zip(workloads, lengths, futures, strict=True):
        alone = {name: getattr(workload, name)(*pair) for name in operations}
        differ = {
            name
            for name, results in future.result()
            if not all(map(torch.equal, results, alone[name]))
        }
        assert not differ, f"With lengths {pair}"


@pytest.mark.long
def test_threads_and_streams_on_a_gpu(gpu, eager_switching):
    """Six threads share each plan. Of the others, one splits its keys and one needs a queue."""
    lengths = [(700, 2300)] * 6 + [(1, 5000), (9000, 300), (130, 65), (333, 1111)]
    assert_as_if_alone(gpu, operations_on(gpu), lengths, rounds=20)


def test_threads_on_the_host(eager_switching):
    assert_as_if_alone("cpu", operations_on("cpu"), [(140, 200)] * 2 + [(9, 330)], rounds=2)


def test_threads_in_the_interpreter(gfx942, eager_switching):
    operations = ["decoding", "mean_sim", "budget", "mla_decoding", "segment_gemm"]
    assert_as_if_alone(gfx942, operations, [(9, 70)] * 2 + [(3, 5)], rounds=1)
