"""What the fits that take a few passes share: coordinates free of offsets and units, and fits to a few rows."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradfit.core.task import Recipe, Task
from gradfit.data.rows import Rows
from gradfit.data.source import Source, Subset
from gradfit.linalg import Array, typical_deviation, typical_value
from gradfit.linalg.preconditioner import Preconditioner, relative_error
from gradfit.solve import Controls, Plan
from gradfit.solve.host_loop import Visit
from gradfit.solve.padding import with_more_columns
from gradfit.solve.prepare import Prepared, as_task, first_prepared
from gradfit.spec import Spec
from gradfit.support.programs import compiled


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

    def visit(self, step: int, point: np.ndarray, cost: float, error: float = np.inf, **findings: Any) -> Visit:
        return Visit(step, self.theta(point), cost, error, findings)

    def problem_of(self, subset: Subset, plan: Plan) -> tuple[Source, Spec]:
        """For a fit to some centred rows."""
        rows = Rows(subset.values[:, :-1], subset.values[:, -1:], (subset.weights / subset.weights.mean())[:, None])
        return Source(rows), Spec(plan.spec.loss, plan.spec.intercept, l2=self.l2[1:] if self.l2.any() else 0.0)


def resistant_point(frame: Frame, sample: Subset, plan: Plan) -> np.ndarray:
    source, spec = frame.problem_of(sample, plan)
    plans = [Plan(spec, route, Controls()) for route in plan.route.inner]
    recipe, task = as_task(first_prepared(source, plans)[1], plans[0])
    return np.asarray(_start(recipe, with_more_columns(recipe, task, is_brief=True)))[: len(frame.l2), 0]


@partial(compiled, static=1)
def _start(recipe: Recipe, task: Task) -> Array:
    objective = task.objective(recipe)
    return objective.theta(recipe.start(objective))
