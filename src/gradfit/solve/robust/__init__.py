"""The default for a loss that isn't squared: a few passes over the rows, which may stream or lie in other processes."""

from dataclasses import replace

import numpy as np

from gradfit.core.arrays import EPS
from gradfit.core.error import finalise, rounding_error
from gradfit.core.history import History
from gradfit.core.losses import HUBER_THRESHOLD, Pinball, as_loss
from gradfit.core.result import CONVERGED, Result
from gradfit.data.passes import Passes
from gradfit.options import Options
from gradfit.solve.prepare import Prepared
from gradfit.solve.robust.band import by_bands, sample_size
from gradfit.solve.robust.frame import Frame
from gradfit.solve.robust.newton import by_newton

_START_ROWS = (2_048, 20)  # of the sample that gives a smooth loss its start: in all, or for each parameter
_PERFECT = 16 * EPS  # of y's size, for the residuals of least squares


def fit_in_passes(passes: Passes, prepared: Prepared, options: Options) -> Result:
    """One target after another."""
    shape = (passes.whole.features + 1, passes.whole.width - passes.whole.features)
    start = options.start(shape, np.float64)
    results = [
        _of_target(
            replace(passes, target=target), prepared, None if start is None else np.asarray(start)[:, target], options
        )
        for target in range(shape[1])
    ]
    worst = max(results, key=lambda result: (result.status.name == "diverged", result.status.name != "converged"))
    return Result(
        theta=np.hstack([result.theta for result in results]).astype(options.float_type),
        cost=np.sum([result.cost for result in results]),
        steps=np.max([result.steps for result in results]),
        status=worst.status,
        error=np.max([result.error for result in results]),
        history=_side_by_side([result.history for result in results if result.history])
        if options.keeps_history
        else None,
        scale=np.concatenate([result.scale for result in results if result.scale is not None])
        if worst.scale is not None
        else None,
    )


def _of_target(passes: Passes, prepared: Prepared, theta0: np.ndarray | None, options: Options) -> Result:
    loss, parameters = as_loss(options.loss), passes.whole.features + 1
    is_linear = isinstance(loss.of, Pinball)
    size = sample_size(passes.whole.rows, parameters) if is_linear else max(_START_ROWS[0], _START_ROWS[1] * parameters)
    sample = passes.sample(size)
    frame = Frame.of(prepared, passes.target, sample, bool(options.intercept))
    result = _perfect_fit(prepared, frame, passes.target) if loss.is_convex and not options.has_ridge else None
    if result is None and not is_linear:
        result = by_newton(passes, frame, frame.rows(sample), None if theta0 is None else frame.point(theta0), options)
        if result is None:
            options = replace(options, loss=Pinball(HUBER_THRESHOLD, HUBER_THRESHOLD))
            sample = passes.sample(sample_size(passes.whole.rows, parameters))
    if result is None:
        result = by_bands(passes, frame, frame.rows(sample), options)
    if loss.estimates_scale and result.scale is None:
        result = result._replace(scale=np.zeros(1))
    with np.errstate(all="ignore"):
        floor = max(float(rounding_error(result.theta, frame.preconditioner)), float(np.finfo(options.float_type).eps))
        return finalise(result, floor, options.tolerance())


def _perfect_fit(prepared: Prepared, frame: Frame, target: int) -> Result | None:
    """With no residual left, least squares has found the optimum of every loss."""
    given = prepared.preconditioner
    assert given.optimum is not None
    if given.rounding or not given.unexplained[target] <= _PERFECT * frame.y_scale:
        return None
    theta = np.asarray(given.whitened.theta(given.optimum))[:, target]
    return frame.result([(0, frame.point(theta), 0.0)], CONVERGED, EPS)


def _side_by_side(paths: list[History]) -> History:
    """A target that ended sooner stays where it ended."""
    steps = np.unique(np.concatenate([path.step for path in paths]))
    places = [np.maximum(np.searchsorted(path.step, steps, "right") - 1, 0) for path in paths]
    return History(
        step=steps,
        theta=np.concatenate([path.theta[at] for path, at in zip(paths, places, strict=True)], axis=2),
        cost=np.sum([path.cost[at] for path, at in zip(paths, places, strict=True)], axis=0),
    )
