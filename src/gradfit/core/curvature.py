"""How sharply the cost bends, and the Newton step of a loss that isn't squared."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from gradfit.core.cost import Array, Loss, Problem, costs, squared
from gradfit.core.optimizers import Curvature
from gradfit.core.options import Recipe
from gradfit.core.preconditioning import Coordinates, Geometry, reciprocal


def measure(recipe: Recipe, problem: Problem, geometry: Geometry) -> Curvature:
    coordinates = geometry.coordinates(recipe.precondition)
    one = jnp.ones((), geometry.mean.dtype)
    if recipe.precondition == "whiten" or recipe.method in ("cg", "lbfgs"):
        lowest = highest = one
    elif geometry.root is None:
        lowest, highest = _by_power_iteration(problem, geometry, coordinates)
    else:
        lowest, highest = _by_eigenvalues(problem, geometry, coordinates)
    if recipe.loss is not squared:
        residuals = jnp.concatenate([jnp.zeros_like(problem.y[:1]), -problem.y])
        slope = jax.grad(lambda residual: recipe.loss(residual).sum())
        bend = jnp.nanmax(jax.jvp(slope, (residuals,), (jnp.ones_like(residuals),))[1])
        bend = jnp.where((bend > 0) & jnp.isfinite(bend), bend, 1)
        lowest, highest = lowest * bend, highest * jnp.maximum(bend, problem.l2 > 0)
    return Curvature(lowest, highest)


def for_batches(curvature: Curvature, problem: Problem, coordinates: Coordinates, batch_size: int) -> Curvature:
    """A curvature whose rates are safe for every batch, and small enough to average out their noise."""
    centred = problem.X - coordinates.shift
    rows = centred * coordinates.basis if coordinates.basis.ndim == 1 else centred @ coordinates.basis
    sharpness = 1 + (rows**2).sum(axis=1, keepdims=True)
    if problem.weights is not None:
        sharpness = sharpness * problem.weights * len(rows) / problem.total
    safe = 4 * (curvature.highest + sharpness.max() / batch_size)
    highest = jnp.maximum(safe, curvature.lowest * len(rows) / batch_size / 4)
    return Curvature(highest / 10, highest)


def hessian_product(problem: Problem, loss: Loss, theta: Array) -> Callable[[Array], Array]:
    if loss is squared and hasattr(problem.X, "hessian_product"):  # the same map, at one read of X instead of two
        return partial(problem.X.hessian_product, problem)
    return jax.linearize(jax.grad(lambda theta: costs(theta, problem, loss).sum()), theta)[1]


def newton_step(product: Callable[[Array], Array], whitened_gradient: Array, geometry: Geometry) -> Array:
    """H⁻¹∇J by conjugate gradients in whitened coordinates; infinite if H is too flat to solve with."""
    whitened = geometry.whitened

    def whitened_product(phi: Array) -> Array:
        return whitened.gradient(product(whitened.theta(phi)))

    size = abs(whitened_gradient).max(axis=0)
    wanted = whitened_gradient * reciprocal(size)
    solution, _ = jax.scipy.sparse.linalg.cg(whitened_product, wanted, tol=jnp.finfo(size.dtype).eps ** 0.75)
    solved = abs(whitened_product(solution) - wanted).max() < 1e-2
    return jnp.where(solved, whitened.theta(solution * size), jnp.inf)


def _by_eigenvalues(problem: Problem, geometry: Geometry, coordinates: Coordinates) -> tuple[Array, Array]:
    intercept = jnp.max(problem.ones)
    first_row = intercept * jnp.append(1, (geometry.mean - coordinates.shift) * coordinates.basis)
    root = jnp.concatenate([first_row[None], jnp.pad(geometry.root * coordinates.basis, ((0, 0), (1, 0)))])
    eigenvalues = jnp.linalg.eigvalsh(root @ root.T)
    highest = jnp.where(eigenvalues[-1] > 0, eigenvalues[-1], 1)
    is_curved = eigenvalues > highest * len(root) * jnp.finfo(root.dtype).eps
    return eigenvalues.min(where=is_curved, initial=highest), highest


def _by_power_iteration(problem: Problem, geometry: Geometry, coordinates: Coordinates) -> tuple[Array, Array]:
    phi = jax.random.normal(jax.random.key(0), (len(geometry.mean) + 1, problem.y.shape[1]), geometry.mean.dtype)
    product = hessian_product(problem, squared, phi)

    def step(_: int, phi: Array) -> Array:
        return coordinates.gradient(product(coordinates.theta(phi / jnp.linalg.norm(phi))))

    highest = 1.05 * jnp.linalg.norm(jax.lax.fori_loop(0, 40, step, phi))  # the iteration comes from below
    return jnp.minimum(1 / (geometry.whitener * reciprocal(coordinates.basis)).max() ** 2, highest), highest
