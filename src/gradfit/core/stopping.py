"""When a run ends, and why. `judge` decides in the loop, and `finalise` has the last word on every result."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gradfit.core.methods import Tuning
from gradfit.core.objective import Objective, Point
from gradfit.core.result import (
    CONVERGED,
    COST_CHANGE,
    DIVERGED,
    MAX_STEPS,
    RUNNING,
    STALLED,
    VALIDATION,
    Result,
    Status,
)
from gradfit.core.task import Recipe, Settings, StopName
from gradfit.linalg import Array, Scalar, absolute, namespace

_VALIDATION_PATIENCE = 20  # moves without a fall, plus half of those that came before the last fall
GAIN = 0.99  # an error that falls below this share of its best is progress, and not rounding
CRAWL = 1e-11  # of the cost: a run can creep along a corner of a loss by less than this for ever
BLOWN_UP = 1e3  # times the first cost: enough to show in a plot, and more than a stable run ends with
HOPELESS = 1e6  # an adaptive method may come back from BLOWN_UP, so mid-run its cost must pass this
STEADY_RISE = 30  # and must have risen at this many steps in a row, which an oscillation doesn't


class Best(NamedTuple):
    """For early stopping: the point with the least cost on other rows."""

    phi: Array
    cost: Array  # on the validation rows
    step: Array
    last_fall: Array  # the move at which that cost last fell by more than `tol` of itself
    idle: Array  # the steps that were no move


def _no_best(phi: Array) -> Best:
    return Best(
        phi, cost=jnp.full((), jnp.inf, phi.dtype), step=jnp.int32(0), last_fall=jnp.int32(0), idle=jnp.int32(0)
    )


def _with_candidate(best: Best, phi: Array, cost: Array, step: Array, tol: Array, is_idle: Array | bool) -> Best:
    is_better = cost < best.cost
    return Best(
        phi=jnp.where(is_better, phi, best.phi),
        cost=jnp.where(is_better, cost, best.cost),
        step=jnp.where(is_better, step, best.step),
        last_fall=jnp.where(cost + tol * jnp.abs(cost) < best.cost, step - best.idle, best.last_fall),
        idle=best.idle + is_idle,
    )


def _has_stopped_falling(best: Best, step: Array) -> Array:
    return step - best.idle - best.last_fall >= _VALIDATION_PATIENCE + best.last_fall // 2


class Verdict(NamedTuple):
    """The status and the error, and what the rules remember of the path."""

    status: Array
    error: Array
    first_cost: Array
    best_cost: Array
    best_error: Array
    last_gain: Array  # the step at which the cost or the error last improved
    rises: Array  # of the cost, in a row
    cost_change: Array  # in the last step that moved
    best: Best | None  # with stop="validation"


def default_tol(dtype: DTypeLike) -> float:
    """Some way above the dtype's rounding, which a condition number of some hundreds magnifies."""
    return 1e-10 if dtype == np.float64 else 1e-4


def before_the_start(phi: Array, stop: StopName) -> Verdict:
    zero, infinity = jnp.int32(0), jnp.full((), jnp.inf, phi.dtype)
    return Verdict(
        status=jnp.int32(RUNNING),
        error=infinity,
        first_cost=infinity,
        best_cost=infinity,
        best_error=infinity,
        last_gain=zero,
        rises=zero,
        cost_change=jnp.zeros_like(infinity),
        best=_no_best(phi) if stop == "validation" else None,
    )


