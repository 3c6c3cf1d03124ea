"""Derivatives of the optimum, which need no derivative of the loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradfit.core import newton
from gradfit.core.arrays import Array
from gradfit.core.cost import Problem, total_cost
from gradfit.core.jax_settings import arithmetic
from gradfit.core.losses import Loss
from gradfit.core.preconditioner import Preconditioner


@jax.custom_jvp
def zero_with_derivative(derivative: Array, inputs: Any) -> Array:
    """Zero, with this derivative in every input. Adding it makes a meaningless derivative NaN instead of 0."""
    return jnp.zeros_like(derivative)


@zero_with_derivative.defjvp
@arithmetic()
def _its_derivative(primals: tuple[Array, Any], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    total = sum(tangent.sum() for tangent in jax.tree.leaves(tangents[1]))
    return zero_with_derivative(*primals), primals[0] * total


def on_its_face(theta: Array, problem: Problem, loss: Loss, solve: Callable[[Array], Array], valid: Array) -> Array:
    """θ unchanged, but differentiable: a slope at a kink follows it, and the others keep their gradient at 0."""
    kinks = problem.penalty.kinks
    slopes = theta[1:]
    at_kinks = jnp.where(slopes <= kinks.lower, kinks.lower, jnp.where(slopes >= kinks.upper, kinks.upper, 0))
    held = jnp.concatenate([jnp.zeros_like(theta[:1]), at_kinks])
    moves = jnp.concatenate([jnp.full_like(theta[:1], problem.ones) > 0, kinks.is_free(slopes)])

    def gradient(free: Array) -> Array:
        with arithmetic():
            return jnp.where(moves, jax.grad(total_cost)(jnp.where(moves, free, held), problem, loss), free)

    def on_face(_: Any, gradient: Array) -> Array:
        return jnp.where(valid, jnp.where(moves, solve(jnp.where(moves, gradient, 0)), gradient), jnp.nan)

    return jnp.where(moves, _root(gradient, jnp.where(moves, theta, 0), on_face), held)


def with_implicit_derivative(
    theta: Array, problem: Problem, loss: Loss, preconditioner: Preconditioner, valid: Array
) -> Array:
    """θ unchanged, but differentiable: ∇J(θ) stays 0 as the data move, so H·dθ = −d(∇J)."""
    moves = jnp.ones_like(theta).at[0].set(problem.ones)  # a missing intercept doesn't

    def solve(product: Any, gradient: Array) -> Array:
        if loss.is_quadratic:
            step = preconditioner.newton_step(moves * gradient)
        else:
            step = newton.solve(product, preconditioner.whitened.gradient(moves * gradient), preconditioner)
        return jnp.where(valid, step, jnp.nan)

    def gradient(theta: Array) -> Array:
        with arithmetic():
            return jax.grad(total_cost)(theta, problem, loss)

    return _root(gradient, theta, solve)


def _root(gradient: Callable[[Array], Array], theta: Array, solve: Callable[[Any, Array], Array]) -> Array:
    def tangent_solve(product: Any, tangent: Array) -> Array:
        with arithmetic():
            return jax.lax.custom_linear_solve(product, tangent, solve, symmetric=True)

    return jax.lax.custom_root(gradient, theta, lambda _, theta: theta, tangent_solve)
