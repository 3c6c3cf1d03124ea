"""Iterative refinement: Newton steps whose gradient comes from the rows, to win back what the factor lost."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.core.cost import total_cost
from gradfit.core.history import History, joined
from gradfit.core.penalty import Kinks
from gradfit.core.result import MAX_STEPS, Result, Status
from gradfit.core.stopping import finalise
from gradfit.data.moments import find_origin
from gradfit.data.residuals import doubled_gain, gradient_and_mean_squares, gradient_on_a_factor
from gradfit.data.source import Source
from gradfit.linalg import (
    EPS,
    Array,
    absolute,
    epsilon,
    pivoted_qr,
    plain_norms,
    power_of_two_above,
    reciprocal,
    triangular_inverse,
)
from gradfit.linalg.doubled import Doubled
from gradfit.linalg.factor import FINAL_ERROR
from gradfit.linalg.preconditioner import Coordinates, Face, noise_under, relative_error, rounding_error, slope_size
from gradfit.solve import Plan
from gradfit.solve.host_loop import Visit, followed
from gradfit.solve.prepare import Prepared

_MOST_PASSES = 12  # a factor that needs more is too poor, and a better one is cheaper
_PAST_THE_LAST_DIGIT = 1e-6 * EPS  # a small fit aims here, so that its small coefficients get their last digit too
_LOST = 0.5  # steps that end with this error led nowhere
_AT_A_KINK = 8 * EPS  # in standard units: a slope this near to a kink is put on it
_ROUNDING = 4 * EPS  # of a pull, relative to the changes in the residuals that went into it
_MOVES = 30  # for each column, before the search is taken to be going round


class _Correction(NamedTuple):
    """With y in the refinement's unit."""

    theta: Doubled  # after it
    change: Array
    sizes: Array  # of its change to each target's residuals
    may_move: Array | None = None
    is_on_one_face: bool = True


def refine(result: Result, prepared: Prepared, source: Source, plan: Plan) -> Result:
    """The result after steps on the rows, where those are worth their cost. With kinks, the factor's own rows help."""
    status, rows, controls = result.status.name, source.in_memory, plan.controls
    is_short = status == "stalled" and (source.again is not None or plan.spec.has_kinks)
    # Reading a stream again is dear, so that is done only to meet tol.
    is_rough = status == "converged" and rows and (rows.is_small or result.error > FINAL_ERROR)
    if result.steps >= plan.step_limit:
        return result._replace(status=Status(np.array(MAX_STEPS))) if is_short else result
    if not (is_short or (is_rough and controls.float_type is np.float64)):
        return result
    with np.errstate(all="ignore"):  # the cost may overflow where theta doesn't
        refined = _refined(result, prepared, source, plan)
    # One vast weight drowns the other rows in any gradient. With kinks, the loop's estimate may be far too low.
    is_in_doubt = plan.spec.has_kinks and is_short
    return refined if refined.error <= min(np.inf if is_in_doubt else result.error, _LOST) else result


def _refined(start: Result, prepared: Prepared, source: Source, plan: Plan) -> Result:
    found, rows, face = prepared.preconditioner, source.in_memory, start.face

    def floor(theta: Array) -> float:
        """For gradients in float64."""
        margin = 2 if rows else 1  # where doubled precision is at hand, doubt costs only a slower pass
        return margin * float(
            rounding_error(theta, (found if source.again is None else found._replace(rounding=0.0)).on(face))
        )

    origin, goal, gain = (
        None,
        _PAST_THE_LAST_DIGIT if rows and rows.is_small else EPS,
        doubled_gain(prepared.compressed.rows),
    )
    if source.again is None or (rows and not rows.is_small and floor(start.theta.astype(float)) <= FINAL_ERROR):
        origin, goal, gain = rows and find_origin(rows), FINAL_ERROR, 1.0  # float64 will do, or is all there is
    end = followed(_steps(start, prepared, source, plan.spec.intercept, origin, gain), plan, goal)

    theta, error, least = end.theta, end.error, epsilon(start.theta) / 2
    if end.may_move is not None:
        face, theta = (
            _face(theta, end.may_move, start, prepared, plan.spec.intercept),
            _onto_near_kinks(theta, prepared),
        )
        error += relative_error(theta - end.theta, theta, found)
        if plan.spec.standardize:  # l1 then has the rounding of the spreads, which no pass wins back
            least = max(least, float(face.rounding * face.amplification) / 10)
    history = start.history
    if history is not None and end.steps > start.steps:
        held_out = prepared.validation and total_cost(theta, prepared.validation)
        history = joined(
            history, jax.tree.map(lambda one: np.array([one]), History(end.steps, theta, end.cost, held_out))
        )
    result = start._replace(
        theta=theta, cost=end.cost, steps=end.steps, status=end.status, error=error, history=history, face=face
    )
    return finalise(result, max(gain * floor(theta), least), plan.controls.tolerance())


