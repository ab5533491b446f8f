"""Records what each test compiles and executes, and compares the tiers by it.

    scripts/test --full --record-cover   writes build/cover.jsonl, with a line for each case
    .venv/bin/python -m tests.cover      fails if the default tier lacks what the full one covers

The cover is a set of facts: a compiler builds an entry file for a target, with some value in its
`Config`; the interpreter launches a kernel; it executes an opcode. Child processes are not seen.
"""

import io
import json
import os
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from sparge._runtime.jit import rtc, triton
from tests.compilers import clang_22, newer
from tests.isa import interpreter

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "build/cover.jsonl"
TUNED_TARGETS = "gfx942", "sm_90a"  # A value counts for each of these, and once for all others.
# In a toolchain's description. A libLLVM compiles clang's IR, and so counts as clang.
COMPILER_PATTERNS = {"clang": r"clang version|(?i:llvm)\S*\.so", "NVRTC": "NVRTC"}
VERBS = "builds", "launches", "executes"  # One for each kind of fact


def pytest_addoption(parser):
    parser.addoption("--record-cover", action="store_true", help="for python -m tests.cover")


def pytest_configure(config):
    if config.getoption("record_cover"):
        if not hasattr(config, "workerinput"):
            RECORD.parent.mkdir(exist_ok=True)
            RECORD.write_text("")
        config.pluginmanager.register(Recorder())


class Recorder:
    def __init__(self):
        self.facts = set()
        for module in (rtc, clang_22, newer):
            self._spy(module, "cached_build", _facts_of_build)
        self._spy(triton, "build", _facts_of_triton_build)
        decode = interpreter.decode
        interpreter.decode = lambda kernel: _WatchedProgram(kernel, decode(kernel), self.facts)

    def _spy(self, module, name, facts_of):
        function = getattr(module, name)

        def spy(*arguments):
            self.facts.update(facts_of(*arguments))
            return function(*arguments)

        setattr(module, name, spy)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.facts.clear()
        start = _cpu_seconds()
        result = yield
        entry = {"case": item.nodeid, "seconds": _cpu_seconds() - start, "facts": [*self.facts]}
        with RECORD.open("ab", buffering=0) as file:  # One write, since all workers append
            file.write(f"{json.dumps(entry)}\n".encode())
        return result


def _cpu_seconds():
    return sum(os.times()[:4])


def _facts_of_build(name, source, toolchain, build):
    target = "".join(re.findall(r"arch=(\w+)", toolchain))
    matching = (x for x, pattern in COMPILER_PATTERNS.items() if re.search(pattern, toolchain))
    compiler = next(matching, "hipRTC")
    file = ["a test's source", *re.findall(r'#include "(.*)"', source)][-1]
    config = "".join(re.findall(r"(?s)struct Config {(.*?)}", source))
    values = re.findall(r"(\w+ = .*);", config) + re.findall(r"struct (ScoreMod)\b", source)
    return _facts(compiler, file, target, values)


def _facts_of_triton_build(kernel, struct, element, constants, options, target, wave):
    values = [f"{name} = {x}" for name, x in (*constants.items(), ("ELEMENT", element))]
    return _facts("Triton", kernel.__name__, target, values)


def _facts(compiler, file, target, values):
    built = f"{compiler} builds {file}"
    scope = f"{built} for {target}" if target in TUNED_TARGETS else built
    return [f"{built} for {target}", *(f"{scope} with {value}" for value in values)]


class _WatchedProgram(dict):
    """Notes an instruction when it is first fetched, so later fetches cost nothing more."""

    def __init__(self, kernel, program, facts):
        self.program, self.facts = program, facts
        facts.add(f"the interpreter launches {kernel.name}")

    def __missing__(self, index):
        *_, instruction = self[index] = self.program[index]
        self.facts.add(f"the interpreter executes {instruction.name}")
        return self[index]


class _Tiers:
    """Finds each tier's cases in today's tree, so a change of marks needs no new record."""

    def pytest_collection_finish(self, session):
        from tests import tiers  # After pytest has loaded it as a plugin

        self.cases = {
            tier: {item.nodeid for item in tiers.choose(session.items, tier)}
            for tier in tiers.SEEDS
        }


def main():
    if not RECORD.exists():
        sys.exit("There is no record. Run: scripts/test --full --record-cover")
    record = {x["case"]: x for x in map(json.loads, RECORD.read_text().splitlines())}
    found = _Tiers()
    with redirect_stdout(io.StringIO()) as output:
        status = pytest.main([str(ROOT / "tests"), "--full", "--collect-only", "-qq"], [found])
    if status:
        sys.exit(output.getvalue())
    cover = {}
    for tier, cases in found.cases.items():
        entries = [record[case] for case in cases & record.keys()]
        cover[tier] = {fact for x in entries for fact in x["facts"]}
        counts = (f"{sum(x in fact for fact in cover[tier])} {x}" for x in VERBS)
        minutes = sum(x["seconds"] for x in entries) / 60
        print(f"{tier}: {len(entries)} cases, {minutes:.1f} CPU minutes;", ", ".join(counts))
    cheapest_first = sorted(record.values(), key=lambda x: x["seconds"])
    for fact in (lacking := sorted(cover["full"] - cover["default"])):
        case = next(x["case"] for x in cheapest_first if fact in x["facts"])
        print(f"Only in the full tier, {fact}: {case}")
    if unrecorded := found.cases["full"] - record.keys():
        sys.exit(f"The record lacks {len(unrecorded)} cases, such as {min(unrecorded)}.")
    if lacking:
        sys.exit('Add such a case to the default tier: see "Tiers" in docs/dev/testing.md.')


if __name__ == "__main__":
    main()
