"""Has a Hopper GPU run the PTX of an older NVIDIA target, which its driver translates."""

from dataclasses import replace

from sparge._runtime import cuda
from sparge._runtime.arch import arch_of
from sparge._runtime.jit import nvrtc, triton


def pose_as(target):
    open_device, flags, build = cuda.CudaDevice.__init__, nvrtc._flags, triton.build

    def open_older(device, index):
        open_device(device, index)
        device.target, device.arch = target, arch_of(target)

    def build_ptx(*arguments):
        code, made = build(*arguments)
        return replace(code, image=made.asm["ptx"].encode() + b"\0"), made

    cuda.CudaDevice.__init__, triton.build = open_older, build_ptx
    nvrtc._flags = lambda program, target: flags(program, target.replace("sm", "compute"))
    nvrtc._NVRTC = replace(nvrtc._NVRTC, product="PTX")
