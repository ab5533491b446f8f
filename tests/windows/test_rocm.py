"""Finding and calling ROCm's DLLs in Windows Python. They are mocks, with the real ones' names."""

import pickle
import shutil
import subprocess

import numpy as np
import pytest

import sparge
from sparge._runtime.jit import hiprtc
from tests.isa.code_object import read_kernels
from tests.windows.wine import ROOT, windows_path

pytestmark = pytest.mark.full("sets up Wine, which takes minutes")
RUNTIME, COMPILER, COMGR = "amdhip64_7.dll", "hiprtc0701.dll", "amd_comgr0701.dll"
ROCM_SDK = """
import pathlib
def find_libraries(name):
    return sorted(pathlib.Path(__file__).parents[1].glob(f"_rocm_sdk_core/bin/{name}*.dll"))
"""
FIND = """
from sparge._runtime import hip, libraries
from sparge._runtime.jit import hiprtc
hip.load_runtime(), hiprtc.identity()
for name in "amdhip64", "hiprtc", "amd_comgr":
    print(*libraries.loaded_copies(name))
"""


@pytest.fixture(scope="session")
def dlls(wine, amd_tools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dlls")
    clang = "clang-22 -target x86_64-pc-windows-msvc -shared -nostdlib -fuse-ld=lld -Wl,-noentry"
    python = wine.folder / "python/libs/python3.lib"
    for name, source in (RUNTIME, "isa/libamdhip64.c"), (COMPILER, "windows/compiler.c"):
        command = [*clang.split(), ROOT / "tests" / source, python, "-o", folder / name]
        subprocess.run(command, check=True)
    shutil.copy(folder / COMPILER, folder / COMGR)
    (folder / "hiprtc-builtins0701.dll").touch()  # It must not be taken for hipRTC.
    return folder


@pytest.fixture
def driver(wine, dlls):
    """AMD's driver has a runtime and a comgr of its own."""
    files = [shutil.copy(dlls / name, wine.system32 / name) for name in (RUNTIME, COMGR)]
    yield
    for file in files:
        file.unlink()


@pytest.fixture
def variables(tmp_path):
    """`tmp_path` is on Python's path, with the mock runtime's Python half."""
    shutil.copytree(ROOT / "tests/isa", tmp_path / "tests/isa")
    for file in tmp_path.glob("tests/isa/*.py"):
        file.write_text(file.read_text().replace("libm.so.6", "ucrtbase"))
    # The other compilers are for Linux.
    (tmp_path / "tests/compilers.py").write_text("def lend_newer_hiprtc(): pass")
    return {"PYTHONPATH": windows_path(tmp_path)}


@pytest.fixture
def sdk(dlls, driver, variables, tmp_path):
    shutil.copytree(dlls, tmp_path / "sdk/bin")
    return variables | {"HIP_PATH": windows_path(tmp_path / "sdk")}


@pytest.mark.parametrize(
    ("package", "folder"),
    [(None, "sdk/bin"), ("rocm_sdk", "_rocm_sdk_core/bin"), ("torch", "torch/lib/rocm/bin")],
)
def test_torchs_come_before_the_sdks_and_the_drivers(wine, dlls, sdk, tmp_path, package, folder):
    if package:
        shutil.copytree(dlls, tmp_path / folder)
        (tmp_path / package).mkdir(exist_ok=True)
        (tmp_path / package / "__init__.py").write_text(ROCM_SDK * (package == "rocm_sdk"))
    expected = [windows_path(tmp_path / folder / name) for name in (RUNTIME, COMPILER, COMGR)]
    assert wine.python(FIND, **sdk).splitlines() == expected


def test_a_runtime_that_is_loaded_is_used_and_no_second(wine, dlls, sdk):
    code = f"import ctypes; ctypes.CDLL({windows_path(dlls / RUNTIME)!r})"
    assert wine.python(code + FIND, **sdk).splitlines()[0] == windows_path(dlls / RUNTIME)


def test_without_rocm_the_doctor_names_the_cure(wine):
    output = wine.run("sparge-doctor", "--backend=hip", status=1)
    assert "no amdhip64*.dll is in" in output and "torch's ROCm build" in output


def test_the_driver_alone_has_no_compiler(wine, driver, variables):
    output = wine.run("sparge-doctor", status=1, **variables)
    assert "ROCm       HIP 6.3 from C:" in output
    assert "PROBLEM: The HIP back end needs hipRTC" in output
    assert "gfx942 interpreter (gfx942), with 304 compute units" in output


def test_nvidias_driver_comes_first(wine, driver):
    (nvcuda := wine.system32 / "nvcuda.dll").touch()
    try:
        code = "from sparge._runtime.device import present_backend as f; print(f(None))"
        assert wine.python(code) == "cuda"
    finally:
        nvcuda.unlink()


def test_attention_and_its_first_use_check(wine, sdk, hip_runtime, monkeypatch, tmp_path):
    """Linux compiles and disassembles. Windows Python does all else, and interprets the kernels."""
    images, binary = {}, hiprtc.binary
    monkeypatch.setattr(hiprtc, "binary", lambda x, to: images.setdefault(x, binary(x, to)))
    qkv = np.random.default_rng(0).standard_normal((3, 1, 1, 100, 64)).astype(np.float16)
    expected = sparge.attention(*qkv, backend="hip")
    kernels = {image: read_kernels(image) for image in images.values()}
    (file := tmp_path / "data").write_bytes(pickle.dumps((images, kernels, qkv.tolist())))
    code = f"""
import pathlib, pickle, numpy as np, sparge
from sparge._runtime.jit import hiprtc
from tests.isa import runtime
images, kernels, qkv = pickle.loads(pathlib.Path({windows_path(file)!r}).read_bytes())
hiprtc.binary = lambda program, target: hiprtc.check_target(target) or images[program]
runtime.read_kernels = kernels.get
np.save("out.npy", sparge.attention(*np.array(qkv, np.float16), backend="hip"))
print(*[launch.kernel for launch in runtime.RUNTIME.launches])
"""
    assert wine.python(code, **sdk) == "attention attention"
    np.testing.assert_allclose(np.load(wine.folder / "out.npy"), expected, rtol=2**-10, atol=2**-14)
