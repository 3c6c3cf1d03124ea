"""What a descent takes from the cost before its first step: where to start, and the Hessian's extreme eigenvalues."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradfit.core.cost import predictions, total_cost
from gradfit.core.losses import SQUARED, Huber, Loss
from gradfit.core.objective import Objective, hessian_product
from gradfit.linalg import Array, Scalar, absolute, epsilon, fixed_normals, namespace, reciprocal, typical_size
from gradfit.linalg.preconditioner import Precondition, Preconditioner

Start: TypeAlias = Callable[[Objective], Array]

_MOST_STEPS = 100  # each shrinks the residuals by a steady factor, so this many cross any range of sizes
_SETTLED = 0.01  # of the typical residual: a start need be no nearer
_SCALE_MARGIN = 1.5
_POWER_STEPS = 40  # these bring the estimate within a few per cent, from below
_POWER_MARGIN = 1.05  # and this covers the rest


def at_zero(objective: Objective) -> Array:
    parameters = objective.coordinates.basis.shape[-1] + 1
    return jnp.zeros((parameters, len(objective.unit)), objective.unit.dtype)


def at_the_mean(objective: Objective) -> Array:
    """Slopes of zero, and the mean of y as the intercept."""
    problem = objective.problem
    weights = 1 if problem.weights is None else problem.weights
    mean = (problem.ones * weights * problem.y).sum(axis=0) / problem.total_weight
    return jnp.asarray(at_zero(objective)).at[0].set(mean)


def at_a_resistant_fit(objective: Objective) -> Array:
    """A rough fit that outliers don't move. A bounded loss is flat far from the data, so it can't start at zero.

    From the least-squares fit, take Newton steps on a Huber loss whose threshold is the typical residual.
    """
    problem, preconditioner = objective.problem, objective.preconditioner

    def step_from(theta: Array, threshold: Array) -> Array:
        loss = Loss(Huber(threshold))
        return preconditioner.newton_step(jax.grad(total_cost)(theta, problem, loss))

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        theta, count, _ = state
        threshold = typical_size(predictions(theta, problem.X, problem.ones) - problem.y, problem.weights)
        threshold = jnp.where(jnp.isfinite(threshold), threshold, 0)  # every residual is zero
        step = step_from(theta, threshold)
        moved = typical_size(predictions(step, problem.X, problem.ones), problem.weights)
        return theta - step, count + 1, (jnp.isfinite(moved) & (moved > _SETTLED * threshold)).any()

    least_squares = -step_from(objective.coordinates.theta(at_zero(objective)), absolute(problem.y).max())
    state: tuple[Array, Array, Array] = (least_squares, jnp.int32(0), jnp.array(True))
    theta = jax.lax.while_loop(lambda state: state[2] & (state[1] < _MOST_STEPS), improve, state)[0]
    return preconditioner.phi(theta, objective.coordinates)


class Curvature(NamedTuple):
    """μ and L, in the optimizer's coordinates and apart from flat directions."""

    least: Array
    greatest: Array


def measure(objective: Objective) -> Curvature:
    if objective.preconditioner.root is None and objective.precondition != "whiten":
        of_squares = _by_power_iteration(objective)
    else:
        of_squares = of_factor(objective.preconditioner, objective.precondition, jnp.max(objective.problem.ones))
    if objective.loss.is_quadratic:
        return of_squares
    scale = greatest_second_derivative(objective)
    # The penalty's share of the curvature doesn't shrink with the loss's.
    with_penalty = jnp.where(objective.problem.penalty.curvature.max() > 0, jnp.maximum(scale, 1), scale)
    return Curvature(of_squares.least * scale, of_squares.greatest * with_penalty)


def greatest_second_derivative(objective: Objective) -> Array:
    """Of the loss, at zero and at the residuals of θ = 0. It is 1 where those tell nothing."""
    loss = objective.loss
    if loss.estimates_scale:  # it is 1/σ, and σ falls a little more on the way from a rough fit to the optimum
        scale = objective.scale(
            at_a_resistant_fit(objective) if objective.given.root is not None else at_zero(objective)
        )
        assert scale is not None
        return _SCALE_MARGIN / scale.min()
    residuals = jnp.concatenate([jnp.zeros_like(objective.problem.y[:1]), -objective.problem.y]) * objective.unit
    slope = jax.grad(lambda residual: loss.of(residual).sum())
    greatest = jnp.nanmax(jax.jvp(slope, (residuals,), (jnp.ones_like(residuals),))[1])
    return jnp.where((greatest > 0) & jnp.isfinite(greatest), greatest, 1)


def of_factor(preconditioner: Preconditioner, precondition: Precondition, intercept: Scalar) -> Curvature:
    """That of the squared loss."""
    xp, root = namespace(preconditioner.mean), preconditioner.root
    if precondition == "whiten" or root is None:
        one = xp.ones((), preconditioner.mean.dtype)
        return Curvature(one, one)
    shift, basis = preconditioner.coordinates(precondition)
    means = intercept * xp.append(1, (preconditioner.mean - shift) * basis)
    rows = xp.concatenate([means[None], xp.pad(root * basis, ((0, 0), (1, 0)))])  # rowsᵀ·rows is the Hessian
    eigenvalues = xp.linalg.eigvalsh(rows @ rows.T)
    greatest = xp.where(eigenvalues[-1] > 0, eigenvalues[-1], 1)
    is_curved = eigenvalues > greatest * len(rows) * epsilon(rows)
    return Curvature(eigenvalues.min(where=is_curved, initial=greatest), greatest)


def _by_power_iteration(objective: Objective) -> Curvature:
    coordinates, preconditioner = objective.coordinates, objective.preconditioner
    start = fixed_normals(jnp.zeros_like(preconditioner.mean, shape=(len(coordinates.basis) + 1, len(objective.unit))))
    product = hessian_product(objective.problem, SQUARED, start)

    def step(_: int, phi: Array) -> Array:
        return coordinates.gradient(product(coordinates.theta(phi / jnp.linalg.norm(phi))))

    greatest = _POWER_MARGIN * jnp.linalg.norm(jax.lax.fori_loop(0, _POWER_STEPS, step, start))
    least = 1 / (preconditioner.whitener * reciprocal(coordinates.basis)).max() ** 2
    return Curvature(jnp.minimum(least, greatest), greatest)
