"""A smooth loss by Newton's method, damped where it overshoots (Levenberg, 1944). Each step is one pass over the rows.

If the loss estimates a scale σ, that is one more parameter, whose column is minus the residuals over σ.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradfit.core.losses import Loss, as_loss
from gradfit.data.blocks import CACHE_VALUES, fold
from gradfit.data.moments import stacked_columns
from gradfit.data.rows import Rows
from gradfit.data.source import Found, Source, Subset
from gradfit.linalg import EPS, Array, namespace, typical_size
from gradfit.methods.interior import takes_part
from gradfit.solve import Plan
from gradfit.solve.host_loop import Visit
from gradfit.solve.robust.frame import Frame, resistant_point
from gradfit.support.jax_settings import own_settings
from gradfit.support.programs import compiled

_BLOCK_ROWS = 4_096  # the loss is compiled for this many residuals, or a power of two times it
_DAMPING = (1e-2, 1e8)  # the first, and the one past which no step will help
_FLAT = 1e-11  # of the usual curvature: less is rounding
_BALANCED = 1e-13  # of the loss's usual slope: a gradient below this is rounding
_OVERSHOOT = 0.9  # of the slope at a step's start: a steeper rise at its end means that it went too far
_SCALE_FALL = 10  # the most that σ falls in one step
_INTERPOLATES = 1e-9  # of y's size: a start with smaller residuals tells nothing of σ
_FIRST_SCALE = 1e-2  # which then starts at this
_AT_ITS_BEST = 1e-2  # of σ
_NO_SCALE = 1e-13  # of y's size: so many rows are then fitted exactly that σ is 0
_GAIN = 1e-5  # of the cost: a smaller fall is a crawl along a corner
_PATIENCE = 40  # passes without a gain


class Local(NamedTuple):
    """The cost near a point, in whitened coordinates with σ last."""

    cost: float
    gradient: np.ndarray
    hessian: np.ndarray
    usual_slope: float
    usual_curvature: float  # that of a quadratic with those slopes, which is positive even where the loss's is not


def by_newton(source: Source, frame: Frame, sample: Subset, start: np.ndarray | None, plan: Plan) -> Iterator[Visit]:
    """If the loss's scale vanishes, its last visit has a scale of 0."""
    loss, tol, steps = as_loss(plan.spec.loss), plan.controls.tolerance(), plan.controls.steps_done
    basis, point = _basis(frame, loss), resistant_point(frame, sample, plan) if start is None else start
    scale = 1.0
    if loss.estimates_scale:
        residuals = frame.intercept * point[0] + sample.values @ np.append(point[1:], -1)
        scale = min(float(typical_size(residuals[:, None], None)[0]), frame.y_scale)
        scale = scale if scale > _INTERPOLATES * frame.y_scale else _FIRST_SCALE * frame.y_scale
    point = np.append(point, scale)
    here, damping, idle, least_error = _local(source, frame, loss, basis, point), 0.0, 0, np.inf
    gained_cost = here.cost
    while np.isfinite(here.cost + here.gradient.sum()):
        newton, findings = basis @ _step(here, frame, basis, 0.0, loss), {}
        error = frame.error(newton[:-1], point[:-1])
        idle, least_error = 0 if error < least_error / 2 else idle + 1, min(error, least_error)
        if not abs(newton[-1]) <= tol**0.5 * point[-1] + _NO_SCALE * frame.y_scale:  # σ has yet to settle
            error = max(error, tol)
        if error < tol:  # the last step is too short to need a check
            _, curvatures, directions = _principal(here, frame, basis)
            point, flat = point + newton, directions[:, curvatures < _FLAT]
            findings["ties"] = takes_part(basis[1:-1], flat @ flat.T) & (here.usual_slope > 0)
        yield frame.visit(
            steps, point[:-1], here.cost, error, scale=point[-1:] if loss.estimates_scale else None, **findings
        )
        if damping > _DAMPING[1] or idle > _PATIENCE:
            return

        direction = _guarded_step(here, frame, basis, damping, loss, scale=point[-1])
        if not np.isfinite(direction).all():
            damping, idle = max(10 * damping, _DAMPING[0]), idle - 1
            continue
        direction /= max(-(basis @ direction)[-1] / point[-1] / (1 - 1 / _SCALE_FALL), 1)
        there = _local(source, frame, loss, basis, point + basis @ direction)
        has_not_risen = there.cost <= here.cost + 64 * EPS * abs(here.cost)  # one wild outlier can hide any change
        if has_not_risen and there.gradient @ direction <= _OVERSHOOT * abs(here.gradient @ direction):
            if there.cost < gained_cost - _GAIN * abs(gained_cost) or (basis @ direction)[-1] < -point[-1] / 2:
                idle, gained_cost = 0, there.cost
            point, here, damping, steps = point + basis @ direction, there, damping / 10, steps + 1
            if loss.estimates_scale and point[-1] < _NO_SCALE * frame.y_scale:
                yield frame.visit(steps, point[:-1], here.cost, scale=np.zeros(1))
                return
        else:
            damping = 4 * damping if damping > _FLAT else _DAMPING[0]
    yield frame.visit(steps, point[:-1], here.cost, np.nan if np.isfinite(here.cost) else np.inf)


def _basis(frame: Frame, loss: Loss) -> np.ndarray:
    """With σ as one more entry of the point, which moves only if the loss estimates it."""
    basis = np.pad(frame.basis, ((0, 1), (0, int(loss.estimates_scale))))
    basis[-1, -1] = loss.estimates_scale
    return basis


