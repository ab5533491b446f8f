"""The installed package in Windows Python. `test_rocm.py` adds a mock of a GPU."""

import json
import pickle

import numpy as np
import pytest

from sparge._runtime.jit import nvrtc
from sparge.bench.check import TOLERANCE, relative_l1
from tests.windows.programs import programs_for
from tests.windows.wine import windows_path

pytestmark = pytest.mark.full("sets up Wine, which takes minutes")
HOST_CALLS = """
import numpy as np, sparge
random = np.random.default_rng(0)
themes = random.standard_normal((3, 1, 2, 11, 64)).repeat(100, 3)
q, k, v = (themes + random.standard_normal(themes.shape)).astype(np.float16)
calls = {
    "dense": dict(is_causal=True, softcap=20.0),
    "MeanSim": dict(blocks=sparge.MeanSim(cdfthreshd=0.9, simthreshd1=0.1)),
    "8 bits": dict(precision="int8_fp8"),
    "score_mod": dict(score_mod=lambda s, b, h, i, j: s - 0.01 * abs(i - j)),
    "varlen": dict(cu_seqlens_q=[0, 300, 1100], cu_seqlens_k=[0, 700, 1100]),
    **{
        f"{kind.__name__} by {by}": dict(blocks=kind(0.3, granularity=by))
        for kind in (sparge.Budget, sparge.Within)
        for by in ("block", "key")
    },
}
results = {name: sparge.attention(q, k, v, **options) for name, options in calls.items()}
"""
RACER = """
import random, warnings
from sparge._runtime.jit.cache import cached_build
warnings.simplefilter("error")
for n in random.choices(range(12), k=300):
    built = bytes([n]) * 200_000, str(n)
    assert cached_build("name", str(n), "cc 1", lambda: built) == built
"""


def test_what_is_installed(wine):
    names = {x.partition("==")[0] for x in wine.run("pip", "list", "--format=freeze").split()}
    assert {"sparge", "cuda-bindings", "nvidia-cuda-nvrtc"} <= names
    assert not names & {"hip-python", "triton"}
    assert wine.python("import sparge; print(ascii(sparge.__file__))").endswith(
        r"\\site-packages\\sparge\\__init__.py'"
    )


@pytest.mark.parametrize(("numpy", "path"), [("2.", ""), ("1.", "oldest")])
def test_the_host_back_end_gives_what_it_gives_on_linux(wine, numpy, path):
    """NumPy 1 has integers of 32 bits there, which must change no choice of blocks or keys."""
    code = HOST_CALLS + "np.savez('results.npz', **results); print(np.__version__)"
    assert wine.python(code, PYTHONPATH=path).startswith(numpy)
    exec(HOST_CALLS, linux := {})
    with np.load(wine.folder / "results.npz") as windows:
        errors = {name: relative_l1(windows[name], x) for name, x in linux["results"].items()}
    assert {name: x for name, x in errors.items() if not x <= TOLERANCE["float16"]} == {}


def test_the_benchmark(wine):
    output = wine.run("sparge-bench", "--seqlen=512", "--check", "--json", "--plot=map.png")
    figures = json.JSONDecoder().raw_decode(output[output.index("{") :])[0]
    assert figures["check"]["passed"]
    assert (wine.folder / "map.png").read_bytes().startswith(b"\x89PNG")


def test_the_doctor_and_its_report(wine):
    assert "passed on the host back end" in wine.run("sparge-doctor", "--report")
    text = (wine.folder / "sparge-report.md").read_text()
    assert "Windows-10" in text and "| Machine | passed |" in text


def test_the_doctor_finds_nvrtc_and_the_cache_but_no_driver(wine):
    output = wine.run("sparge-doctor", "--backend=cuda", status=1)
    assert r"\AppData\Local\sparge, with" in output
    assert "compiler   NVRTC 13." in output and "[]" not in output  # The size of its DLL
    assert "PROBLEM: The NVIDIA driver did not load" in output


def test_letters_that_the_code_page_lacks(wine):
    folder = windows_path(wine.venv / "cache")
    output = wine.run("sparge-doctor", "--backend=cuda", status=1, SPARGE_CACHE_DIR=folder)
    assert r"\u738b\cache, with" in output
    np.savez(wine.venv / "cache.npz", **dict.fromkeys("qkv", np.ones((1, 1, 64, 8), np.float16)))
    assert r"\u738b\cache.npz" in wine.run("sparge-bench", f"--input={folder}.npz")


def test_a_step_of_the_report_that_hangs(wine):
    code = """
from sparge.bench.step import Step, run
print(run(Step("Hang", "timeit 'import time; time.sleep(300)'"), seconds=2))
"""
    assert "(False, 'Ended after 2 s" in wine.python(code)


def test_processes_evict_and_replace_what_the_others_are_reading(wine, tmp_path):
    variables = {"SPARGE_CACHE_DIR": windows_path(tmp_path), "SPARGE_CACHE_MIB": "1"}
    racers = [wine.start("python", "-c", RACER, **variables) for _ in range(3)]
    assert [(x.communicate()[0], x.returncode) for x in racers] == [("", 0)] * 3
    assert {x.suffix for x in tmp_path.iterdir()} == {".bin"}
    # An entry that is open cannot be evicted, and each of the other two may have had one.
    assert sum(x.stat().st_size for x in tmp_path.iterdir()) <= 2**20 + 2 * 200_100


def test_replacing_a_file_that_is_open(wine, tmp_path):
    code = f"""
import pathlib, threading
from sparge._core.files import write_atomically
path = pathlib.Path({windows_path(tmp_path / "file")!r})
path.write_bytes(b"old")
threading.Timer(0.5, path.open().close).start()
write_atomically(path, b"new")
with path.open():
    try:
        write_atomically(path, b"newer")
    except PermissionError as error:
        print(error)
"""
    assert "open in another program" in wine.python(code)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"new"]


@pytest.mark.parametrize("target", ["sm_86", "sm_89", "sm_120", "sm_90a"])
def test_nvrtc_compiles_the_same_kernels_as_on_linux(wine, tmp_path, target):
    programs = programs_for(target)
    assert len(programs) >= 5
    (file := tmp_path / "programs").write_bytes(pickle.dumps(programs))
    code = f"""
import pathlib, pickle
from sparge._runtime.jit import nvrtc
file = pathlib.Path({windows_path(file)!r})
built = [nvrtc.build(x, {target!r}) for x in pickle.loads(file.read_bytes())]
file.write_bytes(pickle.dumps(built))
"""
    wine.python(code)

    def kernels(log):
        return sorted(x for x in log.splitlines() if "Compiling entry function" in x)

    for program, (image, log) in zip(programs, pickle.loads(file.read_bytes()), strict=True):
        assert image.startswith(b"\x7fELF")
        assert kernels(log) == kernels(nvrtc.build(program, target)[1]) != []
