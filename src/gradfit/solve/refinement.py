"""Iterative refinement: Newton steps whose gradient comes from the rows, to win back what the factor lost."""

import jax
import numpy as np

from gradfit.core.arrays import EPS, absolute, epsilon, power_of_two_above, reciprocal
from gradfit.core.cost import total_cost
from gradfit.core.doubled import Doubled
from gradfit.core.error import finalise, relative_error, rounding_error, slope_size
from gradfit.core.factor import FINAL_ERROR
from gradfit.core.history import History, joined
from gradfit.core.result import CONVERGED, MAX_STEPS, Result, Status
from gradfit.data.moments import find_origin
from gradfit.data.residuals import gradient_and_mean_squares
from gradfit.data.rows import Rows
from gradfit.data.streams import Stream
from gradfit.options import Options
from gradfit.solve.prepare import Prepared

_MOST_PASSES = 12  # a factor that needs more is too poor, and a better one is cheaper
_DOUBLED_GAIN = 2.0**-36  # doubled precision keeps about 40 more bits; this leaves a margin
_PAST_THE_LAST_DIGIT = 1e-6 * EPS  # a small fit aims here, so that its small coefficients get their last digit too


def refine(result: Result, prepared: Prepared, rows: Rows | Stream | None, options: Options) -> Result:
    """The result after steps on the rows, where those are worth their cost."""
    if rows is None or prepared.compressed is None or not _is_worth_refining(result, rows, options):
        return result
    steps_left = int(options.step_limit()) - int(result.steps)
    if steps_left:
        with np.errstate(over="ignore", invalid="ignore"):  # the cost may overflow where theta doesn't
            refined = _steps(result, rows, prepared, options, steps_left)
        if refined.error <= result.error:  # not so under one vast weight, which drowns the other rows in any gradient
            result = refined
    if result.status.name == "stalled" and options.max_steps is not None and result.steps == options.step_limit():
        return result._replace(status=Status(np.array(MAX_STEPS)))
    return result


def _is_worth_refining(result: Result, rows: Rows | Stream, options: Options) -> bool:
    if result.status.name != "converged":
        return result.status.name == "stalled"
    # Reading a stream again is dear, so that is done only to meet tol.
    if not isinstance(rows, Rows) or options.float_type is not np.float64:
        return False
    return rows.is_small or float(result.error) > FINAL_ERROR


def _steps(start: Result, rows: Rows | Stream, prepared: Prepared, options: Options, most_steps: int) -> Result:
    """Each step reads the rows once."""
    assert prepared.compressed is not None
    weight, preconditioner = prepared.compressed.weight, prepared.preconditioner
    theta = Doubled.of(np.asarray(start.theta, np.float64))
    floor = float(rounding_error(theta.high, preconditioner._replace(rounding=0.0)))
    is_small = isinstance(rows, Rows) and rows.is_small
    if isinstance(rows, Rows) and not is_small and floor <= FINAL_ERROR:  # float64 gradients will do
        origin, goal = find_origin(rows), FINAL_ERROR
    else:
        origin, goal, floor = None, _PAST_THE_LAST_DIGIT if is_small else EPS, floor * _DOUBLED_GAIN

    offset = float(absolute(preconditioner.mean * reciprocal(preconditioner.spread)).max())
    contraction = min(float((preconditioner.rounding + EPS * (1 + offset)) * preconditioner.amplification), 1)
    # Centring the gradient cancels each mean times the mean residual, which is small only after the first step.
    cancellation = EPS * offset * preconditioner.amplification / slope_size(theta.high, preconditioner)
    unit, whitened, penalty = power_of_two_above(preconditioner.y_scale), preconditioner.whitened, prepared.penalty

    steps, previous_size = 0, np.inf
    while steps < min(most_steps, _MOST_PASSES):
        gradient, mean_squares = gradient_and_mean_squares(theta, rows, weight, penalty, origin, unit)
        if not options.intercept:
            gradient[0] = 0
        direction = whitened.gradient(gradient)
        step, size = whitened.theta(direction) * unit, float(absolute(direction).max())
        costs = mean_squares * unit * unit / 2 + penalty.cost(theta.high)
        error = float(relative_error(step, theta.high, preconditioner))
        centring_error = float((cancellation * absolute(direction[0])).max())
        if not size < previous_size / 2:  # what is left is rounding, or the factor is too poor to lead anywhere
            break
        theta, steps = theta - step, steps + 1
        costs = np.maximum(costs - np.vecdot(direction.T, direction.T) * unit * unit / 2, 0)
        error, previous_size = error * max(contraction, 2 * size / previous_size), size
        if error + centring_error <= goal:
            break

    total, cost, history = start.steps + steps, costs.sum(), start.history
    if history is not None and steps:
        held_out = None if prepared.validation is None else total_cost(theta.high, prepared.validation)
        history = joined(
            history, jax.tree.map(lambda value: np.array([value]), History(total, theta.high, cost, held_out))
        )
    result = start._replace(
        theta=theta.high,
        cost=cost,
        steps=total,
        status=Status(np.array(CONVERGED)),
        error=np.array(error + centring_error),
        history=history,
    )
    return finalise(result, max(floor, epsilon(start.theta) / 2), options.tolerance())
