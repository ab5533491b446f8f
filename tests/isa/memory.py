"""Global memory and LDS, with their checks."""

import ctypes

import numpy as np

from tests.isa.code_object import Fault

_WORDS = np.arange(4)[:, None]  # Of the widest access


class Arguments(np.ndarray):
    """The bytes of a kernel's arguments."""


class Memory:
    """Ranges of the host's own memory, so that a device address is a host address."""

    def __init__(self):
        self._ranges = {}

    def add(self, owner, address, size):
        """`owner` stays alive until `remove` is given the handle that this returns."""
        view = np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
        handle = object()
        self._ranges = {handle: (address, address + size, view, owner)} | self._ranges
        return handle

    def add_array(self, array):
        return self.add(array, array.ctypes.data, array.nbytes)

    def remove(self, handle):
        self._ranges = {key: x for key, x in self._ranges.items() if key is not handle}

    def span(self, first, end):
        """The bytes between two addresses, which must lie in one range."""
        for start, stop, view, _ in self._ranges.values():
            if start <= first and end <= stop:
                return view[first - start : end - start]
        raise Fault(f"out of bounds: no allocation holds {first:#x} to {end:#x}")

    def locate(self, addresses, size):
        """An array, and the index into it of these accesses as [word, lane]."""
        unit = min(size, 4)
        if np.count_nonzero(addresses & (unit - 1)):
            raise Fault(f"an address is not a multiple of {unit}")
        first = int(addresses.min())
        words = self.span(first, int(addresses.max()) + size).view(f"u{unit}")
        return words, (addresses - first) // unit + _WORDS[: size // unit]

    def load(self, addresses, size):
        """The words as [word, lane]. Some lanes may read a kernel's arguments, for their zeros."""
        try:
            words, index = self.locate(addresses, size)
        except Fault:
            segments = [x[:2] for x in self._ranges.values() if isinstance(x[3], Arguments)]
            inside = (
                sum(((a <= addresses) & (addresses < b) for a, b in segments), 0 * addresses) > 0
            )
            if inside.all() or not inside.any():
                raise
            parts = np.hstack([self.load(addresses[x], size) for x in (inside, ~inside)])
            return parts.take(np.argsort(np.argsort(~inside, kind="stable")), axis=1)
        return words[index]


READ, WRITE, ATOMIC, UNWRITTEN, FILLING = 1, 2, 4, 8, 16
_CLASHES = {READ: WRITE | ATOMIC | UNWRITTEN, WRITE: READ | WRITE | ATOMIC}
_CLASHES[ATOMIC] = READ | WRITE | UNWRITTEN


class Lds:
    """One workgroup's. Its waves run one after another from barrier to barrier, so any two accesses
    to a word that the hardware could reorder meet here, whichever of them comes first."""

    def __init__(self, size, allows_equal_writes):
        self._allows_equal_writes = allows_equal_writes
        self.words = np.zeros(-(-size // 4), np.uint32)
        self._state = np.full(len(self.words), UNWRITTEN, np.uint8)  # And what other waves did
        self._own = {kind: np.zeros(len(self.words), bool) for kind in _CLASHES}

    def claim(self, kind, addresses, size, written=None):
        """The index into `words` of these accesses as [word, lane]. `written` has that shape."""
        if np.count_nonzero(addresses & (size - 1)):
            raise Fault(f"an LDS address is not a multiple of {size}")
        index = (addresses >> 2) + _WORDS[: -(-size // 4)]
        try:
            state = self._state[index]
        except IndexError:
            raise Fault(f"out of bounds: LDS has {self.words.nbytes} bytes") from None
        if np.count_nonzero(state):
            if np.count_nonzero(state & FILLING):
                raise Fault("missing wait: a load into this LDS may still be on its way")
            clashes = state & _CLASHES[kind]
            if np.count_nonzero(clashes & UNWRITTEN):
                raise Fault(
                    "a read of LDS that nothing wrote, or a missing barrier after the write"
                )
            if self._allows_equal_writes and written is not None:
                present = self.words[index] >> 8 * (addresses & 3)
                is_equal = (present ^ written) & (1 << 8 * min(size, 4)) - 1 == 0
                clashes[(clashes == WRITE) & is_equal] = 0
            if np.count_nonzero(clashes):
                raise Fault("missing barrier: another wave uses the same LDS")
            if kind == WRITE:
                self._state[index] = state & WRITE
        self._own[kind][index] = True
        return index

    def start_filling(self, addresses, values):
        """For a load from memory, which may write at any time until its wave has waited for it."""
        (index,) = self.claim(WRITE, (addresses + 4 * _WORDS[: len(values)]).ravel(), 4)
        self.words[index] = values.ravel()
        self._state[index] |= FILLING
        return index

    def finish_filling(self, index):
        self._state[index] &= ~np.uint8(FILLING)
        self._own[WRITE][index] = True

    def switch_wave(self):
        for kind, touched in self._own.items():
            self._state |= touched * np.uint8(kind)
            touched[:] = False

    def pass_barrier(self):
        self._state &= UNWRITTEN | FILLING
