"""The Hessian's extreme eigenvalues, from which the methods take their rates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradfit.core.arrays import Array, Scalar, epsilon, namespace, reciprocal
from gradfit.core.losses import SQUARED
from gradfit.core.newton import hessian_product
from gradfit.core.objective import Objective
from gradfit.core.preconditioner import Precondition, Preconditioner
from gradfit.core.seeds import fixed_normals
from gradfit.core.start import at_a_resistant_fit, at_zero

_SCALE_MARGIN = 1.5
_POWER_STEPS = 40  # these bring the estimate within a few per cent, from below
_POWER_MARGIN = 1.05  # and this covers the rest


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
