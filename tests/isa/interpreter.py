"""Runs kernels for the GPUs of targets.py, one wave at a time.

It raises `Fault` on an unknown instruction, an access out of bounds, a read of LDS that nothing
wrote, and a missing wait or barrier. It knows nothing of time, and so nothing of the hazards that
need `s_nop`, nor of races through global memory.
"""

from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from tests.isa import dot, matrix, scalar_float, waits  # noqa: F401  They add decoders.
from tests.isa.code_object import EXEC, TTMP, Fault, parse_text
from tests.isa.dpp import decode_dpp
from tests.isa.load_to_lds import decode_load_to_lds, is_load_to_lds
from tests.isa.memory import Arguments, Lds
from tests.isa.mnemonics import decoder_of
from tests.isa.operands import signed
from tests.isa.scalar import BRANCHES
from tests.isa.vopd import decode_vopd
from tests.isa.wave import LANE, Step, Wave

MAX_STEPS = 5_000_000  # Of a wave. Past this it counts as hung.
# These may come before the address of the arguments. They hold garbage, so using one is a fault.
UNSET_SGPRS = ("private_segment_buffer", 4), ("dispatch_ptr", 2), ("queue_ptr", 2)
# What a launch here provides. The hardware would set up others differently.
REQUIRED = {
    "float_round_mode_32": 0,
    "float_round_mode_16_64": 0,
    "float_denorm_mode_32": 3,
    "float_denorm_mode_16_64": 3,
    "fp16_overflow": 0,
    "uses_dynamic_stack": 0,
    "system_sgpr_workgroup_info": 0,
    "user_sgpr_kernarg_segment_ptr": 1,
}


def launch(kernel, memory, arguments, groups, threads, shared=0, tracing=False):
    """`arguments` is the kernel's argument segment. With `tracing`, returns each wave's steps."""
    lds_bytes = kernel.descriptor["group_segment_fixed_size"] + shared
    most_threads, most_bytes = kernel.notes[".max_flat_workgroup_size"], kernel.target.lds_kib << 10
    if not 0 < threads <= most_threads or lds_bytes > most_bytes:
        raise Fault(f"{kernel.name} cannot have {threads} threads and {lds_bytes} bytes of LDS")
    if len(arguments) != kernel.descriptor["kernarg_size"]:
        raise Fault(f"{kernel.name} takes {kernel.descriptor['kernarg_size']} bytes of arguments")
    program, target = decode(kernel), kernel.target
    segment = np.frombuffer(bytearray(arguments + b"\xff" * (-len(arguments) % 16)), np.uint8)
    handle, traces = memory.add_array(segment.view(Arguments)), []
    try:
        with np.errstate(all="ignore"):
            for group in reversed(range(groups)):  # Nothing may depend on their order.
                # On RDNA, Triton may have two waves compute and store the same rows.
                lds = Lds(lds_bytes, allows_equal_writes=target.is_rdna)
                waves = [Wave(target, memory, lds, tracing) for _ in range(0, threads, target.wave)]
                for index, wave in enumerate(waves):
                    _prepare(wave, kernel, segment.ctypes.data, group, index, threads)
                _run_group(kernel, program, waves, lds, group)
                traces[:0] = [wave.trace for wave in waves if tracing]
    finally:
        memory.remove(handle)
    return traces


@lru_cache(maxsize=256)
def decode(kernel):
    """For each instruction: what runs it, or None for a barrier; its registers; and itself."""
    for key, value in required_settings(kernel.target).items():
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


def required_settings(target):
    """GFX12 has no bit for DX10_CLAMP, and behaves as if it were set."""
    own = {"wavefront_size32": int(target.wave == 32), "dx10_clamp": int(target.generation < 12)}
    return REQUIRED | own


def _decode(instruction, index_of):
    name = instruction.name
    if name in ("s_barrier", "s_barrier_wait"):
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
    if name == "v_dual":
        execute = decode_vopd(text)
    elif "lds" in modifiers or "_load_lds_" in name:
        execute = decode_load_to_lds(name, operands, modifiers)
    elif name.endswith("_dpp"):
        execute = decode_dpp(name.removesuffix("_dpp"), operands, modifiers)
    else:
        execute = decoder_of(name)(operands, modifiers)
    if modifiers:
        raise Fault(f"unknown modifier {', '.join(modifiers)}")
    return execute


def _prepare(wave, kernel, arguments, group, index, threads):
    """Preloaded arguments are left to the entry code, which loads them for older firmware."""
    first_thread = index * wave.size
    wave.set(EXEC, 2, 2 ** min(threads - first_thread, wave.size) - 1)
    wave.set(sum(n * kernel.descriptor[f"user_sgpr_{x}"] for x, n in UNSET_SGPRS), 2, arguments)
    if wave.target.generation >= 12:  # The ids y and z, the wave's in its workgroup, and x
        wave.s[TTMP + 7 : TTMP + 10] = 0, index << 25, group
    else:
        first = kernel.descriptor["user_sgpr_count"]
        ids = zip((group, 0, 0), "xyz", strict=True)
        ids = [x for x, axis in ids if kernel.descriptor[f"system_sgpr_workgroup_id_{axis}"]]
        wave.s[first : first + len(ids)] = ids
    wave.v[0] = first_thread + LANE[: wave.size]  # The ids y and z, from bit 10, are 0.
    if size := kernel.descriptor["private_segment_fixed_size"]:
        wave.allocate_scratch(size)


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
            return w.wait_at_barrier()
        execute(w)


def _check_ready(w, instruction):
    """A load may aim at the registers of an earlier one in its queue, where they land in order."""
    name, (first, *others), queue = instruction.name, instruction.operands, None
    if name.startswith(("ds_read", "ds_load")):
        queue = "lds"
    elif "_load_" in name and first.is_vector and w.target.generation < 12:
        queue = None if is_load_to_lds(instruction) else "memory"
    clashes = [first.mask & mask for key, mask in w.in_flight.items() if key != queue]
    if any(clashes) or any(x.mask & w.unready for x in others):
        raise Fault("missing wait: a load into one of these registers may still be on its way")


@contextmanager
def _blaming(place):
    try:
        yield
    except Fault as fault:
        raise Fault(f"{place()}: {fault}") from None
