"""One module for each framework, imported only when that framework is used."""

from importlib import import_module
from types import ModuleType

_MODULES = ("comfyui", "diffusers", "distributed", "transformers", "tvm_ffi", "xdit")


def __getattr__(name: str) -> ModuleType:
    if name not in _MODULES:
        raise AttributeError(f"sparge has no integration {name!r}, only {', '.join(_MODULES)}.")
    return import_module(f"{__name__}.{name}")
