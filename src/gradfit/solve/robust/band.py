"""A quantile fit to many rows, through a few (Portnoy and Koenker, 1997).

Only the rows in a band about a first fit may change sides. All those above the band act as one row, their mean, and so
do those below. That can only lower the cost, so if none of them does change sides, the small fit is the whole one's.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradfit.core.losses import Pinball, as_loss
from gradfit.core.result import Result
from gradfit.data.blocks import CACHE_VALUES, by_block, fold, shifted, weight_shares
from gradfit.data.given import merged
from gradfit.data.rows import Rows
from gradfit.data.source import Found, Source, Subset
from gradfit.linalg import EPS, Array, namespace
from gradfit.solve import Controls, Plan
from gradfit.solve.host_loop import Visit
from gradfit.solve.robust.frame import Frame
from gradfit.solve.running import solved

_STANDARD_ERRORS = 3.5  # of the first fit, that the band reaches on each side
_ROWS_ON_A_SIDE = 15  # of the first fit, for each parameter
_ROUGH_TOL = 1e-3  # for a fit that only places the next band
_BAND_VALUES = 2**21  # with more, the band is thinned, and a narrower one follows
_LARGEST_BAND_VALUES = 2**27  # 1 GB, that ties may widen it to
_NARROW_ROWS = 3_500  # in the band after Newton steps, at least
_BLOCK_VALUES = 2 * CACHE_VALUES
_PART_VALUES = 2**24  # of the band's rows that are gathered before it is thinned
_TIE = 1e-9  # of y's size: a smaller residual is on the fit
_USUAL_ROUNDS, _MOST_ROUNDS = 3, 30


def sample_size(rows: int, parameters: int, loss: Any) -> int:
    """Enough to start Newton steps from, which takes some rows on each side of the fit. Few rows are taken whole."""
    rarer_side = min(loss.over, loss.under) / (loss.over + loss.under) if isinstance(loss, Pinball) else 0.5
    size = max(1_024, int(parameters * max(90, _ROWS_ON_A_SIDE / rarer_side)))
    return rows if rows <= 4 * size else size


class _Band(NamedTuple):
    centre: np.ndarray
    width: float  # in residuals over the row's leverage
    cost: float  # at the centre, on all the rows
    rows: Subset  # with one for each side


def by_bands(source: Source, frame: Frame, sample: Subset, plan: Plan) -> Iterator[Visit]:
    loss, steps = as_loss(plan.spec.loss).of, plan.controls.steps_done
    assert isinstance(loss, Pinball)

    def fitted(rows: Subset, start: np.ndarray | None) -> tuple[np.ndarray, Result]:
        nonlocal steps
        tol = plan.controls.tol if rows.is_whole else _ROUGH_TOL
        controls = Controls(theta0=start, tol=tol, max_steps=plan.step_limit - steps, progress=False)
        result = solved(*frame.problem_of(rows, plan), plan.route.inner, controls).result
        steps += int(result.steps)
        return np.asarray(result.theta)[:, 0], result

    def last(cost: Any) -> Visit:
        return frame.visit(steps, point, cost, result.error, ties=result.ties, dual_square=result.dual_square)

    point, result = fitted(sample, None)
    if sample.is_whole:
        yield last(result.cost)
        return

    parameters, total = len(point), source.whole.rows
    variance = loss.over * loss.under / (loss.over + loss.under) ** 2 * parameters
    share = 2 * _STANDARD_ERRORS * math.sqrt(variance / len(sample.weights))
    wide_share, narrow_share = share, max(_NARROW_ROWS, 3 * math.sqrt(total * parameters)) / total
    if narrow_share < share and (polished := _polished(source, frame, loss, sample, point, share)) is not None:
        point, share = polished, narrow_share
    most, band = max(_BAND_VALUES // parameters, int(8 * math.sqrt(total * parameters))), None
    for rounds in range(1, _MOST_ROUNDS + 1):
        nearer = _band(source, frame, loss, point, _width(frame, sample, point, share), most)
        if band is not None and nearer.cost > band.cost * (1 + 64 * EPS):  # the last band was too narrow to trust
            share = max(2 * share, wide_share / 2)
            nearer = _band(source, frame, loss, band.centre, _width(frame, sample, band.centre, share), most)
        band = nearer
        yield frame.visit(steps, band.centre, band.cost)
        point, result = fitted(band.rows, band.centre)
        if band.rows.is_whole:
            view = _View.of(source, frame, loss)
            cost, crossed = _summed(source, _crossings, view, band.centre, band.width, point)
            if not crossed:
                yield last(cost + frame.ridge_cost(point))
                return
            share *= 1 if rounds < _USUAL_ROUNDS else 2
        else:
            narrower = 2 * _STANDARD_ERRORS * math.sqrt(variance * share / most)
            is_tied = band.width <= 2 * _TIE * frame.y_scale
            if is_tied or narrower > share / 2 or rounds > _USUAL_ROUNDS:  # no narrower band would fit
                most = min(4 * most, max(_LARGEST_BAND_VALUES // parameters, most))
            share = min(share, narrower)


def _polished(
    source: Source, frame: Frame, loss: Pinball, sample: Subset, point: np.ndarray, share: float
) -> np.ndarray | None:
    """Newton steps, with the curvature from the rows near the fit. None if they don't help, as among ties."""
    basis, costs = frame.basis, []
    for near_share in (share / 2, share / 4):
        distances = abs(_residuals(sample.values[:, :-1], sample.values[:, -1:], point))
        reach, size = float(np.quantile(distances, min(near_share + len(point) / len(distances), 1))), len(point)
        if reach <= _TIE * frame.y_scale:
            return None
        sums = _summed(source, _near_sums, _View.of(source, frame, loss), point, reach)
        costs.append(sums[0] + frame.ridge_cost(point))
        hessian = sums[1 + size :].reshape(size, size) * (loss.over + loss.under) / (2 * reach) + np.diag(frame.l2)
        gradient = sums[1 : 1 + size] + frame.l2 * point
        point = point - basis @ np.linalg.lstsq(basis.T @ hessian @ basis, basis.T @ gradient)[0]
    return point if costs[1] < costs[0] else None