def _steps(
    start: Result, prepared: Prepared, source: Source, intercept: bool, origin: Any, gain: float
) -> Iterator[Visit]:
    """Each reads the rows once."""
    found, penalty, rows = prepared.preconditioner, prepared.penalty, source.again
    theta, unit = Doubled.of(np.array(start.theta, np.float64)), power_of_two_above(found.y_scale)
    if penalty.kinks is not None:
        theta.high[1:] = penalty.kinks.clipped(theta.high[1:])
    offset, amplification = (
        float(absolute(found.mean * reciprocal(found.spread)).max()),
        found.on(start.face).amplification,
    )
    contraction, previous_size = min(float((found.rounding + EPS * (1 + offset)) * amplification), 1), np.inf
    # Centring the gradient cancels each mean times the mean residual, which is small only after the first step.
    cancellation = EPS * offset * amplification / slope_size(theta.high, found)

    for count in range(int(start.steps), int(start.steps) + _MOST_PASSES):
        if rows is None:
            plain, squares = gradient_on_a_factor(
                theta.high / unit, prepared.problem._replace(y=prepared.problem.y / unit)
            )
            gradient = Doubled.of(plain)
        else:
            gradient, squares = gradient_and_mean_squares(
                theta, rows, prepared.compressed.weight, penalty, origin, unit
            )
        if not intercept:
            gradient.high[0] = gradient.low[0] = 0
        if penalty.kinks is None:
            direction = found.whitened.gradient(gradient.high)
            change = -found.whitened.theta(direction) * unit
            step = _Correction(theta + change, change, plain_norms(direction))
        else:
            step = _among_kinks(theta, gradient, squares**0.5, gain, unit, prepared)
        size, findings = float(step.sizes.max()), {"may_move": step.may_move}
        costs = squares * unit * unit / 2 + penalty.cost(theta.high)
        error = float(relative_error(step.change, step.theta.high, found)) if size < np.inf else np.inf
        centring_error = float((cancellation * absolute(gradient.high[0])).max())
        if not size < previous_size / 2:  # what is left is rounding, or the factor is too poor to lead anywhere
            yield Visit(count, theta.high, costs.sum(), error + centring_error, findings)
            return
        if step.is_on_one_face:
            error, previous_size = error * max(contraction, 2 * size / previous_size), size
        else:  # which the next pass must confirm
            error, contraction, previous_size = max(error, FINAL_ERROR), 1, np.inf
        theta, cost = step.theta, np.maximum(costs - (step.sizes * unit) ** 2 / 2, 0).sum()
        yield Visit(count + 1, theta.high, cost, error + centring_error, findings)


def _among_kinks(
    theta: Doubled, gradient: Doubled, residuals: Array, gain: float, unit: Array, prepared: Prepared
) -> _Correction:
    """Each target has a face of its own. The scales are powers of two, so a slope at a kink stays exactly there."""
    found, kinks, mean = prepared.preconditioner, prepared.penalty.kinks, prepared.preconditioner.mean
    scale = power_of_two_above(found.spread)
    noise = np.asarray(noise_under(prepared.penalty.l2, found.spread, mean, prepared.compressed.resolution) / scale)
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
    return _Correction(after, change, np.hypot(sizes, gradient.high[0]), may_move, all(is_on_one_face))


def _face(theta: Array, may_move: Array, start: Result, prepared: Prepared, intercept: bool) -> Face:
    """Steps from the factor add no rounding of their own. What is left is that of l1, as a share of the slopes."""
    found, kinks = prepared.preconditioner, prepared.penalty.kinks
    face = (
        start.face if start.face and np.all(may_move == start.may_move) else prepared.face(intercept, theta, may_move)
    )
    l1 = plain_norms(may_move * kinks.l1 * reciprocal(found.spread)[:, None] / found.y_scale)
    return face._replace(rounding=EPS * (l1 / slope_size(theta, found)).max().clip(max=1))


def _onto_near_kinks(theta: Array, prepared: Prepared) -> np.ndarray:
    found, kinks, slopes = prepared.preconditioner, prepared.penalty.kinks, theta[1:]
    reach = _AT_A_KINK * (1 + slope_size(theta, found)) * found.y_scale * reciprocal(found.spread)[:, None]
    for kink in (kinks.clipped(np.where(kinks.l1 > 0, 0, slopes)), kinks.lower, kinks.upper):
        slopes = np.where(abs(slopes - kink) < reach, kink, slopes)
    return np.vstack([theta[0] - found.mean @ (slopes - theta[1:]), slopes])


class Move(NamedTuple):
    change: np.ndarray  # in the slopes
    kink: np.ndarray  # at which each slope ends; NaN for one that is free
    may_move: Array
    size: float  # of the change in the residuals; infinite if the search failed
    is_on_one_face: bool


