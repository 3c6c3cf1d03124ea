"""What the fits that take a few passes share: coordinates free of offsets and units, and fits to a few rows."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gradfit.core import loop
from gradfit.core.arrays import Array, as_step
from gradfit.core.error import relative_error
from gradfit.core.history import History
from gradfit.core.preconditioner import Preconditioner
from gradfit.core.result import Result, Status
from gradfit.core.task import Recipe, Task
from gradfit.core.typical import typical_deviation, typical_value
from gradfit.data.blocks import shifted
from gradfit.data.passes import Subset
from gradfit.data.rows import Rows
from gradfit.options import Options
from gradfit.programs import compiled
from gradfit.solve.padding import with_more_columns
from gradfit.solve.plan import Plan
from gradfit.solve.prepare import Prepared, as_task, prepare
from gradfit.solve.running import run


class Frame(NamedTuple):
    """For one target. A point here is θ for X and y less their centres, so that no offset has to cancel."""

    preconditioner: Preconditioner  # whose mean is X's centre
    y_centre: np.ndarray
    l2: np.ndarray  # for each parameter
    intercept: float

    @classmethod
    def of(cls, prepared: Prepared, target: int, sample: Subset, intercept: bool) -> "Frame":
        given, y = prepared.preconditioner, sample.values[:, -1:]
        y_scale = np.minimum(given.y_scale[target], typical_deviation(y, None))
        return cls(
            preconditioner=given._replace(y_scale=y_scale, unexplained=np.zeros(1), rounding=0.0, optimum=None),
            y_centre=np.asarray(typical_value(y, None)) * intercept,
            l2=np.append(0, np.broadcast_to(prepared.penalty.curvature, len(given.mean))),
            intercept=float(intercept),
        )

    @property
    def y_scale(self) -> float:
        return float(self.preconditioner.y_scale[0])

    @property
    def basis(self) -> np.ndarray:
        """From whitened coordinates to a point. Whatever can't move is left out."""
        whitener = np.asarray(self.preconditioner.whitener)
        basis = np.pad(whitener, ((1, 0), (1, 0)))
        basis[0, 0] = self.intercept
        return basis[:, basis.any(axis=0)]

    def centred(self, X: Array, y: Array) -> tuple[Array, Array]:
        return shifted(X, self.preconditioner.mean), shifted(y, self.y_centre)

    def rows(self, subset: Subset) -> Subset:
        return subset._replace(values=subset.values - np.append(self.preconditioner.mean, self.y_centre))

    def theta(self, point: np.ndarray) -> np.ndarray:
        """In the user's terms, as a column."""
        return np.append(point[0] + self.y_centre - self.preconditioner.mean @ point[1:], point[1:])[:, None]

    def point(self, theta: np.ndarray) -> np.ndarray:
        first = theta[0] - self.y_centre + self.preconditioner.mean @ theta[1:]
        return np.append(self.intercept * first, theta[1:])

    def error(self, step: np.ndarray, point: np.ndarray) -> float:
        change = np.append(step[0] - self.preconditioner.mean @ step[1:], step[1:])[:, None]
        with np.errstate(all="ignore"):
            error = float(relative_error(change, self.theta(point), self.preconditioner))
        return np.inf if np.isnan(error) else error

    def ridge_cost(self, point: np.ndarray) -> float:
        return float(self.l2 @ point**2 / 2)

    def options(self, options: Options, **changes: object) -> Options:
        """For a fit to some centred rows."""
        l2 = self.l2[1:] if self.l2.any() else 0.0
        return Options(intercept=options.intercept, l2=l2, loss=options.loss, progress=False, **changes)  # type: ignore[arg-type]

    def result(self, path: list[tuple[int, np.ndarray, float]], status: int, error: float) -> Result:
        """From the step, the point and the cost along the way."""
        steps, points, costs = zip(*path, strict=True)
        history = History(np.array(steps, np.int32), np.array([self.theta(point) for point in points]), np.array(costs))
        return Result(
            history.theta[-1], history.cost[-1], as_step(steps[-1]), Status(np.array(status)), np.array(error), history
        )


def fitted_in_the_loop(rows: Rows, options: Options) -> Result:
    return run(_prepared(rows, options), options).result


def resistant_point(rows: Rows, options: Options) -> np.ndarray:
    recipe, task = as_task(_prepared(rows, options), options)
    return np.asarray(_start(recipe, with_more_columns(recipe, task, is_brief=True)))[: rows.features + 1, 0]


def _prepared(rows: Rows, options: Options) -> Prepared:
    rows = replace(rows, weights=None if rows.weights is None else rows.weights / rows.weights.mean())
    quick = prepare(rows, Plan("cholesky", allowed_error=1e-3), options) if rows.is_tall else None
    prepared = quick or prepare(rows, Plan("qr"), options)
    assert prepared is not None
    return prepared


@partial(compiled, static=1)
def _start(recipe: Recipe, task: Task) -> Array:
    return task.objective(recipe).theta(loop.start(recipe, task).point.phi)
