"""Quantile fits by an interior-point method (Mehrotra, 1992; Portnoy and Koenker, 1997).

The pinball loss has no curvature, so its fit is a linear programme. Each row has a dual value, which is the loss's
slope there, or anything between its two slopes if the row is fitted exactly. Dual values that balance give a lower
bound on the cost, so the gap between the two proves how near the optimum a point is.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from gradfit.core.arrays import Array, epsilon, reciprocal
from gradfit.core.cost import predictions
from gradfit.core.losses import Pinball
from gradfit.core.methods import Method, Tuning
from gradfit.core.objective import Objective, Point

_TO_THE_EDGE = 0.9995  # of the way that a step may go, so that every variable stays positive
_DAMPING = 16  # in units of eps. It keeps the step finite where the optimum is a whole face.
_LEAST_COST = 1e-4  # in y's typical size: a perfect fit has no cost for the gap to be relative to


class Rows(NamedTuple):
    """For one target. All are positive, and at the optimum each pair's product is 0."""

    excess: Array  # the residual is excess − shortfall
    room_above: Array  # between the dual value and the upper slope
    shortfall: Array
    room_below: Array


class InteriorMemory(NamedTuple):
    design: Array  # in φ's coordinates, transposed
    ridge: Array  # the penalty's Hessian there
    rows: Rows  # each (k, m)
    last_step: Array
    gap: Array  # (k,)


class InteriorPoint(Method):
    takes = ()

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        return given

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> InteriorMemory:
        problem, loss = objective.problem, _pinball(objective)
        basis = objective.coordinates.theta(jnp.eye(len(phi), dtype=phi.dtype))
        design = predictions(basis, problem.X, problem.ones).T
        residual = phi.T @ design - problem.y.T
        margin = (_shares(objective) * jnp.minimum(jnp.abs(residual), 1)).sum(axis=1, keepdims=True) + _LEAST_COST
        rows = Rows(
            excess=jnp.maximum(residual, 0) + margin,
            room_above=jnp.full_like(residual, loss.over),
            shortfall=jnp.maximum(-residual, 0) + margin,
            room_below=jnp.full_like(residual, loss.under),
        )
        ridge = basis.T @ problem.penalty.gradient(basis)
        return InteriorMemory(design, ridge, rows, last_step=jnp.ones_like(phi), gap=jnp.ones_like(phi[0]))

    def step(self, objective: Objective, point: Point, memory: Any, tuning: Tuning) -> tuple[Array, InteriorMemory]:
        # In units of y, the loss shrinks once and the penalty twice.
        ridges = memory.ridge * objective.unit[:, None, None]
        each = partial(_step, _pinball(objective), memory.design, _shares(objective))
        arguments = (ridges, objective.problem.y.T, point.phi.T, memory.rows)
        phi, rows, step, gap = jax.lax.map(lambda one: each(*one), arguments)
        return phi.T, memory._replace(rows=rows, last_step=step.T, gap=gap)

    def evaluate(self, objective: Objective, phi: Array, memory: Any) -> Point:
        return Point(phi, objective.costs(phi), gradient=jnp.zeros_like(phi))

    def error(self, objective: Objective, point: Point, memory: Any, tuning: Tuning, exactly: bool) -> Array:
        """The last Newton step, and the gap as a share of the cost."""
        gap = memory.gap / (point.costs * objective.unit + _LEAST_COST)
        return jnp.maximum(objective.relative(memory.last_step, point.phi), gap.max())


def _step(
    loss: Pinball, design: Array, shares: Array, ridge: Array, y: Array, phi: Array, rows: Rows
) -> tuple[Array, Rows, Array, Array]:
    """Newton's step to the optimum tells how far the products can fall. A second aims there, and is the one taken."""
    excess, above, shortfall, below = rows
    stiffness = 1 / (excess / above + shortfall / below)
    normal = (design * (shares * stiffness)) @ design.T + ridge
    scale = reciprocal(jnp.sqrt(normal.diagonal()))
    damping = jnp.where(scale > 0, _DAMPING * len(phi) * epsilon(phi), 1)
    root = jax.lax.linalg.cholesky(normal * scale * scale[:, None] + jnp.diag(damping), symmetrize_input=False)
    dual, drift = loss.over - above, excess - shortfall - (phi @ design - y)

    def direction(upper_aim: Array | float, lower_aim: Array | float) -> tuple[Array, Rows]:
        """Along which the two products move to these aims."""
        upper, lower = upper_aim / above - excess, lower_aim / below - shortfall
        wanted = drift + upper - lower
        step = scale * cho_solve((root, True), scale * (design @ (shares * (stiffness * wanted - dual)) - ridge @ phi))
        change = stiffness * (step @ design - wanted)
        return step, Rows(upper + excess * change / above, -change, lower - shortfall * change / below, change)

    def longest(changes: Rows) -> Array:
        shrinkage = jnp.max(jnp.array([-change / value for change, value in zip(changes, rows, strict=True)]), axis=0)
        return 1 / jnp.maximum(jnp.where(shares > 0, shrinkage, 0).max(), _TO_THE_EDGE)

    def moved(changes: Rows, length: Array) -> Rows:
        return jax.tree.map(lambda value, change: jnp.where(shares > 0, value + length * change, value), rows, changes)

    def gap(rows: Rows) -> Array:
        return shares @ (rows.excess * rows.room_above + rows.shortfall * rows.room_below)

    newton_step, newton = direction(0.0, 0.0)
    aim = gap(rows) / 2 * (gap(moved(newton, jnp.minimum(longest(newton), 1))) / gap(rows)) ** 3
    step, changes = direction(aim - newton.excess * newton.room_above, aim - newton.shortfall * newton.room_below)
    length = _TO_THE_EDGE * longest(changes)
    new = (phi + length * step, moved(changes, length), newton_step)
    is_sound = jnp.isfinite(gap(new[1]) + new[0].sum())  # past the limit of rounding, stay
    phi, rows, step = jax.tree.map(partial(jnp.where, is_sound), new, (phi, rows, jnp.ones_like(phi)))
    return phi, rows, step, gap(rows)


def _pinball(objective: Objective) -> Pinball:
    assert isinstance(objective.loss.of, Pinball)
    return objective.loss.of


def _shares(objective: Objective) -> Array:
    problem = objective.problem
    return (jnp.ones_like(problem.y[:, 0]) if problem.weights is None else problem.weights[:, 0]) / problem.total_weight
