"""A run-time compiler. hipRTC has NVRTC's interface under another prefix, so this drives both."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sparge._runtime.jit.source import Program, kernel_files


@dataclass(frozen=True)
class Compiler:
    name: str  # In lower case, the prefix of its functions
    bindings: Any
    main_file: bytes
    product: str  # What its functions call a binary
    reference_to: Callable[[Any], Any] = lambda handle: handle  # As DestroyProgram takes a handle

    def call(self, function: str, *arguments: Any) -> tuple[Any, ...]:
        status, *results = self._function(function)(*arguments)
        if status:
            raise RuntimeError(f"{self.name} failed with {status.name}")
        return tuple(results)

    def build(self, program: Program, target: str, flags: Sequence[str]) -> tuple[bytes, str]:
        """The binary, and the compiler's log."""
        names = [name.encode() for name in kernel_files()]
        texts = [text.encode() for text in kernel_files().values()]
        options = [flag.encode() for flag in flags]
        source = program.text().encode()
        (handle,) = self.call("CreateProgram", source, self.main_file, len(names), texts, names)
        try:
            (status,) = self._function("CompileProgram")(handle, len(options), options)
            text = self._read(handle, "ProgramLog").decode(errors="replace").rstrip("\0")
            if status:
                raise RuntimeError(f"{self.name} could not compile {program} for {target}:\n{text}")
            return self._read(handle, self.product), text
        finally:
            self.call("DestroyProgram", self.reference_to(handle))

    def _function(self, name: str) -> Any:
        return getattr(self.bindings, self.name.lower() + name)

    def _read(self, handle: Any, what: str) -> bytes:
        data = bytearray(*self.call(f"Get{what}Size", handle))
        if data:
            self.call(f"Get{what}", handle, data)
        return bytes(data)
