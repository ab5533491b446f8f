"""vLLM's plugin. `SPARGE_VLLM` switches it on, and names the selector of long prefills."""

import os

from sparge.integrations._vllm_settings import SELECTOR, Settings

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes, through the entry point `vllm.general_plugins`."""
    if os.environ.get(SELECTOR):
        Settings.read()
        from sparge.integrations._vllm_backend import take_over

        take_over()
