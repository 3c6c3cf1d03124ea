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

from gradfit.core.arrays import Array, Scalar, epsilon, reciprocal
from gradfit.core.cost import predictions
from gradfit.core.losses import Pinball
from gradfit.core.methods import Method, Tuning
from gradfit.core.objective import Objective, Point
from gradfit.core.typical import typical_size

_TO_THE_EDGE = 0.9995  # of the way that a step may go, so that every variable stays positive
_DAMPING = 16  # in units of eps. It keeps the step finite where the optimum is a whole face.
_LEAST_COST = 1e-4  # in y's typical size: a perfect fit has no cost for the gap to be relative to


class Slacks(NamedTuple):
    """For one target. All are positive, and at the optimum each pair's product is 0."""

    excess: Array  # the residual is excess − shortfall
    room_above: Array  # between the dual value and the upper slope
    shortfall: Array
    room_below: Array


class InteriorMemory(NamedTuple):
    design: Array  # in φ's coordinates, transposed
    ridge: Array  # the penalty's Hessian there
    slacks: Slacks  # each (k, m)
    last_step: Array
    gap: Array  # (k,)
    imbalance: Array  # of the dual values


class InteriorPoint(Method):
    takes = ()
    is_safeguarded = True

    @property
    def patience(self) -> int:
        return 100  # after one wild row, the steps are short for a long while before the gap closes

    def tune(self, objective: Objective, given: Tuning) -> Tuning:
        return given

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> InteriorMemory:
        problem, loss = objective.problem, _pinball(objective)
        basis = objective.coordinates.theta(jnp.eye(len(phi), dtype=phi.dtype))
        design = predictions(basis, problem.X, problem.ones).T
        residual = phi.T @ design - problem.y.T
        size = jnp.clip(typical_size(residual.T, problem.weights), _LEAST_COST, 1)[:, None]
        slacks = _centred(residual, size, loss.over + loss.under)
        ridge = basis.T @ problem.penalty.gradient(basis)
        return InteriorMemory(
            design,
            ridge,
            slacks,
            last_step=jnp.ones_like(phi),
            gap=jnp.ones_like(phi[0]),
            imbalance=jnp.ones_like(phi[0]),
        )

    def step(self, objective: Objective, point: Point, memory: Any, tuning: Tuning) -> tuple[Array, InteriorMemory]:
        # In units of y, the loss shrinks once and the penalty twice.
        ridges = memory.ridge * objective.unit[:, None, None]
        each = partial(_step, _pinball(objective), memory.design, _shares(objective))
        arguments = (ridges, objective.problem.y.T, point.phi.T, memory.slacks)
        phi, slacks, step, gap, imbalance = jax.lax.map(lambda one: each(*one), arguments)
        return phi.T, memory._replace(slacks=slacks, last_step=step.T, gap=gap, imbalance=imbalance)

    def evaluate(self, objective: Objective, phi: Array, memory: Any) -> Point:
        return Point(phi, objective.costs(phi), gradient=jnp.zeros_like(phi))

    def error(self, objective: Objective, point: Point, memory: Any, tuning: Tuning, exactly: bool) -> Array:
        """The last Newton step, the gap as a share of the cost, and what keeps the gap from being a proof."""
        gap = memory.gap / (point.costs * objective.unit + _LEAST_COST)
        return jnp.maximum(objective.relative(memory.last_step, point.phi), jnp.maximum(gap, memory.imbalance).max())


