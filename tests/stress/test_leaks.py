"""Calls with ever new lengths compile nothing, and take no more memory once the caches are full."""

import gc
import mmap
import os
import random
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.inputs import BACKEND
from tests.stress.spy import watching
from tests.stress.workload import OPERATIONS, Workload, operations_on

MOST_QUERIES, MOST_KEYS = 9000, 5000  # Enough for a queue, for split-KV and for long runs
FILLING_CALLS = 270  # More than any cache holds
# Less than one of Python's allocations for each call, and what malloc may take in one step
SLACK_BLOCKS, SLACK_BYTES = 100, 4 * 2**20


class Usage(NamedTuple):
    programs: int
    module_loads: int
    device_bytes: int
    python_blocks: int
    resident_bytes: int


@pytest.fixture
def launchless(gfx942, hip_runtime, monkeypatch):
    """The mock HIP device, which neither launches nor keeps functions' handles."""
    for name in ("hipModuleGetFunction", "hipModuleLaunchKernel"):
        monkeypatch.setattr(hip_runtime, name, lambda *_: None)
    return gfx942


def count_module_loads(device, monkeypatch):
    if BACKEND[device] == "cuda":
        from cuda.bindings import driver

        library, name = driver, "cuModuleLoadData"
    else:
        from hip import hip

        library, name = hip, "hipModuleLoadData"
    loads, load = [], getattr(library, name)
    monkeypatch.setattr(library, name, lambda image: loads.append(None) or load(image))
    return loads


def growth(device, name, calls, monkeypatch):
    """Each reading follows the same calls, so that the caches hold the same at both.

    Programs and modules count from the end of the very first call.
    """
    operation = getattr(Workload(device, MOST_QUERIES, MOST_KEYS), name)
    loads, rng = count_module_loads(device, monkeypatch), random.Random(name)

    def lengths():
        return [rng.randint(1, rng.choice([300, most])) for most in (MOST_QUERIES, MOST_KEYS)]

    filling = [(lengths()[0], sk) for sk in rng.sample(range(1, MOST_KEYS), FILLING_CALLS)]

    def settled_memory():
        # Twice: a hit in the plan cache leaves older entries in the caches that planning uses.
        for pair in filling * 2:
            operation(*pair)
        if device == "cuda":
            torch.cuda.synchronize()
        # Python's cache of attributes keeps thousands of names alive.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        on_device = torch.cuda.memory_allocated() if device == "cuda" else 0
        return on_device, sys.getallocatedblocks(), pages * os.sysconf("SC_PAGE_SIZE")

    with watching(device) as seen:
        operation(*lengths())
        assert seen.programs
        before = len(seen.programs), len(loads), *settled_memory()
        for _ in range(calls):
            operation(*lengths())
        memory = settled_memory()
        after = len(seen.programs), len(loads), *memory
    return Usage(*(b - a for a, b in zip(before, after, strict=True)))


def assert_no_growth(grown):
    assert (grown.programs, grown.module_loads) == (0, 0), grown
    assert grown.device_bytes <= 0, grown
    assert grown.python_blocks <= SLACK_BLOCKS, grown
    assert grown.resident_bytes <= SLACK_BYTES, grown


@pytest.mark.parametrize("name", OPERATIONS)
def test_ten_thousand_calls_in_all(gpu, name, monkeypatch):
    if name not in operations_on(gpu):
        pytest.skip("no kernel on this GPU supports it")
    assert_no_growth(growth(gpu, name, 10_000 // len(OPERATIONS) + 1, monkeypatch))


@pytest.mark.parametrize("name", OPERATIONS)
def test_with_no_launches(launchless, name, monkeypatch):
    assert_no_growth(growth(launchless, name, 2 * SLACK_BLOCKS, monkeypatch))


def test_planted_leaks_are_found(launchless, monkeypatch):
    kept, multiply = [], Workload.segment_gemm

    def leaky(workload, sq, sk):
        kept.append(pages := mmap.mmap(-1, 2**15))
        pages.write(bytes(len(pages)))
        if len(kept) == 100:
            workload.blockmap(sq, sk)
        return multiply(workload, sq, sk)

    monkeypatch.setattr(Workload, "segment_gemm", leaky)
    grown = growth(launchless, "segment_gemm", 2 * SLACK_BLOCKS, monkeypatch)
    assert (grown.programs, grown.module_loads) == (1, 1)
    assert grown.python_blocks > SLACK_BLOCKS
    assert grown.resident_bytes > SLACK_BYTES
