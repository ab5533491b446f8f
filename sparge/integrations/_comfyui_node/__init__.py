"""ComfyUI imports this folder as a custom node. It uses the copy of sparge in `lib`, if any."""

import logging
import sys
from importlib.util import find_spec
from pathlib import Path

_LIB = Path(__file__).resolve().parent / "lib"
if _LIB.is_dir():
    sys.path.insert(0, str(_LIB))
if (_spec := find_spec("sparge")) is None:
    raise ModuleNotFoundError(
        f"This node needs sparge, which {sys.executable} lacks. Install it there, or run "
        "sparge-comfyui with ComfyUI's folder. See the node's README.md."
    )
if _LIB.is_dir() and _LIB not in Path(str(_spec.origin)).parents:
    logging.warning(
        "sparge: another node has imported %s first, so the copy in %s is not used. If that one "
        "is older, upgrade it or remove the other node.",
        _spec.origin,
        _LIB,
    )

from sparge.integrations.comfyui import (  # noqa: E402
    NODE_CLASS_MAPPINGS,
    NODE_DISPLAY_NAME_MAPPINGS,
)

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