def _step(
    loss: Pinball, design: Array, shares: Array, ridge: Array, y: Array, phi: Array, slacks: Slacks
) -> tuple[Array, Slacks, Array, Array, Array]:
    """Newton's step to the optimum tells how far the products can fall. A second aims there, and is the one taken."""
    excess, above, shortfall, below = slacks
    stiffness = 1 / (excess / above + shortfall / below)
    normal = (design * (shares * stiffness)) @ design.T + ridge
    scale = reciprocal(jnp.sqrt(normal.diagonal()))
    damping = jnp.where(scale > 0, _DAMPING * len(phi) * epsilon(phi), 1)
    root = jax.lax.linalg.cholesky(normal * scale * scale[:, None] + jnp.diag(damping), symmetrize_input=False)
    dual, drift = loss.over - above, excess - shortfall - (phi @ design - y)

    def direction(upper_aim: Array | float, lower_aim: Array | float) -> tuple[Array, Slacks]:
        """Along which the two products move to these aims."""
        upper, lower = upper_aim / above - excess, lower_aim / below - shortfall
        wanted = drift + upper - lower
        step = scale * cho_solve((root, True), scale * (design @ (shares * (stiffness * wanted - dual)) - ridge @ phi))
        change = stiffness * (step @ design - wanted)
        return step, Slacks(upper + excess * change / above, -change, lower - shortfall * change / below, change)

    def lengths(changes: Slacks, share: float) -> tuple[Array, Array]:
        """For the residuals and for the dual values: this share of the way to the edge, or the whole step."""
        shrinkage = jax.tree.map(lambda change, value: jnp.where(shares > 0, -change / value, 0), changes, slacks)
        primal = share / jnp.maximum(jnp.maximum(shrinkage.excess, shrinkage.shortfall).max(), share)
        dual = share / jnp.maximum(jnp.maximum(shrinkage.room_above, shrinkage.room_below).max(), share)
        both = jnp.minimum(primal, dual)  # a ridge ties the dual values to φ
        return jnp.where(ridge.any(), both, primal), jnp.where(ridge.any(), both, dual)

    def moved(changes: Slacks, primal: Array, dual: Array) -> Slacks:
        pairs = zip(slacks, changes, (primal, dual, primal, dual), strict=True)
        return Slacks(*(jnp.where(shares > 0, value + length * change, value) for value, change, length in pairs))

    def gap(slacks: Slacks) -> Array:
        return shares @ (slacks.excess * slacks.room_above + slacks.shortfall * slacks.room_below)

    newton_step, newton = direction(0.0, 0.0)
    reach = lengths(newton, 1)
    aim = gap(slacks) / 2 * jnp.minimum(gap(moved(newton, *reach)) / gap(slacks), 1) ** 3
    trust = reach[0] * reach[1]  # Mehrotra's correction is that of a whole step, and would swamp a short one
    step, changes = direction(
        aim - trust * newton.excess * newton.room_above, aim - trust * newton.shortfall * newton.room_below
    )
    primal, dual_length = lengths(changes, _TO_THE_EDGE)
    new = (phi + primal * step, moved(changes, primal, dual_length), newton_step)
    is_sound = jnp.isfinite(gap(new[1]) + new[0].sum())  # past the limit of rounding, stay
    phi, slacks, step = jax.tree.map(partial(jnp.where, is_sound), new, (phi, slacks, jnp.ones_like(phi)))
    imbalance = design @ (shares * (loss.over - slacks.room_above)) + ridge @ phi
    return phi, slacks, step, gap(slacks), jnp.abs(imbalance).max()


def _centred(residual: Array, product: Array, span: Scalar) -> Slacks:
    """For rows with these residuals, with both pairs at this product times the span of the slopes."""
    lesser = product + product**2 / (jnp.hypot(product, residual / 2) + jnp.abs(residual) / 2)
    excess, shortfall = lesser + jnp.maximum(residual, 0), lesser + jnp.maximum(-residual, 0)
    return Slacks(excess, span * product / excess, shortfall, span * product / shortfall)


def _pinball(objective: Objective) -> Pinball:
    assert isinstance(objective.loss.of, Pinball)
    return objective.loss.of


def _shares(objective: Objective) -> Array:
    problem = objective.problem
    return (jnp.ones_like(problem.y[:, 0]) if problem.weights is None else problem.weights[:, 0]) / problem.total_weight
