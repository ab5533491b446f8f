"""Sets the `__module__` of public names."""

import sys
from types import ModuleType


def publish(module: str) -> None:
    """Makes `module` the home of all in its `__all__`, so that pickles name no private module."""
    names = vars(sys.modules[module])
    for name in names["__all__"]:
        if not isinstance(names[name], ModuleType):
            names[name].__module__ = module
