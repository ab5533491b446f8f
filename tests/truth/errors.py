"""How a result's error is held against that of a model with the same rounding."""

import torch


class Errors:
    """The largest and the summed errors of one or more results, and of their models."""

    def __init__(self):
        self._figures, self._factor = [], 2

    def add(self, ours, models, exact, factor=2):
        """Our largest error may be `factor` times the worst model's, and our mean twice."""
        errors = [(x.double() - exact).abs() for x in (ours, *models)]
        self._figures.append(torch.stack([torch.stack([x.max(), x.sum()]) for x in errors]).cpu())
        self._factor = factor

    def _totals(self):
        figures = torch.stack(self._figures)
        return figures[..., 0].amax(0).tolist(), figures[..., 1].sum(0).tolist()

    @property
    def are_small(self):
        if not self._figures:
            return True
        (largest, *others), (total, *totals) = self._totals()
        return largest <= self._factor * max(others) and total <= 2 * max(totals)

    def __str__(self):
        return "The largest errors are {} and their sums {}, ours first.".format(*self._totals())


def judge(ours, models, exact, errors=None, factor=2):
    """At once, unless the caller gathers `errors` to judge them together."""
    gathered = errors or Errors()
    gathered.add(ours, models, exact, factor)
    assert errors or gathered.are_small, str(gathered)