def judge(
    recipe: Recipe,
    objective: Objective,
    settings: Settings,
    tuning: Tuning,
    memory: Any,
    step: Array,
    point: Point,
    previous: Point,
    before: Verdict,
) -> tuple[Point, Verdict]:
    """The verdict on this point. If that needed the point to be evaluated afresh, the fresh one comes back."""
    method, traits, tol = recipe.method, recipe.method.traits, settings.tol
    may_hold_back = traits.may_hold_back or tuning.varies

    def with_error(point: Point, exactly: bool) -> tuple[Point, Array]:
        if not recipe.measures:
            return point, jnp.full_like(tol, jnp.inf)
        error = method.error(objective, point, memory, tuning, exactly)
        if exactly and objective.loss.estimates_scale:
            error = jnp.where(objective.has_lost_its_scale(point), jnp.inf, error)
        return point, error

    def has_converged(error: Array) -> Array:
        return error < (tol if recipe.stop == "error" else 0)

    point, error = with_error(point, exactly=False)
    change = absolute(objective.cost(point.costs - previous.costs))
    # An optimizer may hold its updates back. A step that changed nothing is then no evidence.
    is_idle: Array | bool = False
    if may_hold_back:
        is_idle = (change == 0) & (point.gradient == previous.gradient).all() & (error >= default_tol(tol.dtype))
    settled: Array | bool = recipe.stop == "cost_change" and (tol > 0) & (change <= tol)  # the textbook's rule
    if may_hold_back:  # in a warm-up the cost also changes little, but more with each step
        settled &= ((change < before.cost_change) & jnp.logical_not(is_idle)) | (error < default_tol(tol.dtype))
    # A rate that the user chose gets all of its steps: a schedule may yet change its fortunes.
    patience = float(traits.patience) * recipe.pace.steps_per_epoch(objective) + before.last_gain // 2
    stalled = recipe.chooses_rate and recipe.stop != "validation" and (tol > 0) & (step - before.last_gain > patience)
    exhausted = step >= settings.max_steps
    if traits.estimates_error or not objective.loss.is_quadratic:  # the error was only an estimate
        is_ending = has_converged(error) | settled | stalled | exhausted
        estimate = (point, error)
        point, error = jax.lax.cond(is_ending, lambda: with_error(objective.at(point.phi), True), lambda: estimate)

    least_fall = 0.0 if objective.loss.is_quadratic else jnp.where(jnp.isinf(error), CRAWL, 0)
    verdict = _remembering(before, step, point, previous, error, change, least_fall, is_idle)
    if recipe.measures or recipe.on_rows:
        diverged = _has_diverged(recipe, objective, tuning, point, verdict, exhausted)
    else:  # the costs are worked out afterwards
        diverged = ~jnp.isfinite(point.phi.sum())
    if not objective.loss.is_quadratic:
        stalled |= (tol > 0) & jnp.isinf(error) & ~point.gradient.any()  # on a plateau of the loss
        has_no_derivative = jnp.isfinite(point.costs).all() & ~jnp.isfinite(point.gradient).all()
        diverged, error = diverged | has_no_derivative, jnp.where(has_no_derivative, jnp.nan, error)

    has_peaked: Array | bool = False
    if before.best is not None and (held_out := objective.validation_cost(point.phi)) is not None:
        best = _with_candidate(before.best, point.phi, held_out, step, tol, is_idle)
        verdict, has_peaked = verdict._replace(best=best), (tol > 0) & _has_stopped_falling(best, step)

    status = jnp.int32(RUNNING)
    for holds, ending in (  # a later ending overrides an earlier one
        (exhausted, MAX_STEPS),
        (stalled, STALLED),
        (settled, COST_CHANGE),
        (has_peaked, VALIDATION),
        (has_converged(error), CONVERGED),
        (diverged, DIVERGED),
    ):
        status = jnp.where(holds, ending, status)
    return point, verdict._replace(status=status, error=error)


def _remembering(
    before: Verdict,
    step: Array,
    point: Point,
    previous: Point,
    error: Array,
    change: Array,
    least_fall: Scalar,
    is_idle: Array | bool,
) -> Verdict:
    cost, has_gained = point.costs.sum(), error < GAIN * before.best_error
    return before._replace(
        first_cost=jnp.where(jnp.isinf(before.first_cost), cost, before.first_cost),
        best_cost=jnp.minimum(cost, before.best_cost),
        best_error=jnp.where(has_gained, error, before.best_error),
        last_gain=jnp.where(
            has_gained | (cost + least_fall * absolute(cost) < before.best_cost), step, before.last_gain
        ),
        rises=jnp.where(cost > previous.costs.sum(), before.rises + 1, before.rises * is_idle),
        cost_change=jnp.where(is_idle | jnp.isinf(change), before.cost_change, change),
    )


def _has_diverged(
    recipe: Recipe, objective: Objective, tuning: Tuning, point: Point, verdict: Verdict, exhausted: Array
) -> Array:
    cost = point.costs.sum()
    overflowed = ~jnp.isfinite(cost + point.phi.sum())
    if recipe.method.traits.is_safeguarded or (
        recipe.chooses_rate and objective.loss.is_quadratic
    ):  # stable by construction
        return overflowed
    if tuning.stable_rate is not None and tuning.learning_rate is not None:
        # The outcome is certain, but run on a little, so that the path shows it.
        has_risen = cost > jnp.where(exhausted, 1, BLOWN_UP) * verdict.first_cost
        return overflowed | ((tuning.learning_rate > tuning.stable_rate) & has_risen)
    # After a start at the optimum, the first cost is no measure of what is large.
    usual = jnp.maximum(verdict.first_cost, (objective.preconditioner.y_scale**2).sum())
    is_hopeless = (cost > HOPELESS * usual) & (verdict.rises >= STEADY_RISE)
    return overflowed | is_hopeless | (exhausted & (cost > BLOWN_UP * usual))


def finalise(result: Result, floor: Scalar, tol: Scalar) -> Result:
    """A run that reached its own optimum has converged only if rounding, the `floor`, left that near the true one."""
    xp = namespace(result.theta)
    code = xp.where(
        xp.isfinite(result.theta).all(), result.status.code, DIVERGED
    )  # it may overflow in the user's units
    error = xp.where(code == DIVERGED, result.error, xp.maximum(result.error, xp.where(xp.isnan(floor), xp.inf, floor)))
    code = xp.where((code == CONVERGED) & ~(error < tol), STALLED, code)
    return result._replace(error=error, status=Status(code))
