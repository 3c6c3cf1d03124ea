"""The methods for a penalty with kinks. Each steps on `jax.grad` of the smooth part, and then into the kinks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradfit.core import faces
from gradfit.core.arrays import Array, epsilon
from gradfit.core.curvature import greatest_second_derivative
from gradfit.core.losses import SQUARED
from gradfit.core.matrices import Sparse
from gradfit.core.methods import GradientDescent, Method, Traits, Tuning, rate_at
from gradfit.core.objective import Objective, Point
from gradfit.core.start import at_zero

_MOST_HALVINGS = 60  # of a step that raises the cost; one along a nearly flat direction is this many too long
_COST_ROUNDING = 8  # in units of eps
_PRODUCT_VALUES = 2**22  # of the Hessian's products that are worked out together
_LEAST_CURVATURE = 0.75  # a power of eps: this much of the squared loss's Hessian keeps another's from being 0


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
        return objective.kinks.proximal(phi, rate_at(count, tuning, phi)), next_count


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
    proposal: faces.Proposal  # from that point. It is worked out a step early, since it also gives the error.


class ProximalNewton(_Proximal):
    """Proximal steps find which slopes are zero or at a bound, and Newton steps fit the others."""

    traits = Traits(takes=(), stays_at_first=True)

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> NewtonMemory:
        """A proposal to stay, so that proposing is compiled once."""
        stay = faces.Proposal(phi, phi, distance=jnp.full_like(phi, jnp.inf), is_whole=jnp.ones(phi.shape[1], bool))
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

    def solve(model: faces.Quadratic, kinks: Any, is_free: Array, slope: Array) -> Array:
        return faces.solve(model.hessian, is_free, slope, jnp.zeros_like(slope))

    return _for_each_target(solve, objective, point, tuning, is_free, slope)


def _proposal(objective: Objective, point: Point, tuning: Tuning, may_release: Array | bool) -> faces.Proposal:
    return _for_each_target(faces.propose, objective, point, tuning, jnp.broadcast_to(may_release, point.costs.shape))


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
        return function(faces.Quadratic(phi, own_gradient, hessian, tuning.curvature_bound, size), own_kinks, *others)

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
