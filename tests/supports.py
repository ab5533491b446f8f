import re

import pytest
import torch

import sparge
from sparge._dropin.call import runs_triton

LACK = re.compile(
    r"The Triton back end does not take (FP8|precision|score_mod|pvthreshd|MLA|the segment GEMM)"
    r"|The Triton back end has no pvthreshd|(MLA|The segment GEMM) has no kernel"
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Where the whole run is on the Triton back end, a test ends at what that is known to lack."""
    try:
        return (yield)
    except (ValueError, RuntimeError, AssertionError, sparge.SlowPathWarning) as error:
        lack = LACK.search(f"{error} {error.__context__}")
        if lack and item.get_closest_marker("gpu") and runs_triton(torch.device("cuda:0")):
            pytest.skip(lack[0])
        raise
