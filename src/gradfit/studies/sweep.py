"""Many learning rates in one compiled call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradfit.fitting import warn_of_rank
from gradfit.job import opened
from gradfit.model import Model
from gradfit.solve.routes import Route, routes
from gradfit.solve.solution import descents
from gradfit.text import aligned, number

_HISTORY_POINTS = 1_024


@dataclass(frozen=True, repr=False)
class Sweep(Sequence[Model]):
    """One model for each learning rate."""

    learning_rates: np.ndarray
    models: list[Model]
    stable_rate: float  # the largest

    def __len__(self) -> int:
        return len(self.models)

    def __getitem__(self, index: Any) -> Any:
        return self.models[index]

    def __repr__(self) -> str:
        rows = [
            [number(rate, 4), model.status, f"{model.steps:,}", number(model.cost, 7), f"{model.error:.1e}"]
            for rate, model in zip(self.learning_rates, self.models, strict=True)
        ]
        return aligned([["learning rate", "status", "steps", "cost", "error"], *rows])


def sweep(X: Any, y: Any, learning_rates: Any, **options: Any) -> Sweep:
    """Fit once for each rate, with the other options of `fit`, and keep each path.

    A rate that diverges or runs out of steps neither raises nor warns: its model's `status` says so.

    >>> [model.status for model in sweep([1, 2, 3], [3, 5, 7], [0.1, 1.0])]
    ['converged', 'diverged']
    """
    rates = np.asarray(learning_rates, np.float64)
    if rates.ndim != 1 or not len(rates) or not (np.isfinite(rates) & (rates > 0)).all():
        raise ValueError("learning_rates must be a sequence of one or more positive numbers")
    if "learning_rate" in options:
        raise ValueError("a sweep takes learning_rates, so leave out learning_rate")
    with opened(X, y, {"history": _HISTORY_POINTS, **options, "learning_rate": rates[0]}) as job:
        route = next(routes(job.data, job.options, job.dtype, job.progress))
        assert isinstance(route, Route)
        solutions = list(descents(route, job.options, job.dtype, job.progress, rates.astype(job.dtype)))
        models = [job.model(solution) for solution in solutions]
    warn_of_rank(solutions[0], models[0])
    return Sweep(rates, models, solutions[0].stable_rate)
