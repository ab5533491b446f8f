"""The handles by which a custom op finds the `RoutedAttention` that its graph was called with."""

import secrets
import weakref
from typing import Any

import torch
from torch import Tensor

OUTLIVED = "its graph has outlived the router that it was recorded with"
# A replayed CUDA graph would repeat the first step's choices. Before torch 2.8 there is no tag.
OP_TAGS = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
_INSTANCES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_handle(attention: Any) -> Tensor:
    # Not a count: an exported graph may come to another process, with other routers.
    _INSTANCES[number := secrets.randbits(63)] = attention
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")  # An int would be compiled in.


def find_attention(handle: Tensor) -> Any:
    """`None` once it is gone."""
    return _INSTANCES.get(int(handle))