class _Basis(NamedTuple):
    columns: np.ndarray
    rotation: np.ndarray
    inverse: np.ndarray

    @classmethod
    def of(cls, root: np.ndarray, columns: np.ndarray) -> "_Basis":
        rotation, triangle = np.linalg.qr(root[:, columns])
        return cls(columns, rotation, triangular_inverse(triangle))

    @classmethod
    def among(cls, root: np.ndarray, columns: np.ndarray, noise: np.ndarray) -> "_Basis":
        if len(columns) <= len(root):
            basis = cls.of(root, columns)
            if np.linalg.norm(noise[columns, None] * basis.inverse) < 0.5:
                return basis
        _, triangle, order = pivoted_qr(root[:, columns] / noise[columns])
        return cls.of(root, columns[order[: np.count_nonzero(np.cumprod(abs(triangle.diagonal()) > 2))]])


def step_to_optimum(
    root: np.ndarray,
    noise: np.ndarray,
    kinks: Kinks,
    start: np.ndarray,
    gradient: Doubled,
    residual: float,
    doubt: float,
) -> Move:
    """Among kinks, for one target, with columns of about unit length. `doubt` is the rounding in the gradient.

    A *basis* of free, independent columns is kept at its best. The slope that is pulled most then moves, with the basis
    making up for it, until it is at its own best or some slope meets a kink (Lawson and Hanson, 1974). Where the basis
    can make up for it wholly, only l1 changes along the way, and the move is the simplex method's.
    """
    l1, lower, upper = kinks
    # Near the optimum the gradient all but cancels l1, so the cost's slope on each side of 0 is kept by itself.
    above, below = (np.array((gradient + side).high) for side in (l1, -l1))
    at, change, size = start.copy(), np.zeros_like(start), 0.0
    varies = noise < np.inf
    basis = _Basis.among(root, np.flatnonzero(kinks.is_free(at) & varies), noise)
    is_on_one_face = True

    def move(columns: np.ndarray, direction: np.ndarray, effect: np.ndarray, length: float) -> np.ndarray:
        """Up to the first kink. `effect` is the direction's on the residuals. Gives the columns that are then free."""
        nonlocal size
        own, is_kinked = at[columns], l1[columns] > 0
        least = np.where(is_kinked & (own > 0), np.maximum(lower[columns], 0), lower[columns])
        most = np.where(is_kinked & (own < 0), np.minimum(upper[columns], 0), upper[columns])
        edge = np.where(direction > 0, most, least)
        room = np.where(direction != 0, (edge - own) / direction, np.inf)
        length = min(length, room.min(initial=np.inf))
        at[columns] = np.where(room <= length, edge, np.clip(own + length * direction, least, most))
        change[columns] += length * direction
        shift = (length * effect) @ root
        above[:], below[:], size = above + shift, below + shift, size + length * float(np.linalg.norm(effect))
        return columns[kinks.is_free(at)[columns]]

    for _ in range(_MOVES * len(start)):
        whitened = np.where(at > 0, above, below)[basis.columns] @ basis.inverse
        free = move(basis.columns, -basis.inverse @ whitened, -basis.rotation @ whitened, 1.0)
        if len(free) == len(basis.columns):
            up = np.where(at < upper, -np.where(at >= 0, above, below), -np.inf)
            down = np.where(at > lower, np.where(at <= 0, below, above), -np.inf)
            pull = np.maximum(up, down)
            # Only those that are pulled, or nearly, are worth the products.
            others = np.setdiff1d(np.flatnonzero(varies & (pull > -doubt - EPS**0.5 * (residual + size))), free)
            shares = basis.rotation.T @ root[:, others]
            mixes, rests = basis.inverse @ shares, root[:, others] - basis.rotation @ shares
            rests -= basis.rotation @ (basis.rotation.T @ rests)
            flat_rests = noise[others] + plain_norms(noise[free, None] * mixes)
            is_flat = plain_norms(rests) <= flat_rests
            rounding = np.where(is_flat, flat_rests * (residual + size), _ROUNDING * size * (1 + plain_norms(mixes)))
            is_pulled = pull[others] > rounding + doubt * is_flat
            if not is_pulled.any():
                may_move = kinks.is_free(at) | (~varies & (l1 == 0) & (lower < upper))
                may_move[others] |= pull[others] >= -rounding - doubt
                return Move(change, np.where(kinks.is_free(at), np.nan, at), may_move, size, is_on_one_face)
            best = np.where(is_pulled, pull[others], 0).argmax()
            column, rest = others[best], rests[:, best]
            sign = 1 if up[column] > down[column] else -1
            direction = sign * np.append(-mixes[:, best], 1)
            free = move(np.append(free, column), direction, sign * rest, pull[column] / (rest @ rest))
            if is_flat[best] and len(free) > len(basis.columns):
                break
        basis, is_on_one_face = _Basis.among(root, free, noise), False
    return Move(np.zeros_like(start), np.full_like(start, np.nan), np.ones(len(start), bool), np.inf, False)