def _guarded_step(here: Local, frame: Frame, basis: np.ndarray, damping: float, loss: Loss, scale: float) -> np.ndarray:
    """σ falls fast only once θ is at its best for it. Otherwise the steps can jam in the corner at σ = 0."""
    step = _step(here, frame, basis, damping, loss)
    if not loss.estimates_scale or -scale / 2 < step[-1] < np.inf:
        return step
    held = here._replace(gradient=here.gradient[:-1], hessian=here.hessian[:-1, :-1])
    alone = _step(held, frame, basis[:, :-1], damping, loss)
    return step if np.linalg.norm(alone) <= _AT_ITS_BEST * scale else np.append(alone, 0)


def _step(here: Local, frame: Frame, basis: np.ndarray, damping: float, loss: Loss) -> np.ndarray:
    """Infinite if there is no minimum to step to."""
    if not here.usual_curvature > 0:  # no row has a slope
        return np.full(len(here.gradient), 0.0 if loss.is_convex and not here.gradient.any() else np.inf)
    unit, curvatures, directions = _principal(here, frame, basis)
    slopes, curvatures = directions.T @ (unit * here.gradient), curvatures + damping
    is_flat = curvatures < _FLAT
    if is_flat.any() and (
        not loss.is_convex or (abs(slopes[is_flat]) > _BALANCED * here.usual_slope * unit.max()).any()
    ):
        return np.full(len(slopes), np.inf)
    return -unit * (directions @ np.where(is_flat, 0, slopes / np.where(is_flat, 1, curvatures)))


def _principal(here: Local, frame: Frame, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A unit for each coordinate in which the usual curvature is 1, and in those the Hessian's eigenpairs."""
    ridge = np.append(frame.l2, 0) @ basis**2
    unit = ((here.usual_curvature or 1) * np.maximum(1 - ridge, EPS) + ridge) ** -0.5
    return unit, *np.linalg.eigh(here.hessian * unit * unit[:, None])


def _local(source: Source, frame: Frame, loss: Loss, basis: np.ndarray, point: np.ndarray) -> Local:
    arguments = (np.append(frame.preconditioner.mean, frame.y_centre), point, source.whole.weight)

    def look(rows: Rows) -> Found:
        size = _BLOCK_ROWS * (1 if rows.width > 16 else 2 if rows.width > 8 else 4) * rows.width
        return Found(fold(rows, _sums, loss, *arguments, block_values=min(size, 16 * CACHE_VALUES))[0])

    sums, size = source.total(look).sums, len(point)
    (cost, slope, curvature), gradient, hessian = sums[:3], sums[3 : 3 + size], sums[3 + size :].reshape(size, size)
    l2 = np.append(frame.l2, 0)
    with np.errstate(all="ignore"):
        hessian = basis.T @ (hessian + np.diag(l2)) @ basis
        return Local(
            cost=cost + frame.ridge_cost(point[:-1]),
            gradient=basis.T @ (gradient + l2 * point),
            hessian=np.nan_to_num(hessian, nan=0, posinf=0, neginf=0),
            usual_slope=slope,
            usual_curvature=curvature,
        )


def _sums(
    X: Array, y: Array, weights: Array | None, loss: Loss, origin: Array, point: Array, total: float
) -> tuple[Array]:
    xp, columns = namespace(X), stacked_columns(X, y, origin)
    shares = (xp.ones(len(y)) if weights is None else weights[:, 0].astype(np.float64)) / total
    residuals = xp.where(shares > 0, point[:-1].dot(columns[:-1]) - columns[-1], 0)
    found = _derivatives(loss, residuals, point[-1])
    (cost, usual_slope, usual, scale_slope), (slope, curvature, of_scale) = found[:4].dot(shares), found[4:]
    gradient = xp.append(columns[:-1].dot(shares * slope), scale_slope)
    if xp is np:
        columns[-1] = of_scale
    else:
        columns = columns.at[-1].set(of_scale)
    if loss.is_convex:  # in place, and as a product with its own transpose, which is twice as fast
        columns *= xp.sqrt(shares * xp.abs(curvature))
    hessian = columns.dot((columns if loss.is_convex else columns * (shares * curvature)).T)
    return (xp.concatenate([xp.array([cost, usual_slope, usual]), gradient, hessian.ravel()]),)


def _derivatives(loss: Loss, residuals: Array, scale: Array) -> Array:
    if not isinstance(residuals, np.ndarray):
        return _by_autodiff(loss, residuals, scale)
    size = max(_BLOCK_ROWS, 1 << (len(residuals) - 1).bit_length())
    padded = residuals if size == len(residuals) else np.resize(residuals, size)
    with own_settings():  # this may be one of the pass's own threads
        return np.asarray(_compiled_autodiff(loss, padded, scale))[:, : len(residuals)]


def _by_autodiff(loss: Loss, residuals: Array, scale: Array) -> Array:
    """For each residual: four terms to sum, and then its slope, its curvature and its entry in σ's column."""

    def costs(residuals: Array, scale: Array) -> Array:
        return loss.at_scale(residuals, scale) if loss.estimates_scale else loss.of(residuals[:, None])[:, 0]

    slope, curvature = jax.jvp(jax.grad(lambda at: costs(at, scale).sum()), (residuals,), (jnp.ones_like(residuals),))
    cost, scale_slope = costs(residuals, scale), jnp.zeros_like(residuals)
    if loss.estimates_scale:  # by hand, since autodiff's form cancels for a wild outlier
        scale_slope = (1 - slope**2) / 2
    usual = jnp.where(residuals == 0, jnp.nan_to_num(curvature, posinf=0), slope / residuals)
    of_scale = jnp.where(curvature != 0, -residuals / scale, 0)
    return jnp.array([cost, abs(slope), jnp.abs(usual), scale_slope, slope, curvature, of_scale])


_compiled_autodiff = compiled(_by_autodiff)
