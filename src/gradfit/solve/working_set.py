"""A lasso or a bounded fit on very many columns: fit a few, and add those that the gradient pulls away from zero."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from gradfit.core.losses import Loss, as_loss
from gradfit.core.penalty import Penalty
from gradfit.data.blocks import fold, shifted
from gradfit.data.moments import column_spreads
from gradfit.data.residuals import residuals
from gradfit.data.rows import Rows, is_sparse
from gradfit.data.source import Source
from gradfit.errors import MAX_FALLBACK_COLUMNS
from gradfit.linalg import EPS, Array, absolute, as_step, namespace
from gradfit.solve import Plan
from gradfit.solve.on_rows import HostProducts
from gradfit.solve.running import Solution, solved
from gradfit.spec import Spec
from gradfit.support.programs import compiled

_FIRST_COLUMNS = 128  # so few cost less to fit than a pass over the others does
_GROWTH = 1.5  # at least this many times the columns in use
TIE = 1e-9  # of l1: a column this near to being pulled joins too, so that a tie is seen
_PERFECT = 1e3 * EPS  # of y's size: residuals below this leave a gradient of nothing but rounding


def by_working_set(source: Source, plan: Plan) -> Solution:
    rows, (spec, _, controls), n = source.data, plan, source.shape.features
    penalty, gradients = spec.penalty(n, partial(column_spreads, rows)), Gradients(rows, spec)
    kinks, start = penalty.kinks, controls.start((n + 1, rows.y.shape[1]), np.float64)
    theta = np.zeros((n + 1, rows.y.shape[1])) if start is None else np.array(start)
    theta[1:] = kinks.clipped(theta[1:])
    found: Solution | None = None
    steps, cost = controls.steps_done, np.inf
    while True:
        gradient = gradients.at(theta, found.source.data, found.columns) if found else gradients.at(theta)
        pull = (kinks.pull(theta[1:], gradient) + TIE * kinks.l1).max(axis=1)
        kept = np.flatnonzero(theta[1:].any(axis=1))
        if found:
            if found.result.status.name == "max_steps" or not (np.delete(pull, found.columns) > 0).any():
                return found._replace(prepared=found.prepared._replace(penalty=penalty))
            if not found.result.cost < cost:  # idle columns go only while the cost falls, or they could cycle
                kept = found.columns
            steps, cost = int(found.result.steps), float(found.result.cost)
        found = _fit_some(rows, plan, penalty, next_columns(kept, pull), theta, steps)
        if found.result.status.name == "diverged":
            return found
        theta = widened(np.asarray(found.result.theta, np.float64), found.columns, n)


class Gradients:
    """Of the loss in every slope, at a θ whose slopes are mostly 0. Each takes one read of X, where it lies."""

    def __init__(self, rows: Rows, spec: Spec) -> None:
        self._rows, self._spec = rows.with_weights_in_range(), spec
        self._host = HostProducts(rows) if rows.on_host or is_sparse(rows.X) else None

    def at(self, theta: np.ndarray, some: Rows | None = None, columns: np.ndarray | None = None) -> np.ndarray:
        """`some` holds the rows in these `columns`, if they are at hand. They include every slope that isn't 0."""
        rows, xp = self._rows, namespace(self._rows.y)
        if columns is None:
            columns = np.flatnonzero(theta[1:].any(axis=1))
        y = xp.tile(shifted(rows.y, None), theta.shape[1] // rows.y.shape[1])  # several θ may lie side by side
        shares = (xp.ones((len(y), 1)) if rows.weights is None else shifted(rows.weights, None)) / rows.weight
        with np.errstate(all="ignore"):
            residual = residuals(
                theta[np.append(0, columns + 1)], (rows.with_columns(columns) if some is None else some).X, y
            )
            slopes = shares * residual
            if not self._spec.is_squared:
                slopes = xp.asarray(_loss_slopes(as_loss(self._spec.loss), residual, shares))
            if self._spec.intercept:  # the intercept has settled, or will; this keeps offsets out of the gradient
                slopes = slopes - shares * slopes.sum(axis=0)
            gradient = self._transposed_product(slopes)
        if not np.isfinite(gradient).all():
            rows.require_finite()
            raise ValueError("the values are too large for float64 arithmetic; rescale X and y")
        is_perfect = absolute(shares * residual).max() <= _PERFECT * absolute(shares * y).max()
        return np.zeros_like(gradient) if is_perfect else gradient

    def _transposed_product(self, vectors: Array) -> np.ndarray:
        if self._host is None:
            return fold(replace(self._rows, y=vectors, weights=None), _block_product)[0]
        out = np.empty((self._rows.features, vectors.shape[1]))
        self._host.backward(out, np.asarray(vectors))
        return out


@compiled
def _loss_slopes(loss: Loss, residual: Array, shares: Array) -> Array:
    return jax.grad(lambda residual: loss.mean(residual, shares, 1.0).sum())(residual)


def _block_product(X: Array, vectors: Array, weights: None) -> tuple[Array]:
    return ((vectors.T @ shifted(X, None)).T,)


def next_columns(kept: np.ndarray, pull: Array) -> np.ndarray:
    """Those and the most strongly pulled. The size is a power of two, so that few sizes compile."""
    size = min(max(1 << int(_GROWTH * len(kept)).bit_length(), _FIRST_COLUMNS), len(pull), MAX_FALLBACK_COLUMNS)
    if len(kept) >= MAX_FALLBACK_COLUMNS:
        raise ValueError(f"with l1 or bounds, at most {MAX_FALLBACK_COLUMNS:,} slopes can be other than 0; raise l1")
    priority = np.array(pull)
    priority[kept] = np.inf
    return np.sort(np.argpartition(-priority, size - 1)[:size])


def _fit_some(rows: Rows, plan: Plan, penalty: Penalty, columns: np.ndarray, theta: np.ndarray, steps: int) -> Solution:
    l2, (l1, lower, upper) = penalty.of_slopes(columns)
    spec = Spec(
        plan.spec.loss, plan.spec.intercept, l1[:, 0], np.ravel(l2) if np.ndim(l2) else l2, (lower[:, 0], upper[:, 0])
    )
    controls = replace(
        plan.controls, theta0=theta[np.append(0, columns + 1)], max_steps=plan.step_limit - steps, resume=None
    )
    found = solved(Source(rows.with_columns(columns)), spec, plan.route.inner, controls)
    return found._replace(
        result=found.result._replace(steps=as_step(steps + found.result.steps)), state=None, columns=columns
    )


def widened(theta: np.ndarray, columns: np.ndarray, features: int) -> np.ndarray:
    wide = np.zeros((features + 1, *theta.shape[1:]), theta.dtype)
    wide[np.append(0, columns + 1)] = theta
    return wide
