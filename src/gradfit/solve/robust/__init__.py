"""The default for a loss that isn't squared: a few passes over the rows, which may stream or lie in other processes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradfit.core.history import History, joined
from gradfit.core.losses import WITH_NO_SCALE, as_loss
from gradfit.core.result import CONVERGED, Result, Status
from gradfit.core.stopping import finalise
from gradfit.data.residuals import exactly_transformed
from gradfit.data.source import Source, Subset
from gradfit.linalg import EPS, typical_deviation
from gradfit.linalg.factor import CORRECTABLE_ERROR
from gradfit.linalg.preconditioner import rounding_error, slope_size
from gradfit.solve import Plan
from gradfit.solve.host_loop import Visit, followed
from gradfit.solve.prepare import Prepared, factored
from gradfit.solve.robust.band import by_bands, sample_size
from gradfit.solve.robust.frame import Frame
from gradfit.solve.robust.newton import by_newton
from gradfit.solve.running import Solution, solved
from gradfit.spec import Spec

_START_ROWS = (2_048, 20)  # of the sample that gives a smooth loss its start: in all, or for each parameter
_SETTLED = 1e-6  # an error above this is more than rounding
_PERFECT = 16 * EPS  # of y's size, for the residuals of least squares


def in_passes(given: Source, plan: Plan) -> Solution:
    """One target after another."""
    source, controls = given.compressed(), plan.controls
    prepared = factored(source.whole, plan.spec)
    n, targets = source.whole.features, source.whole.width - source.whole.features
    start, results = controls.start((n + 1, targets), np.float64), []
    for target in range(targets):
        own = replace(source, target=target)
        result = _of_target(own, prepared, None if start is None else np.asarray(start)[:, target], plan)
        results.append(_refined(result, own, prepared, plan) if result.status.name == "stalled" else result)
    each = Result(*zip(*results, strict=True))._asdict()
    worst = max(results, key=lambda result: (result.status.name == "diverged", result.status.name != "converged"))
    result = Result(
        theta=np.hstack(each["theta"]).astype(controls.float_type),
        cost=np.sum(each["cost"]),
        steps=np.max(each["steps"]),
        status=worst.status,
        error=np.max(each["error"]),
        history=_side_by_side(each["history"]) if controls.keeps_history else None,
        scale=None if worst.scale is None else np.concatenate(each["scale"]),
        ties=np.any([np.zeros(n) if ties is None else ties for ties in each["ties"]], axis=0),
        dual_square=np.max([square or 0.0 for square in each["dual_square"]]),
    )
    return Solution(given, plan, prepared, result)


def with_no_scale(source: Source, plan: Plan) -> Solution | None:
    """Steps can jam as Huber's σ nears 0. The median's fit is the optimum if its dual values prove that σ is 0."""
    median = solved(source, replace(plan.spec, loss=WITH_NO_SCALE), plan.route.inner, plan.controls)
    result = median.result._replace(scale=np.zeros(median.result.theta.shape[1]))
    is_proved = result.converged and result.dual_square is not None and result.dual_square <= 1
    return median._replace(result=result, state=None) if is_proved else None


def _refined(first: Result, source: Source, prepared: Prepared, plan: Plan) -> Result:
    """Fit what is left, on whitened columns. Both are worked out in doubled precision, and then need no more."""
    (spec, route, controls), rows, found = plan, source.in_memory, prepared.preconditioner
    whitener = np.asarray(found.whitener[:, found.whitener.any(axis=0)])
    is_sound = whitener.size and EPS * found.amplification**0.5 < CORRECTABLE_ERROR
    if not (rows and rows.on_host and is_sound and as_loss(spec.loss).is_convex) or spec.has_ridge:
        return first
    basis = np.vstack([-found.mean @ whitener, whitener])
    rest = exactly_transformed(replace(rows, y=rows.y[:, source.target, None]), basis, np.asarray(first.theta))
    left, spec = Source(rest).compressed(), Spec(spec.loss, spec.intercept)
    controls = replace(controls, max_steps=plan.step_limit - int(first.steps), resume=None)
    second = _of_target(left, factored(left.whole, spec), None, Plan(spec, route, controls))
    theta = first.theta + (basis @ second.theta[1:] + np.eye(len(basis), 1) * second.theta[0])
    # The second fit's error is relative to its own small θ, and the whitener magnifies it.
    frame = Frame.of(prepared, source.target, source.sample(_START_ROWS[0]), spec.intercept)
    typical = np.nan_to_num(typical_deviation(rest.y, rest.weights)[0], posinf=0)
    size = max(np.linalg.norm(second.theta), EPS**0.25 * typical) * found.amplification**0.5 / frame.y_scale
    error = second.error * size / slope_size(theta, frame.preconditioner)[0] if second.error < _SETTLED else np.inf
    if not (error < first.error or second.converged):
        return first
    steps = first.steps + second.steps
    result = second._replace(
        theta=theta,
        steps=steps,
        status=Status(np.array(CONVERGED)),
        error=error,
        history=first.history and joined(first.history, History(steps[None], theta[None], np.array([second.cost]))),
        ties=None if second.ties is None else (whitener != 0) @ second.ties,
    )
    return finalise(result, float(np.finfo(controls.float_type).eps), controls.tolerance())


@np.errstate(all="ignore")  # a step is infinite where the cost is flat
def _of_target(source: Source, prepared: Prepared, theta0: np.ndarray | None, plan: Plan) -> Result:
    (spec, _, controls), parameters = plan, source.whole.features + 1
    loss, tol = as_loss(spec.loss), controls.tolerance()
    for_bands = sample_size(source.whole.rows, parameters, loss.of)
    sample = source.sample(for_bands if spec.is_pinball else max(_START_ROWS[0], _START_ROWS[1] * parameters))
    frame = Frame.of(prepared, source.target, sample, spec.intercept)
    if loss.is_convex and not spec.has_ridge and (perfect := _perfect_fit(prepared, frame, source.target, sample)):
        result = followed(iter([perfect]), plan, tol)
    elif spec.is_pinball:
        result = followed(by_bands(source, frame, frame.rows(sample), plan), plan, tol)
    else:
        start = None if theta0 is None else frame.point(theta0)
        result = followed(by_newton(source, frame, frame.rows(sample), start, plan), plan, tol)
        if result.scale == 0:
            median = plan._replace(spec=replace(spec, loss=WITH_NO_SCALE))
            result = followed(by_bands(source, frame, frame.rows(source.sample(for_bands)), median), plan, tol)
    if loss.estimates_scale and result.scale is None:
        result = result._replace(scale=np.zeros(1))
    floor = max(float(rounding_error(result.theta, frame.preconditioner)), float(np.finfo(controls.float_type).eps))
    return finalise(result, floor, tol)


def _perfect_fit(prepared: Prepared, frame: Frame, target: int, sample: Subset) -> Visit | None:
    """With no residual left, least squares has found the optimum of every loss."""
    given = prepared.preconditioner
    if given.rounding or not given.unexplained[target] <= _PERFECT * frame.y_scale:
        return None
    theta = np.asarray(given.whitened.theta(given.optimum))[:, target]
    X, y = sample.values[:, :-1], sample.values[:, -1]
    error = abs(theta[0] + X @ theta[1:] - y).max() / (abs(theta[0]) + abs(X) @ abs(theta[1:]) + frame.y_scale).max()
    return frame.visit(0, frame.point(theta), 0.0, error)


def _side_by_side(paths: Sequence[History]) -> History:
    """A target that ended sooner stays where it ended."""
    steps = np.unique(np.concatenate([path.step for path in paths]))
    places = [np.maximum(np.searchsorted(path.step, steps, "right") - 1, 0) for path in paths]
    return History(
        step=steps,
        theta=np.concatenate([path.theta[at] for path, at in zip(paths, places, strict=True)], axis=2),
        cost=np.sum([path.cost[at] for path, at in zip(paths, places, strict=True)], axis=0),
    )
