"""The default for a loss that isn't squared: a few passes over the rows, which may stream or lie in other processes."""

from dataclasses import replace

import numpy as np

from gradfit.core.arrays import EPS
from gradfit.core.error import finalise, rounding_error, slope_size
from gradfit.core.factor import CORRECTABLE_ERROR
from gradfit.core.history import History, joined
from gradfit.core.losses import HUBER_THRESHOLD, Pinball, as_loss
from gradfit.core.result import CONVERGED, Result, Status
from gradfit.core.typical import typical_deviation
from gradfit.data.compression import compress_chunk
from gradfit.data.passes import Passes, Subset
from gradfit.data.residuals import exactly_transformed
from gradfit.data.rows import Rows
from gradfit.options import Options
from gradfit.solve.prepare import Prepared, factored
from gradfit.solve.robust.band import by_bands, sample_size
from gradfit.solve.robust.frame import Frame
from gradfit.solve.robust.newton import by_newton

_START_ROWS = (2_048, 20)  # of the sample that gives a smooth loss its start: in all, or for each parameter
_SETTLED = 1e-6  # an error above this is more than rounding
_PERFECT = 16 * EPS  # of y's size, for the residuals of least squares


def fit_in_passes(passes: Passes, prepared: Prepared, options: Options) -> Result:
    """One target after another."""
    shape = (passes.whole.features + 1, passes.whole.width - passes.whole.features)
    start = options.start(shape, np.float64)
    results = []
    for target in range(shape[1]):
        own = replace(passes, target=target)
        result = _of_target(own, prepared, None if start is None else np.asarray(start)[:, target], options)
        results.append(_refined(result, own, prepared, options) if result.status.name == "stalled" else result)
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
        ties=np.any([np.zeros(shape[0] - 1) if result.ties is None else result.ties for result in results], axis=0),
        dual_square=np.max([result.dual_square or 0.0 for result in results]),
    )


def _refined(first: Result, passes: Passes, prepared: Prepared, options: Options) -> Result:
    """Fit what is left, on whitened columns. Both are worked out in doubled precision, and then need no more."""
    rows, found, theta = passes.data, prepared.preconditioner, np.asarray(first.theta)
    steps_left = int(options.step_limit()) - int(first.steps)
    is_at_hand = isinstance(rows, Rows) and rows.on_host and not passes.is_distributed
    if (
        not (is_at_hand and as_loss(options.loss).is_convex and steps_left and found.whitener.any())
        or options.has_ridge
    ):
        return first
    assert isinstance(rows, Rows)
    if not EPS * found.amplification**0.5 < CORRECTABLE_ERROR:  # the whitener itself is mostly rounding
        return first
    whitener = np.asarray(found.whitener[:, found.whitener.any(axis=0)])
    basis = np.vstack([-found.mean @ whitener, whitener])
    rest = exactly_transformed(replace(rows, y=rows.y[:, passes.target, None]), basis, theta)
    whole, options = compress_chunk(rest), replace(options, max_steps=steps_left, resume=None, l2=0.0)
    second = _of_target(Passes(rest, whole, False, False), factored(whole, options), None, options)
    change = basis @ second.theta[1:] + np.eye(len(theta), 1) * second.theta[0]
    theta = theta + change
    # The second fit's error is relative to its own small θ, and the whitener magnifies it.
    frame = Frame.of(prepared, passes.target, passes.sample(_START_ROWS[0]), bool(options.intercept))
    size = np.maximum(
        np.linalg.norm(second.theta), EPS**0.25 * np.nan_to_num(typical_deviation(rest.y, rest.weights), posinf=0)
    )
    error = second.error * size * found.amplification**0.5 / frame.y_scale / slope_size(theta, frame.preconditioner)
    error = np.maximum(error[0], EPS) if second.error < _SETTLED else np.inf
    if not (error < first.error or second.converged):
        return first
    steps = first.steps + second.steps
    result = second._replace(
        theta=theta,
        steps=steps,
        status=Status(np.array(CONVERGED)),
        error=np.array(error),
        history=first.history
        and joined(first.history, History(np.array([steps]), theta[None], np.array([second.cost]))),
        ties=None if second.ties is None else (whitener != 0) @ second.ties,
    )
    return finalise(result, float(np.finfo(options.float_type).eps), options.tolerance())


def _of_target(passes: Passes, prepared: Prepared, theta0: np.ndarray | None, options: Options) -> Result:
    loss, parameters = as_loss(options.loss), passes.whole.features + 1
    is_linear = isinstance(loss.of, Pinball)
    size = sample_size(passes.whole.rows, parameters) if is_linear else max(_START_ROWS[0], _START_ROWS[1] * parameters)
    sample = passes.sample(size)
    frame = Frame.of(prepared, passes.target, sample, bool(options.intercept))
    result = _perfect_fit(prepared, frame, passes.target, sample) if loss.is_convex and not options.has_ridge else None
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


def _perfect_fit(prepared: Prepared, frame: Frame, target: int, sample: Subset) -> Result | None:
    """With no residual left, least squares has found the optimum of every loss."""
    given = prepared.preconditioner
    assert given.optimum is not None
    if given.rounding or not given.unexplained[target] <= _PERFECT * frame.y_scale:
        return None
    theta = np.asarray(given.whitened.theta(given.optimum))[:, target]
    X, y = sample.values[:, :-1], sample.values[:, -1]
    error = abs(theta[0] + X @ theta[1:] - y).max() / (abs(theta[0]) + abs(X) @ abs(theta[1:]) + frame.y_scale).max()
    return frame.result([(0, frame.point(theta), 0.0)], CONVERGED, max(error, EPS))


def _side_by_side(paths: list[History]) -> History:
    """A target that ended sooner stays where it ended."""
    steps = np.unique(np.concatenate([path.step for path in paths]))
    places = [np.maximum(np.searchsorted(path.step, steps, "right") - 1, 0) for path in paths]
    return History(
        step=steps,
        theta=np.concatenate([path.theta[at] for path, at in zip(paths, places, strict=True)], axis=2),
        cost=np.sum([path.cost[at] for path, at in zip(paths, places, strict=True)], axis=0),
    )
