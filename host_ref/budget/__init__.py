"""`Budget` and `Within`, as in `docs/dev/budget.md`. Mirrors `hip_kernels/select/budget/`."""

from host_ref.budget.method import attention
from host_ref.budget.order import order_tokens

__all__ = ["attention", "order_tokens"]
