"""The "sparge" logger, which gets compiles at INFO and launches at DEBUG.

`SPARGE_LOG=1` prints both on stderr.
"""

import logging
import os

logger = logging.getLogger("sparge")
if os.environ.get("SPARGE_LOG", "0") not in ("", "0"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("sparge: %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # Or a handler of the root would print each line again.
