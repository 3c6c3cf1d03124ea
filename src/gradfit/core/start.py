"""Where a descent starts, unless the user says. Each function gives φ."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from gradfit.core.arrays import Array, absolute
from gradfit.core.cost import predictions, total_cost
from gradfit.core.losses import Huber, Loss
from gradfit.core.objective import Objective
from gradfit.core.typical import typical_size

Start: TypeAlias = Callable[[Objective], Array]

_MOST_STEPS = 100  # each shrinks the residuals by a steady factor, so this many cross any range of sizes
_SETTLED = 0.01  # of the typical residual: a start need be no nearer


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
