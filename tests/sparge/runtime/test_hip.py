"""The HIP runtime, through real hip-python and through the ctypes bindings that Windows uses."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sparge
from sparge._runtime import hip_ctypes
from sparge._runtime.device import open_device
from sparge._runtime.jit import hiprtc
from sparge._runtime.support import SUPPORT, store_values
from tests.inputs import make_qkv
from tests.isa.mock import STREAM
from tests.isa.runtime import INVALID_VALUE

X = np.ones((1, 1, 8, 8), np.float16)
# Before NumPy loads the system's C++ library, which may be too old for conda-forge's build.
LOAD_REAL_RUNTIME = "from hip import hip; hip.hipRuntimeGetVersion()"
CALL = """
import numpy as np, sparge
x = np.ones((1, 1, 8, 8), np.float16)
sparge.attention(x, x, x, backend="hip")
from sparge._runtime import libraries, rocm
print(*libraries.loaded_copies(rocm.RUNTIME))
"""


@pytest.fixture(params=["hip-python", "ctypes"])
def bindings(request, mock_library, monkeypatch):
    if request.param == "ctypes":
        runtime = hip_ctypes.Runtime(lambda: ctypes.CDLL(mock_library))
        monkeypatch.setattr("sparge._runtime.hip.hip", runtime)


def python(code, **variables):
    """Runs it with no HIP runtime loaded at the start."""
    environment = os.environ | {"LD_PRELOAD": "", "LD_LIBRARY_PATH": ""} | variables
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert result.returncode >= 0, "A signal ended it."
    return (result.stderr if result.returncode else result.stdout).decode().splitlines()[-1]


def test_every_launch_goes_to_torchs_current_stream(gfx942, hip_runtime, bindings):
    hip_runtime.compute_units = 1
    rule = sparge.MeanSim(topk=[0.3, 0.6], blkq=64)
    sparge.attention(*make_qkv(gfx942, 200, 64), rule)
    kernels = ["store_values", "pool_blocks", "score_and_select", "schedule_q_blocks"]
    assert [x.kernel for x in hip_runtime.launches] == [*kernels, "attention"]
    assert {x.stream for x in hip_runtime.launches} == {STREAM}


def test_a_gpu_that_is_not_current_is_used_and_then_left(hip_runtime, bindings):
    hip_runtime.hipSetDevice(1)
    assert (sparge.attention(X, X, X, backend="hip") == 1).all()
    assert (hip_runtime.launches[-1].device, hip_runtime.current) == (0, 1)


@pytest.mark.every_entry
@pytest.mark.parametrize(
    "function",
    [
        *("hipRuntimeGetVersion", "hipGetDeviceCount", "hipGetDevicePropertiesR0600"),
        *("hipGetDevice", "hipSetDevice", "hipModuleLoadData", "hipModuleGetFunction"),
        *("hipMalloc", "hipMemcpyHtoDAsync", "hipStreamSynchronize", "hipModuleLaunchKernel"),
        *("hipMemcpyDtoHAsync", "hipFree"),
    ],
)
def test_every_return_code_is_checked(hip_runtime, bindings, monkeypatch, function):
    hip_runtime.hipSetDevice(1)
    monkeypatch.setattr(hip_runtime, function, lambda *_: INVALID_VALUE)
    with pytest.raises(RuntimeError, match="hipErrorInvalidValue while"):
        sparge.attention(X, X, X, backend="hip")
    assert hip_runtime.hipGetLastError() is None  # torch would take it for its own.
    assert hip_runtime.current == 1
    if function == "hipFree":
        hip_runtime.allocations.clear()


def test_running_out_of_memory(hip_runtime, bindings):
    hip_runtime.memory_bytes = 1000
    with pytest.raises(sparge.OutOfMemoryError, match="1,280 bytes on gfx942 interpreter"):
        sparge.attention(X, *[np.ones((1, 1, 80, 8), np.float16)] * 2, backend="hip")


@pytest.mark.parametrize("target", ["gfx1030", "gfx908:sramecc+:xnack-"])
def test_an_unsupported_gpu_is_named_with_those_that_we_support(hip_runtime, target):
    hip_runtime.target = target
    found = rf"{hip_runtime.arch} interpreter \({target.partition(':')[0]}\)"
    with pytest.raises(RuntimeError, match=rf'{found}.*MI200.*RDNA 4.*backend="host"'):
        sparge.blockmap(X, X, backend="hip")


def test_kernels_are_compiled_for_the_gpu_that_is_found(hip_runtime, capsys):
    hip_runtime.target = "gfx1102"
    with pytest.raises(RuntimeError, match="hipErrorInvalidImage while loading"):
        store_values(open_device("hip", 0), 0, [1.0], 0)
    assert "not a code object for gfx942" in capsys.readouterr().err


@pytest.mark.every_entry
@pytest.mark.parametrize(
    ("target", "needed"),
    [
        ("gfx950", "ROCm 7.0 or later"),
        ("gfx1153", "ROCm 7.0 or later"),
        ("gfx1109", "a later ROCm"),
    ],
)
def test_a_target_that_hiprtc_does_not_know(hip_runtime, mock_library, target, needed):
    """In a process of its own, as hipRTC would kill this one."""
    if "libhiprtc.so.6.3" not in hiprtc.identity():
        pytest.skip("needs the hipRTC of ROCm 6.3")
    code = f"from tests.isa.runtime import RUNTIME; RUNTIME.target = {target!r}"
    code += "; from tests.compilers import HIPRTC_SID as x; x.folder /= 'missing'"
    code += CALL.replace("attention(x, ", "blockmap(")  # On RDNA, attention starts with Triton.
    error = python(code, LD_PRELOAD=str(mock_library))
    assert "UnsupportedError" in error
    assert f"cannot compile for {target}, which needs {needed}" in error


def test_a_process_that_may_not_read_its_memory_map(hip_runtime, mock_library):
    code = """
