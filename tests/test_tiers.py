"""The rule for the tiers, on a small suite of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiers import INTERPRETED_CASES, SEEDS

SUITE = """
import pytest

each, mark = pytest.mark.parametrize, pytest.mark

@each("a", "pqrs")
@each("b", "xyz")
def test_product(a, b): ...

@mark.every_entry
@each("place", ["host", pytest.param("mock", marks=mark.interpreted)])
@each("seed", range(50))
def test_random(place, seed): ...

@each("compiler", "ab")
@each("target", "xy")
@each("dim", "pq")
def test_build(compiler, target, dim): ...

@mark.every_case
@mark.slow
@each("a", "pq")
@each("b", "xy")
def test_whole(a, b): ...

@mark.every_case(b="x")
@each("a", "pqr")
@each("b", "xy")
def test_half(a, b): ...

@mark.full("a reason")
def test_rare(): ...

@mark.quick
@mark.interpreted
@each("a", "pqrs")
def test_kernel(a): ...

@mark.one_case
@mark.interpreted
@each("a", "pqrs")
def test_costly(a): ...
"""


@pytest.fixture
def cases(tmp_path):
    """For each test that would run with these arguments, the entries of each of its cases."""
    (tmp_path / "test_x.py").write_text(SUITE)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}

    def collect(*arguments):
        command = [sys.executable, "-m", "pytest", "-p", "tests.tiers", "--collect-only", "-q"]
        output = subprocess.check_output([*command, *arguments], cwd=tmp_path, env=environment)
        found = {}
        for line in output.decode().splitlines():
            if line.startswith("test_x.py::"):
                name, _, case = line.removeprefix("test_x.py::test_").partition("[")
                found.setdefault(name, []).append(case[:-1].split("-"))
        return found

    return collect


def test_the_default_tier_has_each_entry_in_few_cases(cases):
    found = cases()
    assert found.keys() == {"product", "random", "build", "whole", "half", "kernel", "costly"}
    assert {x for case in found["product"] for x in case} == set("pqrsxyz")
    assert len(found["product"]) == len(found["build"]) == len(found["whole"]) == 4
    assert len({(target, compiler) for _, target, compiler in found["build"]}) == 4
    assert (len(found["kernel"]), len(found["costly"])) == (INTERPRETED_CASES, 1)
    assert sorted(b for b, _ in found["half"]) == [*"xxxy"]
    places = [place for _, place in found["random"]]
    assert (places.count("host"), places.count("mock")) == SEEDS["default"]


def test_the_quick_and_the_full_tier(cases):
    quick, full = cases("--quick"), cases("--full")
    assert quick.keys() == {"product", "random", "build", "half", "kernel"}
    assert quick["random"] == [[str(seed), "host"] for seed in range(SEEDS["quick"][0])]
    assert [len(full[x]) for x in ("product", "random", "build", "rare")] == [12, 50 + 24, 8, 1]


def test_what_is_named_runs(cases):
    names = "test_rare", "test_product", "test_random[49-mock]"
    found = cases("--quick", *(f"test_x.py::{name}" for name in names))
    assert (len(found["rare"]), len(found["product"]), found["random"]) == (1, 12, [["49", "mock"]])
