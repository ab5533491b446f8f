"""Optimizes the LLVM IR on standard input and writes an object file, with any build of libLLVM.

The arguments are the library, the GPU and LLVM's options. Each build needs a process of its own.
"""

import ctypes
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p

TRIPLE = b"amdgcn-amd-amdhsa"
AGGRESSIVE, POSITION_INDEPENDENT, OBJECT_FILE = 3, 2, 1


def compile_ir(llvm, text, gpu, options):
    def get(name, *arguments):
        function = getattr(llvm, f"LLVM{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def check(failed):
        if failed:
            sys.exit(message.value.decode())

    for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter", "AsmParser"):
        get(f"InitializeAMDGPU{part}")
    get("ParseCommandLineOptions", len(options), (c_char_p * len(options))(*options), None)
    message, module, target, result = c_char_p(), c_void_p(), c_void_p(), c_void_p()
    source = get("CreateMemoryBufferWithMemoryRangeCopy", text, c_size_t(len(text)), b"main")
    check(llvm.LLVMParseIRInContext(get("ContextCreate"), source, byref(module), byref(message)))
    check(llvm.LLVMGetTargetFromTriple(TRIPLE, byref(target), byref(message)))
    machine = get(
        "CreateTargetMachine", target, TRIPLE, gpu, b"", AGGRESSIVE, POSITION_INDEPENDENT, 0
    )
    get("SetModuleDataLayout", module, get("CreateTargetDataLayout", machine))
    passes = get("CreatePassBuilderOptions")
    if error := get("RunPasses", module, b"default<O3>", machine, passes):
        sys.exit(ctypes.string_at(get("GetErrorMessage", error)).decode())
    emit = llvm.LLVMTargetMachineEmitToMemoryBuffer
    check(emit(machine, module, OBJECT_FILE, byref(message), byref(result)))
    return ctypes.string_at(get("GetBufferStart", result), get("GetBufferSize", result).value)


if __name__ == "__main__":
    library, gpu, *options = sys.argv[1:]
    options = [x.encode() for x in ("llvm", *options)]
    image = compile_ir(ctypes.CDLL(library), sys.stdin.buffer.read(), gpu.encode(), options)
    sys.stdout.buffer.write(image)
