"""What to tell the user when a fit falls short. The advice names only what applies to the call."""

import math
import warnings

import numpy as np

from gradfit.core.losses import Huber, as_loss
from gradfit.errors import ConvergenceWarning, DivergenceError, RankWarning
from gradfit.job import Job
from gradfit.methods.schedules import is_constant
from gradfit.model import Model
from gradfit.options import DEFAULTS, Options
from gradfit.solve.running import Solution, stable_rate

_LISTED_COLUMNS = 20
_NEARLY_COLLINEAR = 100  # a condition number below this costs too few digits to be the cause


def outcome(job: Job, solution: Solution) -> tuple[Model, list[Warning]]:
    """The model, and what to warn of. A run that diverged raises."""
    if solution.result.status.name == "diverged":
        raise _divergence(solution, job.options)
    model, notices = job.model(solution), list[Warning]()
    if message := undetermined_columns(model, solution):
        notices.append(RankWarning(message))
    if model.status == "stalled" or (model.status == "max_steps" and job.options.tol != 0):
        notices.append(ConvergenceWarning(_shortfall(model, solution, job.options)))
    return model, notices


def reported(model: Model, notices: list[Warning]) -> Model:
    for notice in notices:
        warnings.warn(notice, stacklevel=5)
    return model


def undetermined_columns(model: Model, solution: Solution) -> str | None:
    _, (spec, route, _), prepared, result, *_, among = solution
    ties = np.zeros(1, bool) if result.ties is None else result.ties
    columns = np.flatnonzero(prepared.preconditioner.on(result.face).undetermined[1:] | ties)
    if not len(columns):
        return None
    names, first = model.names, (columns if among is None else among[columns])[:_LISTED_COLUMNS]
    listed = ", ".join(f"X[:, {c}] ({names[c]})" if model.schema is None else repr(names[c]) for c in first)
    if len(columns) > len(first):
        listed += f" and {len(columns) - len(first):,} more"
    if ties.any():
        return f"a whole set of slopes has the least cost, so those of these columns are not unique: {listed}"
    if spec.has_kinks:
        return f"these columns are constant or collinear, and tie, so their slopes may not be unique: {listed}"
    outcome = "the slopes of least norm were returned"
    if not (route.is_direct or (route.is_automatic and model.converged)):
        seen = f"{model.method} ran with precondition={model.precondition!r}"
        outcome = f"the slopes are not unique, and depend on the way taken ({seen})"
    if model.rows <= len(names):
        return f"{len(names):,} columns are more than the rows can determine, so {outcome}"
    return f"these columns are constant or collinear, so {outcome}: {listed}"


def _divergence(solution: Solution, options: Options) -> DivergenceError:
    steps, route = int(solution.result.steps), solution.plan.route
    if math.isnan(solution.result.error):
        return DivergenceError(
            f"the derivative of the loss is not finite at step {steps:,}; "
            "make it finite for every residual, zero included"
        )
    if options.is_squared and route.chooses_rate:
        return DivergenceError(f"theta or the cost is too large for {options.float_type.__name__}; rescale X and y")
    if not steps:
        suspects = ["theta0"] if options.theta0 is not None else []
        suspects += ["that the loss is finite for every residual"] if callable(options.loss) else []
        return DivergenceError(", or check ".join(["the cost is not finite at the start; rescale y", *suspects]))
    blew_up = f"the cost blew up by step {steps:,}"
    if route.chooses_rate:
        return DivergenceError(
            f"{blew_up}; check that the loss is bounded below, and that it and its derivative are always finite"
        )
    method = options.method if options.method in ("momentum", "nesterov") else "plain gradient descent"
    if route.batches:
        limit = f"With these batches, the largest rate that is sure to be stable for {method} is"
    else:
        limit = f"The largest stable learning rate for {method} here is"
    remedy = "lower learning_rate, or leave it out"
    if callable(options.method):
        remedy = "lower learning_rate, and check that the optimizer's updates point downhill"
    elif not isinstance(options.method, str):
        remedy = "check that the optimizer's updates point downhill, and if it has a rate, lower that"
    rate = stable_rate(solution.prepared, solution.plan)
    return DivergenceError(f"{blew_up}. {limit} {rate:.4g}; {remedy}", rate)


def _shortfall(model: Model, solution: Solution, options: Options) -> str:
    route = solution.plan.route
    found = f"the estimated relative error in theta is {model.error:.1e}, against tol={options.tolerance():.1e}"
    if options.stop == "validation":
        return f"the validation cost was still falling after {model.steps:,} steps; raise max_steps"
    if model.status == "max_steps":
        remedies = ["raise max_steps"]
        if route.batches and is_constant(options.learning_rate) and not (route.batches.corrects or options.average):
            remedies = [
                "batches at a constant rate only hover near the optimum, so give a decaying schedule or average"
            ]
        if not route.is_automatic:
            remedies.append(f"leave out {_steering(options)}")
        return f"not converged after {model.steps:,} steps: {found}; {', or '.join(remedies)}"
    if options.is_pinball and not route.is_automatic:
        return f"not converged: this loss has no curvature for a descent to settle in; leave out {_steering(options)}"
    if math.isinf(model.error) and callable(options.loss) and not as_loss(options.loss).is_convex:
        return (
            "not converged, and more steps would not help: the cost has no upward curve here. If the loss is flat far "
            "out, give a theta0 nearer the data or widen it; if it has a corner, use 'absolute' or quantile(q)"
        )
    if math.isinf(model.error) and options.loss == "huber":
        return "not converged: so many rows are fitted exactly that the scale fell to 0; fix it with huber(threshold)"
    if math.isinf(model.error) and isinstance(options.loss, Huber):
        return "not converged: too few residuals lie within the threshold; raise it, or use loss='huber' or 'absolute'"
    remedies = _remedies_for_rounding(model, solution, options)
    return f"not converged, and more steps would not help: {found}; {', or '.join(remedies)}"


def _remedies_for_rounding(model: Model, solution: Solution, options: Options) -> list[str]:
    route, remedies = solution.plan.route, ["raise tol"]
    if options.float_type is np.float32:
        remedies.append("use float64")
    if not (options.is_squared or route.is_automatic):
        return [*remedies, f"leave out {_steering(options)}"]
    if not (route.is_automatic or options.has_kinks):
        return [*remedies, f"leave out {_steering(options)}, since the default can use doubled precision"]
    if solution.source.again is None and options.is_squared and not options.has_kinks:
        remedies.append("pass rows that can be read again")
    if (model.condition or 1) > _NEARLY_COLLINEAR:
        remedies += ["drop nearly collinear columns", "raise l2" if options.has_ridge else "add a penalty with l2"]
    return remedies


def _steering(options: Options) -> str:
    """The options with which the user chose the way to the answer."""
    given = [] if options.method == "auto" else ["method"]
    others = ("learning_rate", "momentum", "precondition", "batch_size", "average")
    return " and ".join(given + [name for name in others if getattr(options, name) is not DEFAULTS[name]])