import sys
def forbid(event, arguments):
    if event == "open" and str(arguments[0]).startswith("/proc/"):
        raise PermissionError(arguments[0])
sys.addaudithook(forbid)
"""
    code += CALL + "from sparge._runtime.jit import hiprtc\n"
    code += "print(rocm.runtime_in_use(), hiprtc.identity())"
    assert python(code, LD_PRELOAD=str(mock_library)) == f"{mock_library} {hiprtc.identity()}"


def test_a_token_that_is_too_wide_even_when_contiguous(hip_runtime):
    x = np.broadcast_to(X[0, 0, 0], (1, 2, 2**21 + 1, 8))
    with pytest.raises(ValueError, match=r"A token of q spans 16,777,224.*Split the heads"):
        sparge.attention(x, x, x, layout="BSHD", backend="hip")


def test_a_second_process_finds_the_kernel_in_the_cache(amd_tools, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARGE_CACHE_DIR", str(tmp_path))
    size = len(hiprtc.binary(SUPPORT, "gfx942"))
    assert len(hiprtc.binary(SUPPORT, "gfx90a")) and len(list(tmp_path.iterdir())) == 2
    code = """
from sparge._runtime.jit import hiprtc, rtc
from sparge._runtime.support import SUPPORT
del rtc.Compiler._read  # So that no compile can succeed
print(len(hiprtc.binary(SUPPORT, "gfx942")))
"""
    assert python(code) == str(size)


@pytest.fixture
def torchs_copy(hip_runtime, mock_library, tmp_path):
    """A folder like torch's ROCm wheel, with a HIP runtime of its own."""
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").touch()
    return Path(shutil.copy(mock_library, tmp_path / "torch/lib/libamdhip64.so.6"))


def test_the_runtime_that_is_loaded_is_used_and_no_second(torchs_copy):
    assert python(f"import ctypes; ctypes.CDLL({str(torchs_copy)!r})" + CALL) == str(torchs_copy)


def test_the_runtime_of_a_torch_that_may_be_imported_later_is_used(torchs_copy):
    code = f"import sys; sys.path.insert(0, {str(torchs_copy.parents[2])!r})"
    assert python(code + CALL) == str(torchs_copy)


def test_a_runtime_that_was_upgraded_since_it_was_loaded(torchs_copy):
    code = f"import ctypes, os; ctypes.CDLL({str(torchs_copy)!r}); os.remove({str(torchs_copy)!r})"
    assert python(code + CALL) == str(torchs_copy)


def test_the_compiler_in_torch_is_loaded_as_torch_would(torchs_copy):
    """hipRTC asks for it by a versioned name, which the wheel's file does not have."""
    compiler = shutil.copy(torchs_copy, torchs_copy.with_name("libamd_comgr.so"))
    code = f"import sys; sys.path.insert(0, {str(torchs_copy.parents[2])!r})" + CALL
    assert compiler.as_posix() in python(code + "print(*libraries.loaded_copies('amd_comgr'))")


@pytest.mark.parametrize("hip_python_came_first", [False, True])
def test_of_two_runtimes_only_torchs_will_do(torchs_copy, mock_library, hip_python_came_first):
    code = "from hip import hip; hip.hipGetDevice()\n" * hip_python_came_first
    code += f"import ctypes, sys; sys.path.insert(0, {str(torchs_copy.parents[2])!r})\n"
    code += f"ctypes.CDLL({str(torchs_copy)!r})" + CALL + "print(rocm.runtime_in_use())"
    other = torchs_copy.parents[2] / "another/lib/libamdhip64.so"
    other.parent.mkdir(parents=True)
    shutil.copy(mock_library, other)
    if hip_python_came_first:
        assert "two HIP runtimes" in python(code, ROCM_PATH=str(other.parents[1]))
    else:
        assert python(code, LD_PRELOAD=str(other)) == str(torchs_copy)


@pytest.mark.every_entry
@pytest.mark.parametrize(
    ("before", "variables", "message"),
    [
        ("import sys; sys.modules['hip'] = None", {}, 'its "hip" extra'),
        ("", {"ROCM_PATH": os.devnull}, "set ROCM_PATH"),
        (
            LOAD_REAL_RUNTIME,
            {"HIP_VISIBLE_DEVICES": "-1"},
            "found no AMD GPU (HIP failed with hipErrorNoDevice",
        ),
    ],
    ids=["no hip-python", "no ROCm", "the real runtime and no GPU"],
)
def test_what_is_missing_is_named_with_the_cure(hip_runtime, before, variables, message):
    if "ROCM_PATH" in variables and Path("/opt/rocm").exists():
        pytest.skip("needs a machine without ROCm")
    error = python(before + CALL, **variables)
    assert error.startswith("RuntimeError") and message in error and 'backend="host"' in error
