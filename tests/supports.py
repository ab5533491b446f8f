"""Skips a test where no kernel's `supports` accepts its call, as on the Triton back end.

On a GPU that has every feature nothing is skipped, so a refusal there fails the test.
"""

import pytest

import sparge
from sparge._runtime.device import open_device
from sparge._runtime.operands import asked_loop
from sparge._support import missing_features
from tests.inputs import BACKEND, INTERPRETED


def missing_on(device):
    """The features that this torch device lacks, with SPARGE_BACKEND as it is set."""
    if device == "cpu":
        return []
    return missing_features(open_device(BACKEND[device], 0).arch, asked_loop("auto"))


def require_feature(device, feature):
    """For a test of code that warns, and does not raise, without the feature."""
    if feature in missing_on(device):
        pytest.skip(f"no kernel on this GPU supports {feature}")


def granularity_on(device):
    """The one with which the host chooses as this device does by default."""
    return "block" if "single keys" in missing_on(device) else "auto"


def _device_of(item):
    if item.get_closest_marker("gpu"):
        return "cuda"
    given = {item.funcargs.get(name) for name in ("device", "any_gpu")}
    return INTERPRETED if INTERPRETED in given else "cpu"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (Exception, pytest.fail.Exception) as error:
        # `pytest.raises` and `pytest.warns` turn a refusal that they did not expect into a failure.
        refusals = [x for x in (error, error.__context__) if isinstance(x, sparge.UnsupportedError)]
        if refusals and missing_on(_device_of(item)):
            pytest.skip(str(refusals[0]))
        raise
