"""Automatic derivatives against hand-derived ones, finite differences, and the user's own."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradfit.core import by_hand
from gradfit.core.checks import checked_dtype
from gradfit.core.cost import Array
from gradfit.core.cost import cost as our_cost
from gradfit.core.factor import column_norms
from gradfit.core.options import Options
from gradfit.core.rounding import EPS
from gradfit.data.blocks import fold
from gradfit.data.rows import Rows
from gradfit.data.schema import Schema
from gradfit.data.sources import Source
from gradfit.limits import MAX_VERIFIED_COLUMNS
from gradfit.solve.compiling import host_jit
from gradfit.studies.report import Check, Report

_POINTS = 5
_STEP = 2.0**-17  # about the cube root of float64's precision


def verify(
    X: Any,
    y: Any = None,
    gradient: Callable[..., Array] | None = None,
    *,
    cost: Callable[..., Array] | None = None,
    l2: float = 0.0,
    points: Any = None,
    dtype: Any = None,
    seed: int = 0,
    **reading: Any,
) -> Report:
    """Check derivatives at several points, with tolerances that follow the dtype and the scale of the data.

    `gradient(theta, X, y)` is one to check, of gradfit's cost or of `cost(theta, X, y)`, a JAX function. It gets
    NumPy arrays. `points` replaces the default θ = 0 and four seeded ones. The data is as for `fit`.

    >>> verify([1, 2, 4], [3, 5, 8], gradient=lambda theta, x, y: 0 * theta).ok
    False
    """
    Options(l2=l2, seed=seed)
    with jax.enable_x64(True):
        rows = Source(X, y, **reading).open(revisited=True)
        assert isinstance(rows, Rows)
        _check(rows, has_own_cost=cost is not None, l2=l2)
        dtype = checked_dtype(dtype or (np.float32 if rows.precision > EPS else np.float64))
        matrix, target, weights = jax.tree.map(lambda values: np.asarray(values, dtype), rows.block(0, len(rows)))
        data = (matrix[:, 0] if rows.schema is None and np.ndim(X) == 1 else matrix, target[:, 0])
        names = ["intercept", *(rows.schema or Schema.unnamed(rows.features, 1)).terms]
        rows = Rows(matrix, target, weights)
        scales = _parameter_scales(rows)
        if points is None:
            points = np.random.default_rng(seed).standard_normal((_POINTS, len(scales))) * scales
            points[0] = 0
        points = np.array(points, dtype, ndmin=2)
        if cost is not None and points.shape[1] != len(names):
            names, scales = [f"theta[{j}]" for j in range(points.shape[1])], np.ones(points.shape[1])

        arguments = jax.device_put(data if cost else (*data, weights, dtype(l2)))
        automatic, differences, costs = _derivatives(cost or our_cost, points, scales, arguments)
        rounding = (8 + math.sqrt(len(rows)) / 2) * np.finfo(dtype).eps  # of a sum over the rows
        if cost is None:
            hessians = np.asarray(_automatic_hessians(points, *arguments))
            sizes, checks = _by_hand(rows, l2, points, (automatic, hessians), rounding)
        else:  # the terms of an unknown cost are out of sight, so judge their size by its own
            sizes = np.broadcast_to(abs(automatic).max(axis=0) + abs(costs).max() / scales, automatic.shape)
            checks = []
    coarse, fine = differences[0], differences[-1]
    slack = 4 * abs(coarse - fine) + 1e3 * EPS * abs(costs)[:, None] / (_STEP * scales)
    slack += (rounding + (1e-5 if cost else 1e-9)) * sizes  # a kink within the step makes differences inexact
    checks.append(Check("Finite differences against autodiff", fine, automatic, slack))
    if gradient is not None:
        theirs = np.stack([_call(gradient, theta, data) for theta in points])
        checks.append(Check("Your gradient against autodiff", theirs, automatic, rounding * sizes))
    return Report(names, points, checks)


def _check(rows: Rows, has_own_cost: bool, l2: float) -> None:
    if not rows.used or rows.y.shape[1] != 1:
        raise ValueError("verify needs one target and at least one row")
    if rows.features > MAX_VERIFIED_COLUMNS:
        raise ValueError(f"verify takes at most {MAX_VERIFIED_COLUMNS:,} columns, not {rows.features:,}")
    if has_own_cost and (l2 or rows.weights is not None):
        raise ValueError("weights and l2 belong to gradfit's cost; put them inside your own")
    rows.require_finite()


def _parameter_scales(rows: Rows) -> np.ndarray:
    """Sizes at which each parameter moves the hypothesis by about as much as y."""

    def block_norms(X: np.ndarray, y: np.ndarray, _: Any) -> np.ndarray:
        return column_norms(np.concatenate([y, np.ones_like(y), X], axis=1, dtype=np.float64))

    norms = fold(rows, block_norms, combine=np.hypot)
    norms[norms == 0] = norms[1]
    return norms[0] / norms[1:]


def _derivatives(cost: Callable[..., Array], points: np.ndarray, scales: np.ndarray, data: Any) -> list[np.ndarray]:
    try:
        results = [np.asarray(part) for part in _compiled_derivatives(cost, points, scales, data)]
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError):
        raise ValueError("cost must be a JAX function that can be traced: use jax.numpy in place of numpy") from None
    except Exception as error:
        raise _failure("cost", error, points[0], data[0]) from error
    if not np.isfinite(results[2]).all():
        raise ValueError("the cost is not finite at some of the points; pass others with points=")
    return results


@partial(host_jit, static_argnums=0)
def _compiled_derivatives(cost: Callable[..., Array], points: Array, scales: Array, data: Any) -> tuple[Array, ...]:
    """Gradients in the data's dtype; central differences at two step sizes, always in float64; the costs."""
    with jax.default_matmul_precision("highest"):
        costs, gradients = jax.vmap(jax.value_and_grad(lambda theta: cost(theta, *data)))(points)
        precise = jax.tree.map(lambda values: values.astype(jnp.float64), data)

        def difference(step: Array, theta: Array, index: Array) -> Array:
            move = jnp.zeros(len(theta)).at[index].set(step * scales[index])
            return (cost(theta + move, *precise) - cost(theta - move, *precise)) / (2 * move[index])

        shape = (1 if cost is our_cost else 2, *points.shape)  # on a quadratic any step is exact
        halved, point, index = jnp.indices(shape).reshape(3, -1)
        cases = (_STEP / (1 + halved), points[point], index)
        return (gradients, jax.lax.map(lambda case: difference(*case), cases, batch_size=32).reshape(shape), costs)


