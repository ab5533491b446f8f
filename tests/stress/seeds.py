"""Which random cases run, and how one is judged and reported.

A seed decides all of a case. Its remainder names the variant, which is all that is compiled in.
A test runs cases of one variant. Each variant's first test comes before any second, so that one
process compiles it and the others find it in the cache.

    SPARGE_STRESS_CASES     about how many cases run on each device, of all operations together
    SPARGE_STRESS_VARIANTS  the most variants of one test
    SPARGE_STRESS_SEEDS     only these seeds, with commas between them
"""

import math
import os
import random
import traceback
from collections import defaultdict

import pytest
import torch

from tests.isa.targets import chosen_target
from tests.stress.errors import CaseErrors

CASES = int(os.environ.get("SPARGE_STRESS_CASES") or 0)
MOST_VARIANTS = int(os.environ.get("SPARGE_STRESS_VARIANTS") or 60)
SEEDS = [int(x) for x in os.environ.get("SPARGE_STRESS_SEEDS", "").split(",") if x]
USUAL_CASES = {"cpu": 100, "gpu": 100, chosen_target().name: 12}
FEWEST_IN_VARIANT, MOST_IN_TEST, MOST_DRAWS, MOST_REPORTS = 3, 45, 16, 3


def over_seeds(share, variants):
    """Gives a test its `device` and `seeds`: this share of all cases, in so many variants."""
    params = []
    for device, usual in USUAL_CASES.items():
        count = math.ceil(share * (CASES or usual))
        used = min(variants, MOST_VARIANTS, math.ceil(count / FEWEST_IN_VARIANT))
        seeds = SEEDS or [i % used + i // used * variants for i in range(count)]
        tests = defaultdict(list)
        for seed in seeds:
            lap, variant = divmod(seed, variants)
            tests[lap // MOST_IN_TEST, variant].append(seed)
        for (part, variant), own in sorted(tests.items()):
            name = f"{device}-{variant}" + f"-{part}" * bool(part)
            params.append(pytest.param(device, own, id=name))
    return pytest.mark.parametrize(("device", "seeds"), params, indirect=["device"])


class Case:
    """`rng` draws the shapes and options, and `data_seed` the tensors' values."""

    def __init__(self, device, seed, draw=0, errors_of=None):
        self.device, self.seed, self.rng = device, seed, random.Random(seed)
        self.data_seed, self.arguments = seed * MOST_DRAWS + draw, {}
        self.errors_of = errors_of or defaultdict(CaseErrors)  # Each result's, over all draws
        self.errors = self.errors_of["out"]

    def note(self, **arguments):
        """For the report of a failure. Describe a tensor only then, since that waits for a GPU."""
        self.arguments |= arguments

    def report(self):
        lines = [f"    {name} = {_describe(x)}" for name, x in self.arguments.items()]
        return "\n".join([f"SPARGE_STRESS_SEEDS={self.seed}", *lines])


def _describe(x):
    if hasattr(x, "block_map"):
        return f"{type(x).__name__} of {list(x.block_map.shape)}, {x.blkq} x {x.blkk}"
    if not isinstance(x, torch.Tensor):
        return " ".join(repr(x).split())[:400]
    if x.ndim < 2 and x.is_cpu:
        return f"{x.dtype} {x.tolist()[:12]}"
    return f"{x.dtype} {list(x.shape)}, strides {x.stride()} from {x.storage_offset()}"


def _failure(check, device, seed):
    """The tolerance compares two samples of rounding errors, and among a few elements chance alone
    can break it. Then the case runs on more values, and is judged on all, the first ones included.
    """
    errors_of = None
    for draw in range(MOST_DRAWS):
        case = Case(device, seed, draw, errors_of)
        errors_of = case.errors_of
        try:
            check(case)
        except AssertionError:
            return f"{case.report()}\n{traceback.format_exc(limit=-3)}"
        except Exception as error:  # A GPU's context may be lost, so no more cases run.
            raise AssertionError(case.report()) from error
        if not (large := [f"{name}: {x}" for name, x in errors_of.items() if not x.are_small]):
            return None
    return "\n".join([case.report(), *large])


def assert_cases(check, device, seeds):
    failures = {seed: text for seed in seeds if (text := _failure(check, device, seed))}
    if failures:
        reports = "\n\n".join([*failures.values()][:MOST_REPORTS])
        pytest.fail(f"Seeds {[*failures]} of {len(seeds)} failed.\n{reports}", pytrace=False)
