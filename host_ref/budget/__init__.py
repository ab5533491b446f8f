"""`Budget` and `Within`, as `docs/budget.md` states them. Mirrors `hip_kernels/common/budget/`."""

from host_ref.budget.method import attention
from host_ref.budget.order import order_tokens

__all__ = ["attention", "order_tokens"]
