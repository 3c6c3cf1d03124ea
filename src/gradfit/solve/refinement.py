"""Iterative refinement: Newton steps whose gradient comes from the rows, to win back what the factor lost."""

from typing import NamedTuple

import jax
import numpy as np

from gradfit.core.arrays import EPS, Array, absolute, epsilon, plain_norms, power_of_two_above, reciprocal
from gradfit.core.by_hand import gradient_on_a_factor
from gradfit.core.coordinates import Coordinates
from gradfit.core.cost import total_cost
from gradfit.core.doubled import Doubled
from gradfit.core.error import finalise, relative_error, rounding_error, slope_size
from gradfit.core.factor import FINAL_ERROR
from gradfit.core.history import History, joined
from gradfit.core.penalty import Kinks
from gradfit.core.preconditioner import noise_under
from gradfit.core.result import CONVERGED, MAX_STEPS, Face, Result, Status
from gradfit.data.moments import find_origin
from gradfit.data.residuals import doubled_gain, gradient_and_mean_squares
from gradfit.data.rows import Rows
from gradfit.data.streams import Stream
from gradfit.options import Options
from gradfit.solve.active_set import step_to_optimum
from gradfit.solve.prepare import Prepared

_MOST_PASSES = 12  # a factor that needs more is too poor, and a better one is cheaper
_PAST_THE_LAST_DIGIT = 1e-6 * EPS  # a small fit aims here, so that its small coefficients get their last digit too
_LOST = 0.5  # steps that end with this error led nowhere
_AT_A_KINK = 8 * EPS  # in standard units: a slope this near to a kink is put on it


class _Step(NamedTuple):
    """With y in the refinement's unit."""

    theta: Doubled  # after it
    change: Array
    sizes: Array  # of its change to each target's residuals
    may_move: Array | None = None
    is_on_one_face: bool = True


def refine(result: Result, prepared: Prepared, rows: Rows | Stream | None, options: Options) -> Result:
    """The result after steps on the rows, where those are worth their cost. With kinks, the factor's own rows help."""
    if prepared.compressed is None or not _is_worth_refining(result, rows, options):
        return result
    steps_left = int(options.step_limit()) - int(result.steps)
    if steps_left:
        with np.errstate(all="ignore"):  # the cost may overflow where theta doesn't
            refined = _steps(result, rows, prepared, options, steps_left)
        # One vast weight drowns the other rows in any gradient. With kinks, the loop's estimate may be far too low.
        is_in_doubt = options.has_kinks and result.status.name != "converged"
        if refined.error <= min(np.inf if is_in_doubt else result.error, _LOST):
            result = refined
    if result.status.name == "stalled" and options.max_steps is not None and result.steps == options.step_limit():
        return result._replace(status=Status(np.array(MAX_STEPS)))
    return result


def _is_worth_refining(result: Result, rows: Rows | Stream | None, options: Options) -> bool:
    if result.status.name != "converged":
        return result.status.name == "stalled" and (rows is not None or options.has_kinks)
    # Reading a stream again is dear, so that is done only to meet tol.
    if not isinstance(rows, Rows) or options.float_type is not np.float64:
        return False
    return rows.is_small or float(result.error) > FINAL_ERROR


def _steps(start: Result, rows: Rows | Stream | None, prepared: Prepared, options: Options, most_steps: int) -> Result:
    """Each step reads the rows once."""
    assert prepared.compressed is not None
    weight, penalty, face = prepared.compressed.weight, prepared.penalty, start.face
    preconditioner, theta = prepared.preconditioner, Doubled.of(np.array(start.theta, np.float64))
    if penalty.kinks is not None:
        theta.high[1:] = penalty.kinks.clipped(theta.high[1:])

    def floor(face: Face | None) -> float:
        """For gradients in float64."""
        own = preconditioner if rows is None else preconditioner._replace(rounding=0.0)
        return float(rounding_error(theta.high, own.on(face)))

    is_small = isinstance(rows, Rows) and rows.is_small
    if rows is None or (isinstance(rows, Rows) and not is_small and floor(face) <= FINAL_ERROR):
        origin, goal, gain = None if rows is None else find_origin(rows), FINAL_ERROR, 1.0
    else:
        origin, goal, gain = None, _PAST_THE_LAST_DIGIT if is_small else EPS, doubled_gain(prepared.compressed.rows)

    offset = float(absolute(preconditioner.mean * reciprocal(preconditioner.spread)).max())
    amplification = preconditioner.on(face).amplification
    contraction = min(float((preconditioner.rounding + EPS * (1 + offset)) * amplification), 1)
    # Centring the gradient cancels each mean times the mean residual, which is small only after the first step.
    cancellation = EPS * offset * amplification / slope_size(theta.high, preconditioner)
    unit = power_of_two_above(preconditioner.y_scale)

    steps, previous_size, may_move = 0, np.inf, start.may_move
    while steps < min(most_steps, _MOST_PASSES):
        if rows is None:
            problem = prepared.problem._replace(y=prepared.problem.y / unit)
            plain, mean_squares = gradient_on_a_factor(theta.high / unit, problem)
            gradient = Doubled.of(plain)
        else:
            gradient, mean_squares = gradient_and_mean_squares(theta, rows, weight, penalty, origin, unit)
        if not options.intercept:
            gradient = gradient * (np.arange(len(gradient)) > 0)[:, None].astype(float)
        if penalty.kinks is None:
            direction = preconditioner.whitened.gradient(gradient.high)
            change = -preconditioner.whitened.theta(direction) * unit
            step = _Step(theta + change, change, plain_norms(direction))
        else:
            step = _among_kinks(theta, gradient, mean_squares**0.5, gain, unit, prepared)
        size, may_move = float(step.sizes.max()), step.may_move
        costs = mean_squares * unit * unit / 2 + penalty.cost(theta.high)
        error = float(relative_error(step.change, step.theta.high, preconditioner)) if size < np.inf else np.inf
        centring_error = float((cancellation * absolute(gradient.high[0])).max())
        if not size < previous_size / 2:  # what is left is rounding, or the factor is too poor to lead anywhere
            break
        theta, steps = step.theta, steps + 1
        costs = np.maximum(costs - (step.sizes * unit) ** 2 / 2, 0)
        if step.is_on_one_face:
            error, previous_size = error * max(contraction, 2 * size / previous_size), size
        else:
            contraction, previous_size = 1, np.inf
        if error + centring_error <= goal and step.is_on_one_face:
            break

    end, error = np.array(theta.high), error + centring_error
    if may_move is not None:
        face = _face(end, may_move, start, prepared, options.intercept)
        end = _onto_near_kinks(end, prepared)
        error += float(relative_error(end - theta.high, end, preconditioner))
    total, cost, history = start.steps + steps, costs.sum(), start.history
    if history is not None and steps:
        held_out = None if prepared.validation is None else total_cost(end, prepared.validation)
        history = joined(history, jax.tree.map(lambda value: np.array([value]), History(total, end, cost, held_out)))
    result = start._replace(
        theta=end,
        cost=cost,
        steps=total,
        status=Status(np.array(CONVERGED)),
        error=np.array(error),
        history=history,
        face=face,
    )
    least = max(gain * floor(face), epsilon(start.theta) / 2)
    if face is not None and options.standardize:  # l1 then has the rounding of the spreads, which no pass wins back
        least = max(least, float(face.rounding * face.amplification) / 10)
    return finalise(result, least, options.tolerance())