def _summed(source: Source, kernel: Any, *arguments: Any) -> np.ndarray:
    return source.total(lambda rows: Found(fold(rows, kernel, *arguments, block_values=_BLOCK_VALUES)[0])).sums


def _width(frame: Frame, sample: Subset, point: np.ndarray, share: float) -> float:
    """That holds this share of the rows."""
    X, y = sample.values[:, :-1], sample.values[:, -1:]
    ratios = abs(_residuals(X, y, point)) / _leverages(frame.preconditioner.whitener, X)
    return np.inf if share >= 1 else float(np.quantile(ratios, share)) + _TIE * frame.y_scale


def _band(source: Source, frame: Frame, loss: Pinball, centre: np.ndarray, width: float, most: int) -> _Band:
    view = _View.of(source, frame, loss)

    def look(rows: Rows) -> Found:
        sums, masks = zip(*by_block(rows, _sides, view, centre, width, block_values=_BLOCK_VALUES), strict=True)
        inside, size = np.flatnonzero(np.concatenate(masks)), max(_PART_VALUES // rows.width, 1)
        parts = (gathered(rows.lazily(places)) for places in np.split(inside, range(size, len(inside), size)))
        return replace(merged(parts), sums=np.sum(sums, axis=0))

    def gathered(rows: Rows) -> Found:
        X, y, shares = view.centred(*rows.block(0, len(rows)))
        return Found(np.zeros(0), Subset(np.hstack([X, y]), shares).within(2 * most), most)

    found = source.total(look)
    assert found.subset is not None
    sides = found.sums[:-1].reshape(2, -1)
    sides = sides[sides[:, -1] > 0]
    values = np.vstack([found.subset.values, sides[:, :-1] / sides[:, -1:]])
    rows = Subset(values, np.append(found.subset.weights, sides[:, -1]), found.subset.is_whole)
    return _Band(centre, width, found.sums[-1] + frame.ridge_cost(centre), rows)


class _View(NamedTuple):
    """What the kernels below need. They run on NumPy, or on the device that holds the rows."""

    mean: Array
    y_centre: Array
    whitener: Array
    total_weight: float
    loss: Pinball

    @classmethod
    def of(cls, source: Source, frame: Frame, loss: Pinball) -> "_View":
        return cls(frame.preconditioner.mean, frame.y_centre, frame.preconditioner.whitener, source.whole.weight, loss)

    def centred(self, X: Array, y: Array, weights: Array | None) -> tuple[Any, Any, Any]:
        """With each row's share of the weight."""
        return shifted(X, self.mean), shifted(y, self.y_centre), weight_shares(y, weights, self.total_weight)[:, 0]


def _near_sums(X: Array, y: Array, weights: Array | None, view: _View, point: Array, reach: float) -> tuple[Array]:
    """The cost, the gradient, and the products of the rows within reach of the fit."""
    xp, (X, y, shares) = namespace(X), view.centred(X, y, weights)
    residuals = _residuals(X, y, point)
    slopes, is_near = shares * xp.where(residuals > 0, view.loss.over, -view.loss.under), abs(residuals) < reach
    near = _at_least(is_near)
    rows = xp.hstack([xp.ones_like(y[near]), X[near]]) * (shares * is_near)[near, None] ** 0.5
    return (xp.hstack([slopes.dot(residuals), slopes.sum(), slopes.dot(X), rows.T.dot(rows).ravel()]),)


def _sides(X: Array, y: Array, weights: Array | None, view: _View, centre: Array, width: float) -> tuple[Array, Array]:
    """The sums of the rows above the band and of those below, the cost, and which rows are inside."""
    xp, (X, y, shares) = namespace(X), view.centred(X, y, weights)
    residuals = _residuals(X, y, centre)
    is_inside = abs(residuals) <= width * _leverages(view.whitener, X)
    sides = shares * (~is_inside & xp.array([residuals > 0, residuals < 0]))
    sums = xp.hstack([sides.dot(X), sides.dot(y), sides.sum(axis=1, keepdims=True)])
    return xp.append(sums, shares.dot(view.loss(residuals))), is_inside & (shares > 0)


def _crossings(
    X: Array, y: Array, weights: Array | None, view: _View, centre: Array, width: float, point: Array
) -> tuple[Array]:
    """The cost, and how many rows outside the band have changed sides."""
    xp, (X, y, shares) = namespace(X), view.centred(X, y, weights)
    before, after = _residuals(X, y, centre), _residuals(X, y, point)
    has_moved = (xp.sign(before) == -xp.sign(after)) & (shares > 0)
    moved = _at_least(has_moved)
    crossed = has_moved[moved] & (abs(before[moved]) > width * _leverages(view.whitener, X[moved]))
    return (xp.array([shares.dot(view.loss(after)), crossed.sum()]),)


def _at_least(is_wanted: Array) -> Any:
    """Just those rows on NumPy, which is quicker. Compiled shapes can't vary, so there it is all of them."""
    return np.flatnonzero(is_wanted) if isinstance(is_wanted, np.ndarray) else slice(None)


def _residuals(X: Array, y: Array, point: Array) -> Any:
    return X.dot(point[1:]) + (point[0] - y[:, 0])


def _leverages(whitener: Array, X: Array) -> Array:
    """In proportion to the standard error of each row's hypothesis."""
    xp, whitened = namespace(X), X.dot(whitener)
    return xp.sqrt(1 + xp.einsum("ij,ij->i", whitened, whitened))
