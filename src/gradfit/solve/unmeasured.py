"""Steps that need no factor, since the user gave the rate and asked for no stopping rule.

On many columns a factor would take far longer than such steps. So it is made only when the error, the curvature or
the statistics are asked for, and only if the rows are still those that were fitted.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gradfit.core.jax_settings import own_settings
from gradfit.core.penalty import Penalty
from gradfit.core.result import DIVERGED, Result, Status
from gradfit.core.stopping import BLOWN_UP
from gradfit.data.other_rows import mean_squared_errors
from gradfit.data.rows import Rows
from gradfit.data.streams import Stream

_UNCHANGED = 1e-10  # of the squares of y and of the residuals: a smaller difference is rounding


@dataclass
class Unmeasured:
    rows: Rows | Stream
    penalty: Penalty
    y_scale: np.ndarray
    prepare: Callable[[], Any]  # in the usual way

    def settled(self, result: Result, theta0: Any) -> Result:
        """With the costs that the loop left out, from one pass for all the runs of a sweep."""
        history, has_costs = result.history, not np.isnan(result.cost).all()
        ends = np.reshape(result.theta, (-1, *result.theta.shape[-2:]))
        on_the_way = ends[:0] if has_costs or history is None else history.theta[history.step >= 0]
        costs = self._costs(np.concatenate([ends, on_the_way]))
        self._ends, self._end_costs = ends, costs[: len(ends)]
        if has_costs:
            return result
        cost, usual = self._end_costs.reshape(result.cost.shape), (self.y_scale**2).sum()
        if (cost > BLOWN_UP * usual).any():
            starts = np.zeros_like(ends[0]) if theta0 is None else theta0
            usual = max(usual, self._costs(np.reshape(starts, (-1, *ends.shape[1:]))).max())
        if history is not None:
            history = history._replace(cost=np.array(history.cost))
            history.cost[history.step >= 0] = costs[len(ends) :]
        status = Status(np.where(cost <= BLOWN_UP * usual, result.status.code, DIVERGED))
        return result._replace(cost=cost, status=status, history=history)

    @cached_property
    @own_settings()
    def measured(self) -> Any:
        """What `prepare` gives, or None if the rows have changed."""
        noise = _UNCHANGED * (self.y_scale**2).sum()
        is_same = np.allclose(self._costs(self._ends), self._end_costs, _UNCHANGED, noise, equal_nan=True)
        return self.prepare() if is_same else None

    @np.errstate(all="ignore")
    def _costs(self, thetas: np.ndarray) -> np.ndarray:
        ridges = (self.penalty.l2 * thetas[:, 1:] * thetas[:, 1:]).sum(axis=1)
        return (mean_squared_errors(thetas, self.rows) + ridges).sum(axis=1) / 2
