"""θ at each of many penalties, on compressed rows."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.core import loop
from gradfit.core.result import Result
from gradfit.core.task import Recipe, Task
from gradfit.data.compressed import Compressed
from gradfit.linalg import EPS, Array, column_norms, epsilon, reciprocal, triangular_inverse
from gradfit.linalg.factor import amplification
from gradfit.linalg.preconditioner import Preconditioner, precondition, rounding_error
from gradfit.solve import Plan
from gradfit.solve.driver import in_dtype
from gradfit.solve.padding import trimmed, with_more_columns
from gradfit.solve.prepare import as_task, factored
from gradfit.solve.running import where_fastest
from gradfit.spec import Spec
from gradfit.support.programs import compiled

_VALUES_IN_A_CALL = 20  # so that any number of them compiles once, and Ctrl-C is heard in between


class Rough(NamedTuple):
    """What the factor gives at each value. Where that isn't sure to be within `tol`, `fit` must finish it."""

    theta: np.ndarray  # (values, n + 1, k)
    is_near: np.ndarray  # whether its predictions are right, which is all that a fold needs
    amplification: np.ndarray  # at most
    rounding: float
    runs: Result | None = None  # of the loop, along the first axis

    @np.errstate(all="ignore")
    def is_sure(self, preconditioner: Preconditioner, tol: float) -> np.ndarray:
        each = (preconditioner._replace(amplification=own, rounding=self.rounding) for own in self.amplification)
        return self.is_near & (np.array(list(map(rounding_error, self.theta, each))) < tol)


def lasso_path(data: Compressed, values: np.ndarray, plan: Plan) -> Rough:
    """With l1 times each value. Each run starts where the last one ended."""
    prepared = factored(data, plan.spec)
    recipe, task = as_task(prepared, plan)
    task = with_more_columns(recipe, in_dtype(task), is_brief=False)
    padded = np.append(values, np.repeat(values[-1], -len(values) % _VALUES_IN_A_CALL)).astype(plan.controls.float_type)
    with where_fastest(task):
        task, parts = _tuned(recipe, jax.device_put(task)), []
        for some in padded.reshape(-1, _VALUES_IN_A_CALL):
            task, found = _along(recipe, task, some)
            parts.append(found)
    runs = jax.tree.map(lambda *each: np.concatenate(each)[: len(values)], *jax.device_get(parts))
    runs, (root, spread) = trimmed(runs, data.features), (prepared.preconditioner.root, prepared.preconditioner.spread)
    with np.errstate(all="ignore"):  # no face is worse than all the columns together
        whole = amplification(spread, triangular_inverse(root)) if len(data.factor) > data.features else np.inf
    rounding = max(data.rounding, epsilon(runs.theta))
    return Rough(np.asarray(runs.theta), np.asarray(runs.converged), np.full(len(values), whole), rounding, runs)


@np.errstate(all="ignore")
def ridge_path(data: Compressed, values: np.ndarray, plan: Plan) -> Rough:
    """With l2 times each value, from one singular value decomposition."""
    rows, scales = _in_units_of_the_penalty(data, plan.spec)
    n, lengths = data.features, column_norms(rows[:, : data.features])
    left, singular, right = np.linalg.svd(rows[:, :n] * scales, full_matrices=False)
    shrunk = singular * reciprocal(singular**2 + values[:, None])
    slopes = scales[:, None] * (right.T @ (shrunk[:, :, None] * (left.T @ rows[:, n:])))
    intercepts = plan.spec.intercept * (data.mean[n:] - data.mean[:n] @ slopes)
    # Its rounding is relative to the longest column, where a factor's is relative to each.
    condition = (singular[0] ** 2 + values) / (singular[-1] ** 2 * (len(singular) == n) + values)
    sizes = (lengths * scales)[lengths > 0]
    skew = sizes.max(initial=0) / sizes.min(initial=np.inf)  # infinite if a column has no penalty
    theta = np.concatenate([intercepts[:, None], slopes], axis=1)
    is_near = (EPS * condition**0.5 < plan.controls.tolerance()) & sizes.all()
    return Rough(theta, is_near, condition * skew, data.rounding)


@np.errstate(all="ignore")
def curvature_range(data: Compressed, spec: Spec) -> tuple[float, float]:
    """The least and the greatest multiple of l2 at which it halves the slopes in some direction."""
    factor, units = data.as_factor(), np.ones(data.width)
    units[: data.features] = _in_units_of_the_penalty(data, spec)[1]
    scaled = factor._replace(mean=factor.mean * units, triangle=factor.triangle * units, inverse=None)
    found = precondition(scaled, 0.0, spec.intercept)  # whose rank rule drops no column for being small
    if not np.any(found.root):
        return 1.0, 1.0
    return float(np.linalg.norm(found.whitener, 2) ** -2), float(np.linalg.norm(np.asarray(found.root), 2) ** 2)


def _in_units_of_the_penalty(data: Compressed, spec: Spec) -> tuple[np.ndarray, np.ndarray]:
    """Rows of [X y] that need no intercept, and units for the slopes in which the ridge is the same for each."""
    penalty = spec.penalty(data.features, lambda: data.as_factor().spread)
    scales = np.broadcast_to(reciprocal(penalty.curvature**0.5), data.features)
    return data.factor if spec.intercept else np.vstack([data.mean, data.factor]), scales


@partial(compiled, static=1)
def _tuned(recipe: Recipe, task: Task) -> Task:
    state = loop.start(recipe, task)
    theta0 = task.objective(recipe).theta(state.point.phi)
    return task._replace(settings=task.settings._replace(tuning=state.tuning, theta0=theta0))


@partial(compiled, static=1)
def _along(recipe: Recipe, task: Task, values: Array) -> tuple[Task, Result]:
    problem, kinks = task.problem, task.problem.penalty.kinks

    def at_value(theta0: Any, value: Array) -> tuple[Array, Result]:
        penalty = problem.penalty._replace(kinks=kinks._replace(l1=value * kinks.l1))
        own = task._replace(problem=problem._replace(penalty=penalty), settings=task.settings._replace(theta0=theta0))
        result = loop.run(recipe, own)
        return result.theta, result

    last, found = jax.lax.scan(at_value, task.settings.theta0, values)
    return task._replace(settings=task.settings._replace(theta0=last)), found
