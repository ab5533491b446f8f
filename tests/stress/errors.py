"""How one result of a random case is held against the truth, and against the host's result."""

import torch

from tests.truth.errors import Errors


class CaseErrors(Errors):
    """Two results that both keep the tolerance are at most twice the tolerance apart."""

    residue = None  # For a gradient: what may be left of one that should cancel

    def __init__(self):
        super().__init__()
        self._from_host = torch.zeros(0, 2, dtype=torch.float64)

    def add(self, ours, models, exact, factor=2):
        """Where each query has all its weight on one key, the model's dQ and dK have no error."""
        if self.residue is not None and exact.abs().max() <= self.residue:
            models = [exact + self.residue]
        super().add(ours, models, exact, factor)

    def add_host(self, ours, hosts):
        distance = (ours.double() - hosts.double()).abs()
        figures = torch.stack([distance.max(), distance.sum()]).cpu()
        self._from_host = torch.cat([self._from_host, figures[None]])

    @property
    def are_small(self):
        if not self._from_host.any():
            return super().are_small
        (_, *others), (_, *totals) = self._totals()
        largest, total = self._distance()
        is_near = largest <= 2 * self._factor * max(others) and total <= 4 * max(totals)
        return is_near and super().are_small

    def _distance(self):
        return float(self._from_host[:, 0].max()), float(self._from_host[:, 1].sum())

    def __str__(self):
        host = " From the host's: at most {}, and {} in all."
        return super().__str__() + (host.format(*self._distance()) if len(self._from_host) else "")
