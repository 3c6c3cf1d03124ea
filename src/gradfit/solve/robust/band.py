"""A quantile fit to many rows, through a few (Portnoy and Koenker, 1997).

Only the rows in a band about a first fit may change sides. All those above the band act as one row, their mean, and so
do those below. That can only lower the cost, so if none of them does change sides, the small fit is the whole one's.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gradfit.core.losses import Pinball, as_loss
from gradfit.core.result import Result
from gradfit.data.blocks import CACHE_VALUES, fold
from gradfit.data.rows import Rows
from gradfit.data.source import Found, Source, Subset
from gradfit.linalg import EPS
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
            cost, crossed = _check(source, frame, loss, band, point)
            if not crossed:
                yield last(cost)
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

    def of_block(X: np.ndarray, y: np.ndarray, weights: np.ndarray | None, point: np.ndarray, reach: float) -> Any:
        X, y, shares = _block(source, frame, X, y, weights)
        residuals = _residuals(X, y, point)
        slopes, near = shares * np.where(residuals > 0, loss.over, -loss.under), np.flatnonzero(abs(residuals) < reach)
        rows = np.hstack([np.ones((len(near), 1)), X[near]]) * shares[near, None] ** 0.5
        return (np.concatenate([[slopes.dot(residuals), slopes.sum()], slopes.dot(X), rows.T.dot(rows).ravel()]),)

    for near_share in (share / 2, share / 4):
        distances = abs(_residuals(sample.values[:, :-1], sample.values[:, -1:], point))
        reach, size = float(np.quantile(distances, min(near_share + len(point) / len(distances), 1))), len(point)
        if reach <= _TIE * frame.y_scale:
            return None
        sums = _summed(source, of_block, point, reach)
        costs.append(sums[0] + frame.ridge_cost(point))
        hessian = sums[1 + size :].reshape(size, size) * (loss.over + loss.under) / (2 * reach) + np.diag(frame.l2)
        gradient = sums[1 : 1 + size] + frame.l2 * point
        point = point - basis @ np.linalg.lstsq(basis.T @ hessian @ basis, basis.T @ gradient)[0]
    return point if costs[1] < costs[0] else None


def _summed(source: Source, kernel: Any, *arguments: Any) -> np.ndarray:
    return source.total(lambda rows: Found(fold(rows, kernel, *arguments, block_values=_BLOCK_VALUES)[0]), True).sums


def _width(frame: Frame, sample: Subset, point: np.ndarray, share: float) -> float:
    """That holds this share of the rows."""
    X, y = sample.values[:, :-1], sample.values[:, -1:]
    ratios = abs(_residuals(X, y, point)) / _leverages(frame, X)
    return np.inf if share >= 1 else float(np.quantile(ratios, share)) + _TIE * frame.y_scale


def _band(source: Source, frame: Frame, loss: Pinball, centre: np.ndarray, width: float, most: int) -> _Band:
    def of_block(X: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, list[np.ndarray]]:
        X, y, shares = _block(source, frame, X, y, weights)
        residuals = _residuals(X, y, centre)
        is_inside = abs(residuals) <= width * _leverages(frame, X)
        sides = shares * (~is_inside & np.array([residuals > 0, residuals < 0]))
        sums = np.hstack([sides.dot(X), sides.dot(y), sides.sum(axis=1, keepdims=True)])
        kept = np.flatnonzero(is_inside & (shares > 0))
        return np.append(sums, _cost(loss, residuals, shares)), [np.hstack([X[kept], y[kept], shares[kept, None]])]

    def look(rows: Rows) -> Found:
        sums, parts = fold(rows, of_block, block_values=_BLOCK_VALUES)
        inside = np.concatenate(parts)
        return Found(sums, Subset(inside[:, :-1], inside[:, -1]).within(2 * most), most)

    found = source.total(look, on_host=True)
    assert found.subset is not None
    sides = found.sums[:-1].reshape(2, -1)
    sides = sides[sides[:, -1] > 0]
    values = np.vstack([found.subset.values, sides[:, :-1] / sides[:, -1:]])
    rows = Subset(values, np.append(found.subset.weights, sides[:, -1]), found.subset.is_whole)
    return _Band(centre, width, found.sums[-1] + frame.ridge_cost(centre), rows)


def _check(source: Source, frame: Frame, loss: Pinball, band: _Band, point: np.ndarray) -> tuple[float, bool]:
    """The cost on all the rows, and whether any outside the band has changed sides."""

    def of_block(X: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray]:
        X, y, shares = _block(source, frame, X, y, weights)
        before, after = _residuals(X, y, band.centre), _residuals(X, y, point)
        moved = np.flatnonzero((np.sign(before) == -np.sign(after)) & (shares > 0))
        crossed = abs(before[moved]) > band.width * _leverages(frame, X[moved])
        return (np.array([_cost(loss, after, shares), crossed.sum()]),)

    cost, crossed = _summed(source, of_block)
    return cost + frame.ridge_cost(point), bool(crossed)


def _block(
    source: Source, frame: Frame, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    shares = (np.ones(len(y)) if weights is None else weights[:, 0].astype(np.float64)) / source.whole.weight
    X, y = map(np.asarray, frame.centred(X, y))
    return X, y, shares


def _residuals(X: np.ndarray, y: np.ndarray, point: np.ndarray) -> np.ndarray:
    return X.dot(point[1:]) + (point[0] - y[:, 0])


def _leverages(frame: Frame, X: np.ndarray) -> np.ndarray:
    """In proportion to the standard error of each row's hypothesis."""
    whitened = X.dot(frame.preconditioner.whitener)
    return np.sqrt(1 + np.einsum("ij,ij->i", whitened, whitened))


def _cost(loss: Pinball, residuals: np.ndarray, shares: np.ndarray) -> float:
    return float(shares.dot(loss(residuals)))
