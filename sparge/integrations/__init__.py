"""One module for each framework, imported only when that framework is used."""

from importlib import import_module
from types import ModuleType

__all__ = ["comfyui", "diffusers", "distributed", "transformers", "tvm_ffi", "vllm", "xdit"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"sparge has no integration {name!r}, only {', '.join(__all__)}.")
    return import_module(f"{__name__}.{name}")
