"""A run-time compiler. hipRTC has NVRTC's interface under another prefix, so this drives both."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sparge._runtime.jit.cache import Built, cached_build
from sparge._runtime.jit.source import Program, included_files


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

    def build(self, program: Program, target: str, flags: list[str], identity: str) -> Built:
        """Through the disk cache. `identity` tells this build of the compiler from others."""
        compile_now = partial(self._compile, program, target, flags)
        return cached_build(str(program), program.text(), f"{identity} {flags}", compile_now)

    def _compile(self, program: Program, target: str, flags: list[str]) -> Built:
        source = program.text()
        files = {name.encode(): text.encode() for name, text in included_files(source).items()}
        headers = len(files), list(files.values()), list(files)
        options = [flag.encode() for flag in flags]
        (handle,) = self.call("CreateProgram", source.encode(), self.main_file, *headers)
        try:
            (status,) = self._function("CompileProgram")(handle, len(options), options)
            text = self._read(handle, "ProgramLog").partition(b"\0")[0].decode(errors="replace")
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
