"""Padding shapes to a few sizes, so that a new one seldom compiles.

A column of zeros has no gradient, and a row of zeros or of no weight has no cost, so no iterate changes.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from gradfit.core.cost import Problem
from gradfit.core.result import Result
from gradfit.core.task import Recipe, Task
from gradfit.data.rows import Rows
from gradfit.methods.batches import Batches
from gradfit.solve.on_rows import POOL_VALUES, HostMatrix, aligned_copy

_LEAST_BRIEF_COLUMNS = 16  # a step or two on this many columns cost no more than on one
_DOUBLING_COLUMNS = 64  # past this, doubling would cost more than compiling, so each doubling has four sizes
_MOST_COLUMNS = 1_024  # past this, the pass over the rows outweighs compiling, and a padded copy is large
_LEAST_ROWS, _LEAST_TRIANGLE_ROWS = 256, 128
_POOL_GROWTH = 16
_MOST_VALUES = 2**20  # up to here, steps on twice the rows cost far less than compiling


def with_more_rows(rows: Rows) -> Rows:
    """Up to a power of two. The new rows repeat the old ones, so that any loss is finite on them."""
    if not isinstance(rows.X, np.ndarray) or rows.values > _MOST_VALUES:
        return rows
    places = np.arange(max(_power_of_two(len(rows)), _LEAST_ROWS))
    index = places % len(rows)
    weights = np.where(places[:, None] < len(rows), 1.0 if rows.weights is None else rows.weights[index], 0)
    return replace(rows, X=rows.X[index], y=rows.y[index], weights=weights)


def with_longer_products(problem: Problem) -> Problem:
    """For the squared loss on a matrix in host memory. Its products leave zeros in the new rows."""
    assert isinstance(problem.X, HostMatrix)
    (rows, features), targets = problem.X.shape, problem.y.shape[1]
    longer = _padded_size(rows, _LEAST_ROWS)
    weights = np.ones((rows, 1), problem.y.dtype) if problem.weights is None else problem.weights
    return problem._replace(
        X=replace(problem.X, shape=(longer, features)),
        y=_enlarged(problem.y, longer, targets),
        weights=_enlarged(weights, longer, 1),
    )


def with_longer_pool(recipe: Recipe, task: Task) -> Task:
    """In memory that JAX can take over. Rows of padding are never drawn, so they cost next to nothing."""
    pool, pace = task.pool, recipe.pace
    if pool is None or not isinstance(pace, Batches):
        return task
    X, y, _, weights, *_ = pool.rows
    pool = pool._replace(extent=pool.extent or pace.sampler.extent(y.shape[-2]))
    if isinstance(X, np.ndarray) and X.size <= POOL_VALUES:
        length = _LEAST_ROWS
        while length < X.shape[-2]:
            length *= _POOL_GROWTH
        length = min(length, POOL_VALUES // (X.size // X.shape[-2]))
        X, y, weights = jax.tree.map(lambda values: aligned_copy(values, values.dtype, length), (X, y, weights))
    return task._replace(pool=pool._replace(rows=pool.rows._replace(X=X, y=y, weights=weights)))


def with_more_columns(recipe: Recipe, task: Task, is_brief: bool) -> Task:
    """And more rows in the triangle. Each only where that changes no step, and copies little."""
    problem, preconditioner, settings = task.problem, task.preconditioner, task.settings
    X, root = problem.X, preconditioner.root
    is_timed = recipe.on_rows and settings.loss.is_quadratic  # the user asked for steps on these very rows
    if not isinstance(X, np.ndarray) or root is None or is_timed or X.size > 2 * _MOST_VALUES:
        return task
    n, r, targets, least = X.shape[1], len(root), problem.y.shape[1], _LEAST_BRIEF_COLUMNS if is_brief else 1
    is_alike = recipe.method.traits.treats_entries_alike
    if is_alike and task.pool is None and task.validation is None and n <= _MOST_COLUMNS:
        n = _padded_size(n, least)
    if is_alike or recipe.precondition != "whiten":  # whitened, φ has an entry for each row of the triangle
        r = min(max(_power_of_two(r), _LEAST_TRIANGLE_ROWS), n)
    if np.ndim(problem.ones):  # compressed: a row for the means, one for what is unexplained, and the triangle
        m = max(r + 2, len(X))
        problem = problem._replace(y=_enlarged(problem.y, m, targets), ones=_enlarged(problem.ones, m, 1))
    problem = problem._replace(
        X=_enlarged(X, len(problem.y), n),
        penalty=jax.tree.map(lambda values: _enlarged(values, n, 1) if np.ndim(values) else values, problem.penalty),
    )
    preconditioner = preconditioner._replace(
        mean=_enlarged(preconditioner.mean, n),
        spread=_enlarged(preconditioner.spread, n),
        root=_enlarged(root, r, n),
        whitener=_enlarged(preconditioner.whitener, n, r),
        optimum=None,  # the loop reads none of these three, and their types must not cause a compilation
        amplification=1.0,
        rounding=0.0,
        undetermined=_enlarged(preconditioner.undetermined, n + 1),
    )
    if settings.theta0 is not None:
        settings = settings._replace(theta0=_enlarged(settings.theta0, *settings.theta0.shape[:-2], n + 1, targets))
    return task._replace(problem=problem, preconditioner=preconditioner, settings=settings)


def trimmed(result: Result, features: int) -> Result:
    """Without the slopes of the padding."""
    history = result.history and result.history._replace(theta=result.history.theta[..., : features + 1, :])
    ties = None if result.ties is None else result.ties[..., :features]
    may_move = None if result.may_move is None else result.may_move[..., :features, :]
    return result._replace(theta=result.theta[..., : features + 1, :], history=history, ties=ties, may_move=may_move)


def _padded_size(size: int, least: int) -> int:
    whole = _power_of_two(max(size, least))
    if whole <= _DOUBLING_COLUMNS:
        return whole
    step = whole // 8
    return -(-size // step) * step


def _power_of_two(size: int) -> int:
    """The least that is at least this size."""
    return 1 << (size - 1).bit_length()


def _enlarged(values: Any, *shape: int) -> np.ndarray:
    """`np.pad` would take twenty times as long."""
    enlarged = np.zeros(shape, values.dtype)
    enlarged[tuple(map(slice, values.shape))] = values
    return enlarged
