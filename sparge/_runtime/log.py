"""`SPARGE_LOG=1` prints each compile and launch."""

import os
import sys

ENABLED = os.environ.get("SPARGE_LOG", "0") not in ("", "0")


def log(message: str) -> None:
    if ENABLED:
        print(f"sparge: {message}", file=sys.stderr, flush=True)
