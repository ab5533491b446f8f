"""Runs gfx942 kernels, one wave at a time.

It raises `Fault` on an unknown instruction, an access out of bounds, a read of LDS that nothing
wrote, and a missing wait or barrier. It knows nothing of time, and so nothing of the hazards that
need `s_nop`, nor of races through global memory.
"""

from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from tests.isa import matrix, narrow, transfers, vector  # noqa: F401  They fill DECODERS.
from tests.isa.code_object import EXEC, FIRST_VECTOR, Fault, parse_text
from tests.isa.dpp import decode_dpp
from tests.isa.memory import Lds
from tests.isa.operands import signed
from tests.isa.scalar import BRANCHES
from tests.isa.wave import DECODERS, LANES, Step, Wave

LDS_BYTES = 64 * 1024
MAX_STEPS = 5_000_000  # Of a wave. Past this it counts as hung.
# What a launch here provides. The hardware would set up others differently.
REQUIRED = {
    "private_segment_fixed_size": 0,
    "float_round_mode_32": 0,
    "float_denorm_mode_32": 3,
    "float_denorm_mode_16_64": 3,
    "fp16_overflow": 0,
    "dx10_clamp": 1,
    "user_sgpr_dispatch_ptr": 0,
    "user_sgpr_queue_ptr": 0,
    "user_sgpr_kernarg_segment_ptr": 1,
    "user_sgpr_dispatch_id": 0,
    "user_sgpr_private_segment_size": 0,
}


def launch(kernel, memory, arguments, groups, threads, shared=0, tracing=False):
    """`arguments` is the kernel's argument segment. With `tracing`, returns each wave's steps."""
    lds_bytes = kernel.descriptor["group_segment_fixed_size"] + shared
    if not 0 < threads <= kernel.notes[".max_flat_workgroup_size"] or lds_bytes > LDS_BYTES:
        raise Fault(f"{kernel.name} cannot have {threads} threads and {lds_bytes} bytes of LDS")
    if len(arguments) != kernel.descriptor["kernarg_size"]:
        raise Fault(f"{kernel.name} takes {kernel.descriptor['kernarg_size']} bytes of arguments")
    program = decode(kernel)
    segment = np.frombuffer(bytearray(arguments + b"\xff" * (-len(arguments) % 16)), np.uint8)
    handle, traces = memory.add_array(segment), []
    try:
        with np.errstate(all="ignore"):
            for group in reversed(range(groups)):  # Nothing may depend on their order.
                lds = Lds(lds_bytes)
                waves = [Wave(memory, lds, tracing) for _ in range(0, threads, LANES)]
                for index, wave in enumerate(waves):
                    _prepare(wave, kernel, segment.ctypes.data, group, index * LANES, threads)
                _run_group(kernel, program, waves, lds, group)
                traces[:0] = [wave.trace for wave in waves if tracing]
    finally:
        memory.remove(handle)
    return traces


@lru_cache(maxsize=256)
def decode(kernel):
    """For each instruction: what runs it, or None for a barrier; its registers; and itself."""
    for key, value in REQUIRED.items():
        if kernel.descriptor[key] != value:
            raise Fault(f"{kernel.name} has an unknown setting: {key} is not {value}")
    index_of = {x.address: index for index, x in enumerate(kernel.instructions)}
    program = []
    for instruction in kernel.instructions:
        with _blaming(lambda x=instruction: f"{kernel.name}: `{x.text}`"):
            registers = 0
            for operand in instruction.operands:
                registers |= operand.mask
            program.append((_decode(instruction, index_of), registers, instruction))
    return program


def _decode(instruction, index_of):
    name = instruction.name
    if name == "s_barrier":
        return None
    if name == "s_endpgm":
        return lambda w: setattr(w, "next", None)
    if name in BRANCHES:
        distance = 4 + 4 * signed(instruction.operands[0].constant, 16)
        target, taken = index_of[instruction.address + distance], BRANCHES[name]
        return lambda w: taken(w) and setattr(w, "next", target)
    return _decode_text(instruction.text)


@lru_cache(maxsize=2**17)
def _decode_text(text):
    """Kernels share most of their instructions."""
    name, operands, modifiers = parse_text(text)
    modifiers = dict(modifiers)
    if name.endswith("_dpp"):
        execute = decode_dpp(name.removesuffix("_dpp"), operands, modifiers)
    elif name in DECODERS:
        execute = DECODERS[name](operands, modifiers)
    else:
        raise Fault("unknown opcode")
    if modifiers:
        raise Fault(f"unknown modifier {', '.join(modifiers)}")
    return execute


def _prepare(wave, kernel, arguments, group, first_thread, threads):
    """Preloaded arguments are left to the entry code, which loads them for older firmware."""
    wave.set(EXEC, 2, 2 ** min(threads - first_thread, LANES) - 1)
    wave.set(0, 2, arguments)
    first = 2 + kernel.descriptor.get("user_sgpr_kernarg_preload_length", 0)
    ids = zip((group, 0, 0), "xyz", strict=True)
    ids = [x for x, axis in ids if kernel.descriptor[f"system_sgpr_workgroup_id_{axis}"]]
    wave.s[first : first + len(ids)] = ids
    wave.v[0] = first_thread + np.arange(LANES)


def _run_group(kernel, program, waves, lds, group):
    def place():
        text = kernel.instructions[wave.next - 1].text
        return f"{kernel.name}, workgroup {group}, wave {waves.index(wave)}: `{text}`"

    with _blaming(place):
        while running := [wave for wave in waves if wave.next is not None]:
            for wave in running:
                _run_to_barrier(program, wave)
                lds.switch_wave()
            lds.pass_barrier()


def _run_to_barrier(program, w):
    while w.next is not None:
        execute, registers, instruction = program[w.next]
        w.next += 1
        w.steps += 1
        if w.trace is not None:
            w.trace.append(Step(instruction))
        if registers & w.unready:
            _check_ready(w, instruction)
        if w.steps > MAX_STEPS:
            raise Fault("the wave seems to hang")
        if execute is None:
            return w.arrive_at_barrier()
        execute(w)


def _check_ready(w, instruction):
    """A load may aim at the registers of an earlier one in its queue, since they land in order."""
    name, (first, *others) = instruction.name, instruction.operands
    queue = "lds" if name.startswith("ds_read") else "memory" if "_load_" in name else None
    if not first.mask >> FIRST_VECTOR:
        queue = None
    clashes = [first.mask & mask for key, mask in w.in_flight.items() if key != queue]
    if any(clashes) or any(x.mask & w.unready for x in others):
        raise Fault("missing wait: a load into one of these registers may still be on its way")


@contextmanager
def _blaming(place):
    try:
        yield
    except Fault as fault:
        raise Fault(f"{place()}: {fault}") from None
