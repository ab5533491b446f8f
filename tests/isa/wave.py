"""The state of one wave, and the table of instructions that act on it."""

from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from tests.isa.code_object import EXEC, Fault, Instruction
from tests.isa.memory import Memory

LANE = np.arange(64)  # Of the widest wave
SPARE_ROW = 512  # Behind the vector registers, of which the second half are the AGPRs
GARBAGE = 0x7FFDFFEE  # In registers that nothing set: a NaN in every format, and a wild address

# For each opcode, a function `decode(operands, modifiers)` that returns `execute(wave)`. It takes
# the modifiers that it knows out of the dictionary.
DECODERS = {}


def decodes(*names):
    def register(decode):
        DECODERS.update(dict.fromkeys(names, decode))
        return decode

    return register


@lru_cache(maxsize=4096)
def lanes_of(mask, size):
    bits = np.array([mask], np.uint64).view(np.uint8)
    return np.unpackbits(bits, count=size, bitorder="little").view(bool)


def mask_of(lanes):
    return int.from_bytes(np.packbits(lanes, bitorder="little").tobytes(), "little")


@dataclass
class Step:
    """An entry of a trace."""

    instruction: Instruction
    lds_addresses: list = field(default_factory=list)  # For each access, one in each lane
    awaited_at: int | None = None  # For a transfer, the step that waited for it


@dataclass
class Transfer:
    registers: int  # A mask of those that it has yet to fill
    step: int
    touches_lds: bool = False
    lds_words: np.ndarray | None = None  # Those that a load from memory has yet to fill


class Wave:
    """Transfers take effect at once, but their registers are off limits until a wait for them."""

    def __init__(self, target, memory, lds, tracing):
        self.target, self.size, self.memory, self.lds = target, target.wave, memory, lds
        self.scratch = None, 0, 0  # Its memory, its address, and the bytes of a lane
        self.s = [GARBAGE] * 128
        self.v = np.full((SPARE_ROW + 1, self.size), GARBAGE, np.uint32)
        self.views = {kind: self.v.view(kind) for kind in (np.uint32, np.int32, np.float32)}
        self.halves = self.v.view(np.uint16).reshape(-1, self.size, 2)
        self.scc = False
        self.has_signalled = False  # Between the two parts of RDNA 4's barrier
        self.saturates = False  # FP16_OVFL, which only the conversions to 8 bits heed here
        self.next = 0  # The index of an instruction, or None after the last
        self.steps = 0
        self.trace = [] if tracing else None
        # RDNA counts stores apart. On gfx942 they are in "memory", with the loads.
        self.queues = {name: deque() for name in ("memory", "store", "lds", "scalar")}
        self.in_flight = dict.fromkeys(self.queues, 0)  # Masks of registers
        self.unready = 0  # Their union

    def allocate_scratch(self, size):
        words, memory = np.full((self.size, -(-size // 4)), GARBAGE, np.uint32), Memory()
        memory.add_array(words)
        self.scratch = memory, words.ctypes.data, words.strides[0]

    def get(self, first, count):
        return self.s[first] if count == 1 else self.s[first] | self.s[first + 1] << 32

    def set(self, first, count, value):
        if count:
            self.s[first] = value & 0xFFFFFFFF
        if count == 2:
            self.s[first + 1] = value >> 32 & 0xFFFFFFFF
        if first >= EXEC:
            self.exec = self.get(EXEC, self.size // 32)
            self.lanes = lanes_of(self.exec, self.size)
            self.is_full = self.exec.bit_count() == self.size

    def write(self, rows, values):
        """Into the active lanes of a view of `v`."""
        if self.is_full:
            rows[...] = values
        else:
            np.copyto(rows, values, "unsafe", self.lanes)

    def start(self, queue, registers=0, touches_lds=False, lds_words=None):
        self.queues[queue].append(Transfer(registers, self.steps - 1, touches_lds, lds_words))
        self.in_flight[queue] |= registers
        self.unready |= registers

    def wait(self, queue, remaining):
        transfers = self.queues[queue]
        if len(transfers) <= remaining:
            return
        while len(transfers) > remaining:
            done = transfers.popleft()
            if done.lds_words is not None:
                self.lds.finish_filling(done.lds_words)
            if self.trace:
                self.trace[done.step].awaited_at = self.steps - 1
        registers = 0
        for transfer in transfers:
            registers |= transfer.registers
        self.in_flight[queue] = registers
        self.unready = self.in_flight["memory"] | self.in_flight["lds"] | self.in_flight["scalar"]

    def signal_barrier(self):
        if any(transfer.touches_lds for transfer in self.queues["lds"]):
            raise Fault("missing wait: an access to LDS may pass the barrier")
        if self.has_signalled:
            raise Fault("missing barrier: no s_barrier_wait followed the last signal")
        self.has_signalled = True

    def wait_at_barrier(self):
        """Before RDNA 4, one instruction signals and waits."""
        if self.target.generation < 12:
            self.signal_barrier()
        if not self.has_signalled:
            raise Fault("missing barrier: the wave waits for its own s_barrier_signal")
        self.has_signalled = False