@host_jit
def _automatic_hessians(points: Array, *data: Any) -> Array:
    return jax.vmap(lambda theta: jax.hessian(our_cost)(theta, *data))(points)


def _by_hand(
    rows: Rows, l2: float, points: np.ndarray, automatic: tuple[np.ndarray, np.ndarray], rounding: float
) -> tuple[np.ndarray, list[Check]]:
    """Also the size of each gradient entry: the same sums, with nothing left to cancel."""

    def sums(X: Array, y: Array, weights: Array | None, theta: Array) -> tuple[Array, Array]:
        gradient = np.vstack(by_hand.gradient_sums(by_hand.residuals(theta, X, y), X, weights))
        return gradient.T, by_hand.hessian_sums(X, weights)

    def signed_and_not(X: Array, y: Array, weights: Array | None) -> tuple[Array, ...]:
        return *sums(X, y, weights, points.T), *sums(abs(X), -abs(y), weights, abs(points.T))

    means = (total / rows.weight for total in fold(rows, signed_and_not, least_rows=4 * rows.features))
    penalty = l2 * (np.arange(points.shape[1]) > 0)
    penalties = (penalty * points, np.diag(penalty), penalty * abs(points), np.diag(penalty))
    gradients, hessian, sizes, hessian_size = map(np.add, means, penalties)
    every_entry = Check("", *np.broadcast_arrays(hessian, automatic[1], rounding * hessian_size))
    worst = every_entry.excess.argmax(axis=2)[..., None]
    return sizes, [
        Check("Hand-derived gradient against autodiff", gradients, automatic[0], rounding * sizes),
        Check(
            "Hand-derived Hessian against autodiff, the worst entry of each row",
            *(np.take_along_axis(entries, worst, axis=2)[..., 0] for entries in every_entry[1:]),
        ),
    ]


def _failure(function: str, error: Exception, theta: np.ndarray, X: np.ndarray) -> ValueError:
    given = f"theta {theta.shape}, the intercept first, and X {X.shape}, with no column of ones"
    return ValueError(f"the {function} raised {error!r}; it was given {given}")


def _call(gradient: Callable[..., Array], theta: np.ndarray, data: tuple[np.ndarray, ...]) -> np.ndarray:
    try:
        result = np.asarray(gradient(theta.copy(), *(values.copy() for values in data)), np.float64)
    except Exception as error:
        raise _failure("gradient", error, theta, data[0]) from error
    if result.size != theta.size:
        raise ValueError(f"gradient must return {theta.size} values, one for each entry of theta, not {result.size}")
    return result.ravel()
