"""What the CUDA device decides without a GPU."""

import pytest

from sparge._runtime import cuda
from sparge._runtime.jit.source import Prebuilt
from sparge._runtime.support import SUPPORT


def device_for(target):
    device = object.__new__(cuda.CudaDevice)
    device.target = target
    return device


def test_too_large_a_grid_is_refused_before_anything_is_loaded():
    with pytest.raises(RuntimeError, match="2,147,483,648 workgroups of encode_lut"):
        device_for("sm_90a").bind(SUPPORT, "encode_lut", None, 2**31, 32)


@pytest.mark.parametrize(
    ("target", "program", "driver", "expected"),
    [
        ("sm_90a", SUPPORT, 12030, True),
        ("sm_90a", SUPPORT, 12020, False),
        ("sm_89", SUPPORT, 13000, False),
        ("sm_90a", Prebuilt("Triton's attention", b"", ()), 13000, False),
    ],
)
def test_only_kernels_that_wait_start_early(monkeypatch, target, program, driver, expected):
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    assert device_for(target)._starts_early(program) == expected
