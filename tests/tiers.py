"""Which cases of each test run: `--quick`, the default, or `--full`. See docs/dev/testing.md.

The default tier takes few cases of each product of `parametrize` lists, but every entry of every
list, and only the first seeds. The interpreter is slow, so it gets only the first two such cases.
The quick tier takes those of the default tier that run on the host.
"""

import math
import zlib
from collections import defaultdict

import pytest

# How many values of a `seed` parameter run: on the host or a GPU, and in the interpreter
SEEDS = {"quick": (4, 0), "default": (12, 6), "full": (None, 24)}
INTERPRETED_CASES = 2  # Of each test, in the default tier
MARKS = [
    "full(reason): only in the full tier",
    "slow: not in the quick tier",
    "quick: in the quick tier, though it runs a kernel",
    "every_entry: in the default tier, the interpreter too takes each entry of each list",
    "one_case: in the default tier, the interpreter runs only one case",
    "every_case(**params): the default tier takes all its cases, or all with these parameters",
]


def full(entries, reason="the default tier has no time for it"):
    """Entries of a `parametrize` list that only the full tier runs."""
    return [pytest.param(x, marks=pytest.mark.full(reason)) for x in entries]


def pytest_addoption(parser):
    for tier, text in ("quick", "run few tests"), ("full", "run every case of every test"):
        parser.addoption(f"--{tier}", action="store_const", const=tier, dest="tier", help=text)


def pytest_configure(config):
    for mark in MARKS:
        config.addinivalue_line("markers", mark)


@pytest.hookimpl(trylast=True)  # After -k and -m, so that the rule covers what they leave
def pytest_collection_modifyitems(config, items):
    kept = choose(items, config.getoption("tier") or "default")
    kept.update(item for item in items if _is_named(item, config))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def choose(items, tier):
    """The set of those `items` that are in the tier."""
    chosen = {item for item in items if _has_early_seed(item, tier)}
    if tier == "full":
        return chosen
    groups = defaultdict(list)
    for item in items:
        if _has_early_seed(item, "default") and not item.get_closest_marker("full"):
            groups[item.nodeid.partition("[")[0], _place(item)].append(item)
    default = set().union(*map(_covering_cases, groups.values()))
    return default if tier == "default" else set(filter(_is_quick, default & chosen))


def _place(item):
    return next((x for x in ("gpu", "interpreted") if item.get_closest_marker(x)), "host")


def _has_early_seed(item, tier):
    seed = item.callspec.params.get("seed") if hasattr(item, "callspec") else None
    limit = SEEDS[tier][_place(item) == "interpreted"]
    return seed is None or limit is None or seed < limit


def _entries(item):
    """Its entry of each `parametrize` list or fixture, and its pair of compiler and target."""
    if not hasattr(item, "callspec"):
        return {None}
    toolchain = tuple(str(item.callspec.params.get(x)) for x in ("compiler", "target"))
    return {toolchain, *enumerate(item.callspec._idlist)}


def _covering_cases(cases):
    """Greedily, until each entry occurs. Ties go by a hash, so tests differ in their choice."""
    entries = {x: _entries(x) for x in sorted(cases, key=lambda x: zlib.crc32(x.name.encode()))}
    chosen = [x for x in cases if _is_required(x)]
    most = _most_cases(cases[0])
    missing = set().union(*entries.values()).difference(*map(entries.get, chosen))
    while missing and len(chosen) < most:
        chosen.append(max(entries, key=lambda x: len(entries[x] & missing)))
        missing -= entries[chosen[-1]]
    return chosen


def _most_cases(item):
    if _place(item) != "interpreted" or item.get_closest_marker("every_entry"):
        return math.inf
    return 1 if item.get_closest_marker("one_case") else INTERPRETED_CASES


def _is_required(item):
    marks = item.iter_markers("every_case")
    return any(all(item.callspec.params[k] == x for k, x in m.kwargs.items()) for m in marks)


def _is_quick(item):
    marks = {mark.name for mark in item.iter_markers()}
    is_light = _place(item) == "host" and "amd_tools" not in item.fixturenames
    return "quick" in marks or (is_light and not marks & {"slow", "long"})


def _is_named(item, config):
    """On the command line, as `file::test` or `file::test[case]`."""
    return any(
        name in (item.name, item.originalname)
        and (config.invocation_params.dir / file).resolve() == item.path.resolve()
        for file, _, name in (argument.partition("::") for argument in config.args)
    )
