"""Puts the mock HIP library in the place of a GPU. Run as a module, builds it in a folder."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

from sparge._attention import checks as attention_checks
from sparge._attention import forward as attention_forward
from sparge._attention import inputs, out, problem
from sparge._core import arrays, checks
from sparge._core.files import write_atomically
from sparge._gemm import problem as gemm_problem
from sparge._indexer import problem as indexer_problem
from sparge._mla import problem as mla_problem
from sparge._runtime import operands, session
from sparge._runtime.device import open_device
from sparge._select import forward
from sparge._select.budget import selector
from tests.isa.runtime import RUNTIME

STREAM = 0x57EA0  # What torch is made to call its current stream


def obstacle():
    """Why the mock cannot be this process's only HIP runtime, if so."""
    if any(file.name == "libtorch_hip.so" for file in importlib.metadata.files("torch") or ()):
        return "the mock HIP library cannot share a process with torch's ROCm build"
    return None


def build_library(folder):
    command = ["clang-22", "-shared", "-fPIC", "-nostdlib", "-fuse-ld=lld", "-Wall", "-Werror"]
    command += [Path(__file__).with_name("libamdhip64.c"), "-o", "-"]
    path = Path(folder) / "libamdhip64.so"
    write_atomically(path, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return path


def reset(devices):
    """A fresh runtime. Tests without one see no device, as the library cannot be unloaded."""
    RUNTIME.__init__()
    RUNTIME.devices = devices
    open_device.cache_clear()
    for module in (problem, gemm_problem, indexer_problem, mla_problem):
        module._describe.cache_clear()


class _LendingSession(session.TorchSession):
    """The session for GPU tensors. Each tensor that it passes on is device memory meanwhile."""

    def __init__(self, backend, place, index, stream):
        super().__init__(backend, type(place)("cpu", 0), 0, stream)
        self._handles = []

    def __exit__(self, *exception):
        for handle in self._handles:
            RUNTIME.memory.remove(handle)
        super().__exit__(*exception)

    def empty(self, shape, dtype):
        tensor = super().empty(shape, dtype)
        tensor.untyped_storage().fill_(0xFF)  # NaN, or -1
        return self._lend(tensor)

    scratch = session.Session.scratch

    def address_of(self, x):
        return super().address_of(self._lend(x.contiguous()))

    def operands(self, problem, arrays):
        return super().operands(problem, [self._lend(x) for x in arrays])

    def written(self, out):
        return super().written(self._lend(out))

    def _lend(self, x):
        last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        self._handles.append(RUNTIME.memory.add(x, x.data_ptr(), (last + 1) * x.element_size()))
        return x


def _lending_out(opened, problem, arrays, args, *results):
    """Kernels also write to the caller's `out`, which no session has passed on."""
    if problem.out_strides:
        opened._lend(args.out)
    return inputs.send_inputs(opened, problem, arrays, args, *results)


def treat_cpu_tensors_as_gpu_tensors(monkeypatch):
    """They then take the path of a ROCm tensor: read in place, with any strides, on a stream."""

    def is_gpu(place):
        return place is not None

    def native_backend(place):
        return "hip" if is_gpu(place) else arrays.native_backend(place)

    for module in (operands, checks, out, session):
        monkeypatch.setattr(module, "is_gpu", is_gpu)
    for module in (attention_checks, checks, forward, operands, selector):
        monkeypatch.setattr(module, "native_backend", native_backend)
    monkeypatch.setattr(session, "TorchSession", _LendingSession)
    monkeypatch.setattr(attention_forward, "send_inputs", _lending_out)
    monkeypatch.setattr("torch._C._cuda_getCurrentRawStream", lambda index: STREAM, raising=False)


if __name__ == "__main__":
    if obstacle():
        sys.exit(f"Set PYTHON and SPARGE_VENV to an environment without it: {obstacle()}.")
    build_library(sys.argv[1])
