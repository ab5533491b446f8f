"""`Budget` and `Within`, as in `docs/dev/budget.md`. Mirrors `hip_kernels/select/budget/`."""

from host_ref.budget.order import order_tokens
from host_ref.budget.select import select_blocks

__all__ = ["order_tokens", "select_blocks"]
