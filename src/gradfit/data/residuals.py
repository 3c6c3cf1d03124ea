"""The squared loss's derivatives as the textbook works them out, and their sums in float64 or doubled precision.

These serve where JAX can't: on NumPy and SciPy, and in doubled precision.
"""

import math
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from gradfit.core.cost import Problem, predictions
from gradfit.core.penalty import Penalty
from gradfit.data.blocks import CACHE_VALUES, add, fold, shifted
from gradfit.data.moments import Origin, find_origin
from gradfit.data.rows import Rows, is_sparse
from gradfit.linalg import Array, Scalar, namespace
from gradfit.linalg.doubled import Doubled, Sliced, exact_bits

_SAFE_WEIGHTS = (1e-50, 1e50)  # a total outside this range could take the sums out of float64's


def residuals(theta: Array, X: Array, y: Scalar) -> Array:
    """r = h(x) − y."""
    return X.dot(theta[1:]) + theta[:1] - y  # unlike @, dot lets other threads run however small the result


def gradient_sums(residual: Array, X: Array, weights: Array | None) -> tuple[Array, Array]:
    """Σ w·r and Σ w·r·x, which are ∂J/∂θ₀ and ∂J/∂θⱼ times Σ w."""
    weighted = residual if weights is None else residual * weights
    return weighted.sum(axis=0), X.T.dot(weighted)


def sum_of_squares(residual: Array, weights: Array | None) -> Array:
    """Σ w·r², which is 2J times Σ w."""
    return namespace(residual).vecdot(residual.T, (residual if weights is None else residual * weights).T)


def gradient_on_a_factor(theta: Array, problem: Problem) -> tuple[Array, Array]:
    """∇J, and the mean squared residual, from compressed rows."""
    residual = predictions(theta, problem.X, problem.ones) - problem.y
    design = namespace(theta).hstack([problem.ones, problem.X])
    return design.T @ residual + problem.penalty.gradient(theta), sum_of_squares(residual, None)


def mean_squares(theta: np.ndarray, rows: Rows) -> np.ndarray:
    """The weighted mean of each target's squared residuals."""
    rows = rows.with_weights_in_range()
    if is_sparse(rows.X):
        return np.asarray(sum_of_squares(residuals(theta, rows.X, rows.y), rows.weights)) / rows.weight
    origin = find_origin(rows)
    return fold(rows, _squares, _about(origin, theta, 1.0), origin, block_values=CACHE_VALUES * 4)[0] / rows.weight


def exact_mean_squares(theta: np.ndarray, rows: Rows) -> Doubled:
    """For a few rows."""
    rows = rows.with_weights_in_range()
    X, y, weights = rows.block(0, len(rows))
    residual = sliced_design(X, weights).dot(Doubled.of(theta)) - _masked(y, weights)
    weighted = residual if weights is None else residual * shifted(weights, None)
    return (residual * weighted).sum(axis=0) * np.array(1 / rows.weight)


def exactly_transformed(rows: Rows, basis: np.ndarray, theta: np.ndarray) -> Rows:
    """[1 X]·basis in place of X, and what θ leaves of y, each rounded only at the end."""
    size, parts = max(CACHE_VALUES // rows.width, 16), []
    for start in range(0, len(rows), size):
        X, y, weights = rows.block(start, start + size)
        design = sliced_design(X, weights)
        parts.append((design.dot(Doubled.of(basis)).high, (design.dot(Doubled.of(-theta)) + _masked(y, weights)).high))
    X, y = map(np.concatenate, zip(*parts, strict=True))
    return Rows(X, y, rows.weights)


def sliced_design(X: Array, weights: Array | None) -> Sliced:
    """[1 X], for products in doubled precision. With the ones inside, the intercept needs no sums of its own."""
    xp = namespace(X)
    return Sliced.of(_masked(xp.concatenate([xp.ones((len(X), 1)), X], axis=1, dtype=np.float64), weights))


def _masked(values: Array, weights: Array | None) -> Array:
    """Rows of no weight must not set the scale of the slices."""
    values = shifted(values, None)
    return values if weights is None else namespace(values).where(weights > 0, values, 0)


def gradient_and_mean_squares(
    theta: Doubled, data: Rows | Iterable[Rows], weight: float, penalty: Penalty, origin: Origin | None, unit: Array
) -> tuple[Doubled, np.ndarray]:
    """∇J and the mean squared residual, with y in the given unit. Without an origin, in doubled precision."""
    theta, parts = Doubled(theta.high / unit, theta.low / unit), [data] if isinstance(data, Rows) else data
    if not _SAFE_WEIGHTS[0] < weight < _SAFE_WEIGHTS[1]:
        weight, exponent = math.frexp(weight)
        parts = (rows.reweighted(-exponent) for rows in parts)
    if origin is None:  # the slices are several copies of a block, so the blocks are smaller
        sums, squares = _total(parts, CACHE_VALUES // 2, _doubled_sums, theta, unit)
    else:
        first, rest, squares = _total(
            parts, CACHE_VALUES * 4, _plain_sums, _about(origin, theta.high, unit), unit, origin
        )
        sums = Doubled.of(np.vstack([first, rest if origin.X is None else rest + origin.X[:, None] * first]))
    if penalty.has_ridge:
        sums = penalty.gradient(theta) * np.array(weight) + sums
    return sums / weight, squares / weight


def doubled_gain(rows: int) -> float:
    """The share of float64's rounding that a gradient in doubled precision keeps."""
    return 4.0 ** -exact_bits(min(max(rows, 128), CACHE_VALUES // 4))


def _about(origin: Origin, theta: Array, unit: Scalar) -> np.ndarray:
    """θ for the rows less this origin."""
    moved = np.array(theta)
    moved[0] += 0 if origin.X is None else origin.X @ moved[1:]
    moved[0] -= 0 if origin.y is None else origin.y / unit
    return moved


def _squares(X: Array, y: Array, weights: Array | None, theta: Array, origin: Origin) -> tuple[Array]:
    return (sum_of_squares(residuals(theta, shifted(X, origin.X), shifted(y, origin.y)), weights),)


def _total(parts: Iterable[Rows], block_values: int, kernel: Any, *arguments: Any) -> tuple[Any, ...]:
    return reduce(add, (fold(rows, kernel, *arguments, block_values=block_values) for rows in parts if len(rows)))


def _plain_sums(X: Array, y: Array, weights: Array | None, theta: Array, unit: Array, origin: Origin) -> Any:
    X = shifted(X, origin.X)
    residual = residuals(theta, X, shifted(y, origin.y) / unit)
    return *gradient_sums(residual, X, weights), sum_of_squares(residual, weights)


def _doubled_sums(X: Array, y: Array, weights: Array | None, theta: Doubled, unit: Array) -> Any:
    design = sliced_design(X, weights)
    residual = design.dot(theta) - _masked(y, weights) / unit
    weighted = residual if weights is None else residual * shifted(weights, None)
    return design.T.dot(weighted), sum_of_squares(residual.high, weights)
