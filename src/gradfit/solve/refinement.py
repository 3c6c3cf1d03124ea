"""Preconditioned descent steps whose gradient comes from the rows themselves, to win back what the factor lost."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from gradfit.core.by_hand import gradient_sums, residuals
from gradfit.core.cost import Array
from gradfit.core.doubled import Doubled, Sliced, rounded
from gradfit.core.preconditioning import reciprocal
from gradfit.data.blocks import CACHE_VALUES, add, fold, shifted
from gradfit.data.compression import FINAL_LOSS, Origin, find_origin
from gradfit.data.rows import EPS, Rows, is_sparse
from gradfit.solve.whitening import Whitening

_MOST_PASSES = 12
_DOUBLED_GAIN = 2.0**-36


class Refined(NamedTuple):
    theta: np.ndarray
    costs: np.ndarray
    steps: int
    error: float


def refine(theta: np.ndarray, parts: Iterable[Rows], weight: float, whitening: Whitening, l2: float) -> Refined:
    """`parts` is read once for each step."""
    geometry, floor = whitening.geometry, whitening.error(theta, rounding=0)
    only = parts[0] if isinstance(parts, list) else None
    is_small = only is not None and only.is_small
    origin = None if only is None or is_small or floor > FINAL_LOSS else find_origin(only)
    goal = FINAL_LOSS
    if origin is None:  # a small fit aims past the last digit, so that its small coefficients get theirs too
        floor, goal = floor * _DOUBLED_GAIN, EPS * (1e-6 if is_small else 1)
    offset = float(abs(geometry.mean * reciprocal(geometry.spread)).max())
    contraction = min((whitening.rounding + EPS * (1 + offset)) * whitening.amplification, 1)

    exact, unit = Doubled(theta, np.zeros_like(theta)), geometry.unit
    steps, previous = 0, np.inf
    while True:
        gradient, squares = _gradient(exact, parts, weight, l2, origin, unit)
        gradient[0] *= whitening.has_intercept
        whitened = geometry.whitened.gradient(gradient)
        step = geometry.whitened.theta(whitened) * unit
        with np.errstate(over="ignore"):
            costs = (squares * unit * unit + (l2 * exact.high[1:] * exact.high[1:]).sum(axis=0)) / 2
        size, error = abs(whitened).max(), float(geometry.relative_error(step, exact.high))
        if not size < previous / 2:  # what is left is rounding, or the factor is too poor to lead anywhere
            break
        exact, steps = exact - step, steps + 1
        with np.errstate(over="ignore", invalid="ignore"):
            costs = (costs - (whitened**2).sum(axis=0) * unit * unit / 2).clip(min=0)
        error, previous = error * max(contraction, 2 * size / previous), size
        # Centring the gradient cancels each mean times the mean residual, which is small only from the next step on.
        error += EPS * offset * whitening.amplification * float((abs(whitened[0]) / geometry.slope_size(theta)).max())
        if error <= goal or steps == _MOST_PASSES:
            break
    return Refined(exact.high, costs, steps, max(error, floor, EPS / 2))


def mean_squares(theta: np.ndarray, rows: Rows) -> np.ndarray:
    """The weighted mean of each target's squared residuals."""
    if is_sparse(rows.X):
        return _squares(residuals(theta, rows.X, rows.y), rows.weights) / rows.weight
    exact, unit = Doubled(theta, np.zeros_like(theta)), np.ones(theta.shape[1])
    return _gradient(exact, [rows], rows.weight, 0.0, find_origin(rows), unit)[1]


def exact_mean_squares(theta: np.ndarray, rows: Rows) -> Doubled:
    """For a few rows."""
    X, y, weights = _sliced(*rows.block(0, len(rows)), 1.0)
    return _squares(residuals(Doubled(theta, np.zeros_like(theta)), X, y), weights) * np.array(1 / rows.weight)


def _gradient(
    theta: Doubled, parts: Iterable[Rows], weight: float, l2: float, origin: Origin | None, unit: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """∇J and the mean squared residual, with y in the given unit. Without an origin, in doubled precision."""
    theta = Doubled(theta.high / unit, theta.low / unit)
    if not 1e-50 < weight < 1e50:  # such weights could take the sums out of range
        weight, exponent = math.frexp(weight)
        parts = (replace(rows, weights=np.ldexp(np.asarray(rows.weights), -exponent)) for rows in parts)
    if origin is None:
        first, rest, squares = _total(parts, _doubled_sums, theta, unit)
    else:
        about = theta.high.copy()
        about[0] += 0 if origin.X is None else origin.X @ about[1:]
        about[0] -= 0 if origin.y is None else origin.y / unit
        first, rest, squares = _total(parts, _plain_sums, about, unit, origin)
        rest = rest if origin.X is None else rest + origin.X[:, None] * first
    if l2:
        rest = theta[1:] * np.array(l2 * weight) + rest
    return np.concatenate([rounded(first)[None], rounded(rest)]) / weight, squares / weight


def _total(parts: Iterable[Rows], kernel: Any, *arguments: Any) -> tuple[Any, ...]:
    values = CACHE_VALUES // 2 if kernel is _doubled_sums else CACHE_VALUES * 4
    return reduce(add, (fold(rows, kernel, *arguments, block_values=values) for rows in parts if len(rows)))


def _plain_sums(X: Array, y: Array, weights: Array | None, theta: Array, unit: Array, origin: Origin) -> Any:
    return _sums(theta, shifted(X, origin.X), shifted(y, origin.y) / unit, weights)


def _doubled_sums(X: Array, y: Array, weights: Array | None, theta: Doubled, unit: Array) -> Any:
    return _sums(theta, *_sliced(X, y, weights, unit))


def _sums(theta: Array, X: Array, y: Array, weights: Array | None) -> tuple[Array, Array, Array]:
    residual = residuals(theta, X, y)
    return *gradient_sums(residual, X, weights), _squares(rounded(residual), weights)


def _squares(residual: Array, weights: Array | None) -> Array:
    return (residual * (residual if weights is None else residual * weights)).sum(axis=0)


def _sliced(X: Array, y: Array, weights: Array | None, unit: Array) -> tuple[Sliced, Array, Array | None]:
    X, y = shifted(X, None), shifted(y, None)
    if weights is not None:  # rows of no weight must not set the scale of the slices
        weights = shifted(weights, None)
        X, y = X * (weights > 0), y * (weights > 0)
    return Sliced.of(X), y / unit, weights
