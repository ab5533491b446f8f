"""What the mock HIP library does: it keeps device memory, and launches into the interpreter."""

import ctypes
import struct
import sys
import threading
from collections import deque
from dataclasses import dataclass

import numpy as np

from tests.compilers import lend_newer_hiprtc
from tests.isa.code_object import Fault, read_kernels, target_of
from tests.isa.interpreter import launch
from tests.isa.memory import Memory
from tests.isa.targets import chosen_target

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONFIGURATION, NO_DEVICE, INVALID_DEVICE = 1, 2, 9, 100, 101
INVALID_IMAGE, NOT_FOUND, LAUNCH_FAILURE = 200, 500, 719
# Offsets in hipDeviceProp_tR0600
NAME, MULTIPROCESSOR_COUNT, GCN_ARCH_NAME = 0, 388, 1160


@dataclass
class Launch:
    kernel: str
    device: int
    stream: int
    traces: list
    notes: dict
    dynamic_lds_bytes: int


def _store(address, kind, value):
    kind.from_address(address).value = value


def _gather_arguments(kernel, parameters):
    """As HIP does: one pointer for each argument that the kernel's notes list."""
    segment = bytearray(kernel.descriptor["kernarg_size"])
    own = [x for x in kernel.notes[".args"] if not x[".value_kind"].startswith("hidden")]
    for note, address in zip(
        own, (ctypes.c_uint64 * len(own)).from_address(parameters), strict=True
    ):
        start, size = note[".offset"], note[".size"]
        segment[start : start + size] = ctypes.string_at(address, size)
    return bytes(segment)


class Runtime:
    """Methods are named after HIP's functions, and return an error code or None.

    Launches finish before they return, whatever their stream.
    """

    def __init__(self):
        gpu = chosen_target()
        self.devices, self.target, self.compute_units = 2, gpu.name + gpu.features, gpu.processors
        self.memory_bytes = 2**32
        self.tracing = False
        self.memory = Memory()
        self.allocations = {}
        self.streams = {}  # The flags of each
        self.launches = deque(maxlen=100)
        self.thread = threading.local()  # Its current device and last error
        self._handles = [None]  # Of modules and functions, each with the device that it is for

    @property
    def current(self):
        return getattr(self.thread, "device", 0)

    @property
    def arch(self):
        return self.target.partition(":")[0]

    @property
    def capture_mode(self):
        return getattr(self.thread, "capture_mode", 0)

    def hipRuntimeGetVersion(self, to):
        _store(to, ctypes.c_int, 60300000)

    def hipGetLastError(self):
        return self.thread.__dict__.pop("error", None)

    def hipGetDeviceCount(self, to):
        _store(to, ctypes.c_int, self.devices)
        return None if self.devices else NO_DEVICE

    def hipGetDevicePropertiesR0600(self, to, device):
        if not 0 <= device < self.devices:
            return INVALID_DEVICE
        _store(to + NAME, ctypes.c_char * 256, f"{self.arch} interpreter".encode())
        _store(to + MULTIPROCESSOR_COUNT, ctypes.c_int, self.compute_units)
        _store(to + GCN_ARCH_NAME, ctypes.c_char * 256, self.target.encode())

    def hipGetDevice(self, to):
        _store(to, ctypes.c_int, self.current)

    def hipSetDevice(self, device):
        if not 0 <= device < self.devices:
            return INVALID_DEVICE
        self.thread.device = device

    def hipMalloc(self, to, size):
        if size > self.memory_bytes:
            return OUT_OF_MEMORY
        array = np.full(size, 0xFF, np.uint8)  # NaN, or -1
        self.allocations[array.ctypes.data] = self.memory.add_array(array)
        _store(to, ctypes.c_uint64, array.ctypes.data)

    def hipFree(self, address):
        if address not in self.allocations:
            return INVALID_VALUE
        self.memory.remove(self.allocations.pop(address))

    def hipMemcpyHtoDAsync(self, to, source, size, stream):
        ctypes.memmove(self.memory.span(to, to + size).ctypes.data, source, size)

    def hipMemcpyDtoHAsync(self, to, source, size, stream):
        ctypes.memmove(to, self.memory.span(source, source + size).ctypes.data, size)

    def hipStreamCreateWithFlags(self, to, flags):
        self._hand_out(to, "a stream")
        self.streams[len(self._handles) - 1] = flags

    def hipStreamSynchronize(self, stream):
        return INVALID_VALUE if stream and stream not in self.streams else None

    def hipStreamDestroy(self, stream):
        return INVALID_VALUE if self.streams.pop(stream, None) is None else None

    def hipThreadExchangeStreamCaptureMode(self, address):
        mode = ctypes.c_int.from_address(address)
        mode.value, self.thread.capture_mode = self.capture_mode, mode.value

    def hipModuleLoadData(self, to, image):
        # The section headers end the file.
        first, size, count = struct.unpack("<40xQ10xHH", ctypes.string_at(image, 62))
        image = ctypes.string_at(image, first + size * count)
        if (target := target_of(image)) and target.name != self.arch:
            raise Fault(f"this code object is for {target.name}")
        self._hand_out(to, read_kernels(image))

    def hipModuleGetFunction(self, to, module, name):
        kernels, device = self._handles[module]
        if device != self.current:
            return INVALID_DEVICE
        if name not in kernels:
            return NOT_FOUND
        self._hand_out(to, kernels[name])

    def hipModuleLaunchKernel(self, function, grid, block, shared, stream, parameters, extra):
        kernel, device = self._handles[function]
        if device != self.current:
            return INVALID_DEVICE
        if grid[1:] + block[1:] != (1,) * 4 or not 0 < grid[0] * block[0] < 2**32:
            return INVALID_CONFIGURATION
        if extra or not parameters:
            return INVALID_VALUE
        arguments = _gather_arguments(kernel, parameters)
        traces = launch(kernel, self.memory, arguments, grid[0], block[0], shared, self.tracing)
        self.launches.append(Launch(kernel.name, device, stream, traces, kernel.notes, shared))

    def _hand_out(self, to, item):
        self._handles.append((item, self.current))
        _store(to, ctypes.c_uint64, len(self._handles) - 1)


RUNTIME = Runtime()
lend_newer_hiprtc()
_FAULTS = {"hipModuleLoadData": INVALID_IMAGE, "hipModuleLaunchKernel": LAUNCH_FAILURE}
_one_at_a_time = threading.Lock()


def call(name, *arguments):
    try:
        with _one_at_a_time:
            status = getattr(RUNTIME, name)(*arguments)
    except Fault as fault:
        print(f"{RUNTIME.arch} interpreter: {fault}", file=sys.stderr)
        status = _FAULTS.get(name, INVALID_VALUE)
    if status and name != "hipGetLastError":
        RUNTIME.thread.error = status
    return status or 0
