"""The programs that are loaded on one GPU."""

import threading
from collections.abc import Callable
from typing import Any

from sparge._runtime.jit.source import Code, Prebuilt, Program


class Modules:
    """Compiles and loads each program once.

    None is ever unloaded: a captured graph may launch its kernels at any time. HIP may read a
    module's image as late as its first launch, so that is kept too.
    """

    def __init__(self, build: Callable[[Program], bytes], load: Callable[[Code, bytes], Any]):
        self._build, self._load = build, load
        self._loaded: dict[Code, tuple[Any, bytes]] = {}
        self._lock = threading.Lock()

    def __getitem__(self, program: Code) -> Any:
        if program not in self._loaded:  # A loaded one need not wait for another's compiler.
            with self._lock:
                if program not in self._loaded:
                    image = program.image if isinstance(program, Prebuilt) else self._build(program)
                    self._loaded[program] = self._load(program, image), image
        return self._loaded[program][0]
