"""θ at each of many penalties, on compressed rows."""

from functools import partial
from typing import Any

import jax
import numpy as np

from gradfit.core import loop
from gradfit.core.arrays import EPS, Array, reciprocal
from gradfit.core.result import CONVERGED
from gradfit.core.task import Recipe, Task
from gradfit.data.compressed import Compressed
from gradfit.options import Options
from gradfit.programs import compiled
from gradfit.solve.driver import in_dtype
from gradfit.solve.padding import with_more_columns
from gradfit.solve.prepare import as_task, factored
from gradfit.solve.running import where_fastest

_VALUES_IN_A_CALL = 20  # so that any number of them compiles once, and Ctrl-C is heard in between


def lasso_path(data: Compressed, values: np.ndarray, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """θ, and whether it converged, with `options.l1` times each value. Each run starts where the last one ended."""
    recipe, task = as_task(factored(data, options), options)
    task = with_more_columns(recipe, in_dtype(task), is_brief=False)
    padded = np.append(values, np.repeat(values[-1], -len(values) % _VALUES_IN_A_CALL)).astype(options.float_type)
    with where_fastest(task):
        task, parts = _tuned(recipe, jax.device_put(task)), []
        for some in padded.reshape(-1, _VALUES_IN_A_CALL):
            task, *found = _along(recipe, task, some)
            parts.append(jax.device_get(found))
    thetas, statuses = (np.concatenate(each)[: len(values)] for each in zip(*parts, strict=True))
    return thetas[:, : data.features + 1], statuses == CONVERGED


def ridge_path(data: Compressed, values: np.ndarray, options: Options) -> np.ndarray:
    """θ with `options.l2` times each value, from one singular value decomposition."""
    rows, targets, scales = _in_units_of_the_penalty(data, options)
    left, singular, right = np.linalg.svd(rows, full_matrices=False)
    singular = np.where(singular > EPS * max(rows.shape) * singular.max(), singular, 0)
    shrunk = singular * reciprocal(singular**2 + values[:, None])
    slopes = scales[:, None] * (right.T @ (shrunk[:, :, None] * (left.T @ targets)))
    intercepts = options.intercept * (data.mean[data.features :] - data.mean[: data.features] @ slopes)
    return np.concatenate([intercepts[:, None], slopes], axis=1)


def curvature_range(data: Compressed, options: Options) -> tuple[float, float]:
    """The least and the greatest multiple of `options.l2` at which it halves the slopes in some direction."""
    squares = np.linalg.svd(_in_units_of_the_penalty(data, options)[0], compute_uv=False) ** 2
    return (float(squares[squares > EPS * squares[0]][-1]), float(squares[0])) if squares[0] else (1.0, 1.0)


def _in_units_of_the_penalty(data: Compressed, options: Options) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows and the targets of a problem whose ridge is the same for every slope, and each slope's unit."""
    penalty = options.penalty(data.features, data.as_factor().spread)
    scales = np.broadcast_to(reciprocal(penalty.curvature**0.5), data.features)
    rows = data.factor if options.intercept else np.vstack([data.mean, data.factor])
    return rows[:, : data.features] * scales, rows[:, data.features :], scales


@partial(compiled, static=1)
def _tuned(recipe: Recipe, task: Task) -> Task:
    state = loop.start(recipe, task)
    theta0 = task.objective(recipe).theta(state.point.phi)
    return task._replace(settings=task.settings._replace(tuning=state.tuning, theta0=theta0))


@partial(compiled, static=1)
def _along(recipe: Recipe, task: Task, values: Array) -> tuple[Task, Array, Array]:
    problem, kinks = task.problem, task.problem.penalty.kinks
    assert kinks is not None

    def at_value(theta0: Any, value: Array) -> tuple[Array, tuple[Array, Array]]:
        penalty = problem.penalty._replace(kinks=kinks._replace(l1=value * kinks.l1))
        own = task._replace(problem=problem._replace(penalty=penalty), settings=task.settings._replace(theta0=theta0))
        result = loop.run(recipe, own)
        return result.theta, (result.theta, result.status.code)

    last, found = jax.lax.scan(at_value, task.settings.theta0, values)
    return task._replace(settings=task.settings._replace(theta0=last)), *found
