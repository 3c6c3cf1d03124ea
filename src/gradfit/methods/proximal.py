"""The methods for a penalty with kinks. Each steps on `jax.grad` of the smooth part, and then into the kinks.

A face is the set of points with the same parameters held at kinks and the same signs elsewhere. On a face the cost is
smooth, so a Newton step there tells the distance to the optimum, once no held parameter is pulled off its kink. The
Hessian squares the condition number, so `face_of` judges what that may hide, and solve/refinement.py finishes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from gradfit.core.curvature import at_zero, greatest_second_derivative
from gradfit.core.losses import SQUARED
from gradfit.core.methods import GradientDescent, Method, Traits, Tuning
from gradfit.core.objective import Objective, Point
from gradfit.core.penalty import Kinks, Penalty
from gradfit.linalg import Array, epsilon, namespace, reciprocal
from gradfit.linalg.factor import CORRECTABLE_ERROR, Factor, by_qr
from gradfit.linalg.matrices import Sparse
from gradfit.linalg.preconditioner import Face, precondition

_DAMPING = 8  # in units of eps·‖H‖: enough for Cholesky to get through a singular H
_DEPENDENT = 30  # a squared pivot within this many times the damping belongs to a collinear column
_NOISE = 16  # the rounding in a gradient, in units of eps times the sizes of its terms
_LEAST_RELEASED = 16  # held parameters that one step may free; or as many as are free already
_SHARES = (1.0, 0.5, 0.25, 0.125)  # of the Newton step, that are tried with any crossing cut off at its kink
_SIZES = (64, 256, 1024, 4096)  # a face is factored at the least that holds it. Each size adds to the compilation.
_MOST_HALVINGS = 60  # of a step that raises the cost; one along a nearly flat direction is this many too long
_COST_ROUNDING = 8  # in units of eps
_PRODUCT_VALUES = 2**22  # of the Hessian's products that are worked out together
_LEAST_CURVATURE = 0.75  # a power of eps: this much of the squared loss's Hessian keeps another's from being 0


class Quadratic(NamedTuple):
    """The smooth part of the cost near a point. Every vector here has the intercept first."""

    phi: Array
    gradient: Array
    hessian: Array
    greatest: Array  # bounds the curvature everywhere
    residual_size: Array


class Proposal(NamedTuple):
    phi: Array  # where to go next
    fallback: Array  # the proximal step alone, which can't raise the cost
    distance: Array  # from the face's optimum
    is_whole: Array  # whether `phi` is that optimum


def propose(model: Quadratic, kinks: Kinks, may_release: Array) -> Proposal:
    """A proximal step frees what is pulled off its kink, and a Newton step on the new face follows.

    After a step that a kink cut short, nothing is freed. So the faces' optima have ever lower costs, and none comes
    twice (Lawson and Hanson, 1974).
    """
    phi, gradient, hessian, greatest, _ = model
    noise, is_free, pull = _noise(model), kinks.is_free(phi), kinks.pull(phi, gradient)
    is_pulled = ~is_free & (pull > noise)
    released = _strongest(jnp.where(is_pulled, pull, 0), jnp.maximum(is_free.sum(), _LEAST_RELEASED))
    moves = may_release & released.any() & (is_free | released)
    fallback = kinks.proximal(phi - gradient / greatest, 1 / greatest)
    start = jnp.where(moves, fallback, phi)

    on_face = kinks.is_free(start)
    slope = jnp.where(on_face, gradient + hessian @ (start - phi) + kinks.l1 * jnp.sign(start), 0)
    step = -_solve(hessian, on_face, slope, noise)
    is_kinked = kinks.l1 > 0
    lower = jnp.where(is_kinked & (start > 0), jnp.maximum(kinks.lower, 0), kinks.lower)
    upper = jnp.where(is_kinked & (start < 0), jnp.minimum(kinks.upper, 0), kinks.upper)
    edge = jnp.where(step > 0, upper, lower)
    room = jnp.where(step != 0, (edge - start) / step, jnp.inf)
    is_whole = room.min() >= 1

    def whole_step() -> Array:
        """A parameter that ends within rounding of a kink goes onto it, since nothing could pull it off again."""
        end = jnp.clip(start + step, lower, upper)
        nearest = jnp.where(end - lower < upper - end, lower, upper)
        return jnp.where(on_face & (abs(end - nearest) * hessian.diagonal() < noise), nearest, end)

    def best_cut() -> Array:
        shares = jnp.append(jnp.array(_SHARES, phi.dtype), jnp.minimum(room.min(), 1))[:, None]
        points = jnp.where(room <= shares, edge, start + shares * step)
        changes = (points - start) @ slope + ((points - start) @ hessian * (points - start)).sum(axis=1) / 2
        return points[jnp.where(changes.min() < 0, changes.argmin(), len(_SHARES))]

    proposed = jax.lax.cond(is_whole, whole_step, best_cut)
    distance = jnp.where((is_pulled & ~moves).any(), jnp.inf, phi - start - step)
    return Proposal(proposed, fallback, distance, is_whole)


def _solve(hessian: Array, on_face: Array, slope: Array, noise: Array) -> Array:
    """H⁻¹ times the slope, on the face. Along a flat direction it is huge, unless the slope there is only rounding."""
    on_face, count = on_face & (hessian.diagonal() != 0), len(on_face)
    sizes = [size for size in _SIZES if 1.5 * size < count and count > 3 * _SIZES[0]] + [count]

    def at_size(size: int) -> Array:
        """With the face moved to the front."""
        front: Any = slice(None) if size == count else jnp.nonzero(on_face, size=size, fill_value=0)[0]
        is_used = on_face if size == count else jnp.arange(size) < on_face.sum()
        scale = jnp.where(is_used, reciprocal(jnp.sqrt(abs(hessian.diagonal()[front]))), 0)
        scaled = hessian[front][:, front] * scale * scale[:, None]
        damping = _DAMPING * epsilon(hessian) * jnp.maximum(abs(scaled).sum(axis=1).max(), 1)
        root = jax.lax.linalg.cholesky(scaled + jnp.diag(jnp.where(is_used, damping, 1)), symmetrize_input=False)
        whitened, pivots = solve_triangular(root, slope[front] * scale, lower=True), root.diagonal()
        is_rounding = (pivots**2 < _DEPENDENT * damping) & (abs(whitened * pivots) <= (noise[front] * scale).sum())
        step = scale * solve_triangular(root, jnp.where(is_rounding, 0, whitened), lower=True, trans="T")
        return step if size == count else jnp.zeros_like(slope).at[front].add(step)

    return jax.lax.switch((jnp.array(sizes) < on_face.sum()).sum(), [partial(at_size, size) for size in sizes])


def _noise(model: Quadratic) -> Array:
    lengths = jnp.sqrt(jnp.abs(model.hessian.diagonal()))
    terms = lengths * (jnp.linalg.norm(lengths * model.phi) + model.residual_size) + abs(model.gradient)
    return _NOISE * epsilon(model.phi) * terms


def _strongest(pulls: Array, most: Array) -> Array:
    """Freeing all at once could make a face with more columns than there are rows."""
    least = jax.lax.cond(
        (pulls > 0).sum() > most, lambda: -jnp.sort(-pulls)[most - 1], lambda: jnp.zeros_like(pulls[0])
    )
    return (pulls > 0) & (pulls >= least)


def face_of(factor: Factor, penalty: Penalty, intercept: bool, theta: Array, may_move: Array) -> Face:
    """The rank and the conditioning of the columns that may move, for the worst target."""
    xp, n, kinks = namespace(factor.triangle, may_move), factor.features, penalty.kinks

    def of_target(may_move: Array) -> tuple[Array, Array]:
        undetermined = xp.zeros(n + 1, bool)
        if xp is np and not may_move.any():
            return undetermined, np.ones((), theta.dtype)
        columns = np.flatnonzero(may_move) if xp is np else np.arange(n)  # traced, the others can only be zeroed
        kept, places = xp.append(may_move[columns], True), np.append(columns, n)
        some = factor._replace(
            features=len(columns),
            mean=factor.mean[places] * kept,
            triangle=by_qr(factor.triangle[:, places] * kept, len(columns)),
            resolution=xp.broadcast_to(factor.resolution, n)[columns],
            inverse=None,
        )
        l2 = penalty.of_slopes(columns).l2 * kept[:-1, None] if penalty.has_ridge else 0.0
        found = precondition(some, l2, intercept)
        is_flat = found.undetermined & xp.roll(kept, 1)
        if xp is np:
            undetermined[np.append(0, columns + 1)] = is_flat
        return undetermined if xp is np else is_flat, xp.asarray(found.amplification)

    if xp is np:
        undetermined, amplification = map(np.array, zip(*map(of_target, may_move.T), strict=True))
    else:
        undetermined, amplification = jax.lax.map(of_target, may_move.T)
    # With bounds alone, steps on a face that is beyond doubt do as well as any without kinks.
    is_squared_again = kinks.l1.any() | (may_move & ~kinks.is_free(theta[1:])).any()
    is_squared_again |= amplification.max() * epsilon(theta) > CORRECTABLE_ERROR
    rounding = epsilon(theta) * is_squared_again.astype(theta.dtype)
    return Face(xp.any(undetermined, axis=0), amplification.max(), rounding)


class _Proximal(Method):
    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        if given.hessian is not None:  # a path works it out once
            return given
        one_target = replace(objective, loss=SQUARED, problem=objective.problem._replace(y=objective.problem.y[:, :1]))
        squared = _hessians(one_target, at_zero(objective)[:, :1])[0]
        steepest = 1 if objective.loss.is_quadratic else jnp.maximum(greatest_second_derivative(objective), 1)
        bound = abs(squared).sum(axis=1).max() * steepest  # Gershgorin's
        return given._replace(hessian=squared, curvature_bound=jnp.where(bound > 0, bound, 1))

    def error(self, objective: Objective, point: Point, memory: Any, tuning: Tuning, exactly: bool) -> Array:
        if exactly:
            return objective.relative(_proposal(objective, point, tuning, True).distance, point.phi)
        rate = 1 / tuning.curvature_bound  # one such step covers only part of the distance
        return objective.relative(
            point.phi - objective.kinks.proximal(point.phi - rate * point.gradient, rate), point.phi
        )


class ProximalGradient(_Proximal, GradientDescent):
    """ISTA: θ ← prox(θ − α∇J)."""

    traits = Traits(takes=("learning_rate",), estimates_error=True)

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        tuning = super().tune(objective, given)
        return tuning._replace(learning_rate=1 / given.curvature.greatest) if given.curvature else tuning

    def step(self, objective: Objective, point: Point, count: Any, tuning: Tuning) -> tuple[Array, Any]:
        phi, next_count = GradientDescent.step(self, objective, point, count, tuning)
        return objective.kinks.proximal(phi, tuning.at(count, phi).learning_rate), next_count


class AcceleratedMemory(NamedTuple):
    ahead: Array
    since_restart: Array  # (k,)
    count: Any


class AcceleratedProximalGradient(ProximalGradient):
    """FISTA (Beck and Teboulle, 2009), restarted when its momentum leads uphill (O'Donoghue and Candès, 2015)."""

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> AcceleratedMemory:
        return AcceleratedMemory(phi, jnp.zeros_like(phi[0]), super().init(objective, phi, tuning))

    def step(self, objective: Objective, point: Point, memory: Any, tuning: Tuning) -> tuple[Array, Any]:
        phi, count = super().step(objective, objective.at(memory.ahead), memory.count, tuning)
        is_uphill = ((memory.ahead - phi) * (phi - point.phi)).sum(axis=0) > 0
        since = jnp.where(is_uphill, 0, memory.since_restart)
        return phi, AcceleratedMemory(phi + since / (since + 3) * (phi - point.phi), since + 1, count)


class NewtonMemory(NamedTuple):
    point: Point
    proposal: Proposal  # from that point. It is worked out a step early, since it also gives the error.


class ProximalNewton(_Proximal):
    """Proximal steps find which slopes are zero or at a bound, and Newton steps fit the others."""

    traits = Traits(takes=(), stays_at_first=True)

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> NewtonMemory:
        """A proposal to stay, so that proposing is compiled once."""
        stay = Proposal(phi, phi, distance=jnp.full_like(phi, jnp.inf), is_whole=jnp.ones(phi.shape[1], bool))
        return NewtonMemory(objective.at(phi), stay)

    def step(self, objective: Objective, point: Point, memory: Any, tuning: Tuning) -> tuple[Array, NewtonMemory]:
        proposal = memory.proposal
        phi = proposal.phi if objective.loss.is_quadratic else _backtracked(objective, point, proposal.phi)
        is_found = jnp.isfinite(phi).all(axis=0)
        point = objective.at(jnp.where(is_found, phi, proposal.fallback))
        return point.phi, NewtonMemory(point, _proposal(objective, point, tuning, proposal.is_whole | ~is_found))

    def evaluate(self, objective: Objective, phi: Array, memory: Any) -> Point:
        return memory.point

    def error(self, objective: Objective, point: Point, memory: Any, tuning: Tuning, exactly: bool) -> Array:
        return objective.relative(memory.proposal.distance, memory.point.phi)


PROXIMAL_METHODS: dict[str, type[Method]] = {
    "proximal newton": ProximalNewton,
    "gd": ProximalGradient,
    "nesterov": AcceleratedProximalGradient,
}


def solve_on_face(objective: Objective, point: Point, tuning: Tuning, is_free: Array, slope: Array) -> Array:
    """H⁻¹ times a gradient in φ, with the parameters at kinks held."""

    def solve(model: Quadratic, kinks: Any, is_free: Array, slope: Array) -> Array:
        return _solve(model.hessian, is_free, slope, jnp.zeros_like(slope))

    return _for_each_target(solve, objective, point, tuning, is_free, slope)


def _proposal(objective: Objective, point: Point, tuning: Tuning, may_release: Array | bool) -> Proposal:
    return _for_each_target(propose, objective, point, tuning, jnp.broadcast_to(may_release, point.costs.shape))


def _for_each_target(
    function: Callable[..., Any], objective: Objective, point: Point, tuning: Tuning, *more: Any
) -> Any:
    """In turn, since each has a face of its own. Every array has the targets along its last axis."""
    own_hessians = None if objective.loss.is_quadratic else _hessians(objective, point.phi)
    gradient = jnp.where(objective.is_inert, 0, point.gradient)
    kinks = jax.tree.map(lambda values: jnp.broadcast_to(values, point.phi.shape), objective.kinks)

    def of_target(index: Any) -> Any:
        phi, own_gradient, cost, own_kinks, *others = jax.tree.map(
            lambda values: values[..., index], (point.phi, gradient, point.costs, kinks, *more)
        )
        hessian = tuning.hessian
        if own_hessians is not None:
            hessian = own_hessians[index] + epsilon(phi) ** _LEAST_CURVATURE * hessian
        size = jnp.sqrt(2 * abs(cost)) if own_hessians is None else jnp.zeros_like(cost)
        return function(Quadratic(phi, own_gradient, hessian, tuning.curvature_bound, size), own_kinks, *others)

    if len(point.costs) == 1:
        return jax.tree.map(lambda values: values[..., None], of_target(0))
    return jax.tree.map(lambda values: values.T, jax.lax.map(of_target, jnp.arange(len(point.costs))))


def _hessians(objective: Objective, phi: Array) -> Array:
    """One for each target, by autodiff."""
    X, product = objective.problem.X, objective.hessian_product(phi)
    values = phi.shape[1] * (len(X.entries) + X.shape[0] if isinstance(X, Sparse) else X.shape[0])
    columns = jax.lax.map(
        lambda direction: product(jnp.broadcast_to(direction[:, None], phi.shape)),
        jnp.eye(len(phi), dtype=phi.dtype),
        batch_size=max(_PRODUCT_VALUES // values, 1),
    )
    return columns.transpose(2, 0, 1)


def _backtracked(objective: Objective, point: Point, proposed: Array) -> Array:
    """Halfway back, until the cost doesn't rise. NaN for a target where that fails."""
    allowed = point.costs + _COST_ROUNDING * epsilon(proposed) * jnp.abs(point.costs)

    def is_too_far(phi: Array) -> Array:
        return objective.costs(phi) + objective.kinks.cost(phi) > allowed

    def halve(state: tuple[Array, Array, int]) -> tuple[Array, Array, int]:
        phi = jnp.where(state[1], (state[0] + point.phi) / 2, state[0])
        return phi, is_too_far(phi), state[2] + 1

    state = (proposed, is_too_far(proposed), 0)
    phi, has_failed, _ = jax.lax.while_loop(lambda state: state[1].any() & (state[2] < _MOST_HALVINGS), halve, state)
    return jnp.where(has_failed, jnp.nan, phi)