def _among_kinks(
    theta: Doubled, gradient: Doubled, residuals: Array, gain: float, unit: Array, prepared: Prepared
) -> _Step:
    """Each target has a face of its own. The scales are powers of two, so a slope at a kink stays exactly there."""
    found, kinks, mean = prepared.preconditioner, prepared.penalty.kinks, prepared.preconditioner.mean
    assert kinks is not None
    assert found.root is not None
    assert prepared.compressed is not None
    scale = power_of_two_above(found.spread)
    noise = np.asarray(noise_under(prepared.penalty, found.spread, mean, prepared.compressed.resolution) / scale)
    centred = Doubled(gradient.high[1:], gradient.low[1:]) - mean[:, None] * gradient.high[0]
    steps = []
    for target, own in enumerate(scale / unit[:, None]):
        start, l1, lower, upper = theta.high[1:, target] * own, *(np.asarray(each)[:, 0] for each in kinks)
        steps.append(
            step_to_optimum(
                np.asarray(found.root / scale),
                noise,
                Kinks(l1 / unit[target] / scale, lower * own, upper * own),
                start,
                Doubled(centred.high[:, target] / scale, centred.low[:, target] / scale),
                float(residuals[target]),
                doubt=gain * EPS * (1 + float(np.linalg.norm(start))),
            )
        )
    slopes, kink, may_move, sizes, is_on_one_face = (np.array(part).T for part in zip(*steps, strict=True))
    change = Coordinates(mean, 1 / scale).theta(np.vstack([-gradient.high[0], slopes])) * unit
    after, held = theta + change, np.vstack([unit * np.nan, kink * unit / scale[:, None]])
    after = Doubled(np.where(np.isnan(held), after.high, held), np.where(np.isnan(held), after.low, 0))
    after.high[1:] = kinks.clipped(after.high[1:])
    return _Step(after, change, np.hypot(sizes, gradient.high[0]), may_move, all(is_on_one_face))


def _face(theta: np.ndarray, may_move: Array, start: Result, prepared: Prepared, intercept: bool) -> Face:
    """Steps from the factor add no rounding of their own. What is left is that of l1, as a share of the slopes."""
    found, kinks = prepared.preconditioner, prepared.penalty.kinks
    assert kinks is not None
    face = start.face if np.array_equal(may_move, start.may_move) else prepared.face(intercept, theta, may_move)  # type: ignore[arg-type]
    assert face is not None
    l1 = plain_norms(may_move * kinks.l1 * reciprocal(found.spread)[:, None] / found.y_scale)
    return face._replace(rounding=EPS * (l1 / slope_size(theta, found)).max().clip(max=1))


def _onto_near_kinks(theta: np.ndarray, prepared: Prepared) -> np.ndarray:
    found, kinks, slopes = prepared.preconditioner, prepared.penalty.kinks, theta[1:]
    assert kinks is not None
    reach = _AT_A_KINK * (1 + slope_size(theta, found)) * found.y_scale * reciprocal(found.spread)[:, None]
    for kink in (kinks.clipped(np.where(kinks.l1 > 0, 0, slopes)), kinks.lower, kinks.upper):
        slopes = np.where(abs(slopes - kink) < reach, kink, slopes)
    return np.vstack([theta[0] - found.mean @ (slopes - theta[1:]), slopes])
