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

from gradfit.core.cost import predictions
from gradfit.core.losses import Pinball
from gradfit.core.methods import Method, Traits, Tuning
from gradfit.core.objective import Objective, Point
from gradfit.linalg import Array, Scalar, epsilon, plain_norms, reciprocal, typical_size

_TO_THE_EDGE = 0.9995  # of the way that a step may go, so that every variable stays positive
_DAMPING = 16  # in units of eps. It keeps the step finite where the optimum is a whole face.
_CLEAR = 0.55  # a power of eps: below this gap, it shows which rows are fitted exactly
_SURELY_ZERO = 2.0  # this much l1 on a scaled column outweighs any pull, and more would only add rounding
_LEAST_COST = 1e-4  # in y's typical size: a perfect fit has no cost for the gap to be relative to


class Slacks(NamedTuple):
    """For one target. All are positive, and at the optimum each pair's product is 0."""

    excess: Array  # the residual is excess − shortfall
    room_above: Array  # between the dual value and the upper slope
    shortfall: Array
    room_below: Array


class Programme(NamedTuple):
    """The rows, and for l1 two more for each slope: |t| is in proportion to the loss of t plus that of −t."""

    design: Array  # in φ's coordinates, transposed
    shares: Array
    y: Array  # (k, m)
    ridge: Array  # the penalty's Hessian there


class Iterate(NamedTuple):
    """For one target, or with a first axis for each."""

    phi: Array
    slacks: Slacks
    last_step: Array  # Newton's, apart from any that only moves among ties
    gap: Array  # as a share of the cost
    imbalance: Array  # of the dual values
    is_pinned: Array  # for each row, once that is clear: whether every optimum fits it exactly
    flat: Array  # projects onto the directions in which the optimum is free to move


def _findings(objective: Objective, memory: tuple[Programme, Iterate]) -> dict[str, Array]:
    (programme, iterate), rows = memory, len(objective.problem.y)
    duals = _pinball(objective).over - iterate.slacks.room_above[:, :rows]
    return {
        "ties": takes_part(_basis(objective, iterate.phi.T)[1:], iterate.flat.sum(axis=0)),
        "dual_square": (duals**2 @ programme.shares[:rows]).max(),
    }


class InteriorPoint(Method):
    # After one wild row, the steps are short for a long while before the gap closes.
    traits = Traits(takes=(), is_safeguarded=True, patience=100, findings=_findings)

    def init(self, objective: Objective, phi: Array, tuning: Tuning) -> tuple[Programme, Iterate]:
        problem, loss, basis = objective.problem, _pinball(objective), _basis(objective, phi)
        design, y = predictions(basis, problem.X, problem.ones).T, problem.y.T
        shares = jnp.ones_like(y[0]) if problem.weights is None else problem.weights[:, 0]
        shares, residual = shares / problem.total_weight, phi.T @ design - y
        size = jnp.clip(typical_size(residual.T, problem.weights), _LEAST_COST, 1)[:, None]
        if objective.given_kinks is not None:
            l1 = objective.given_kinks.l1[:, 0] * objective.coordinates.basis / (loss.over + loss.under)
            slopes = jnp.eye(len(phi), dtype=phi.dtype)[:, 1:]
            design, y = jnp.hstack([design, slopes, -slopes]), jnp.pad(y, ((0, 0), (0, 2 * len(l1))))
            shares, residual = jnp.append(shares, jnp.tile(jnp.minimum(l1, _SURELY_ZERO), 2)), phi.T @ design - y
        ones = jnp.ones_like(phi.T)
        iterate = Iterate(
            phi=phi.T,
            slacks=_centred(residual, size, loss.over + loss.under),
            last_step=ones,
            gap=ones[:, 0],
            imbalance=ones[:, 0],
            is_pinned=jnp.zeros_like(residual, bool),
            flat=jnp.zeros((*ones.shape, len(phi)), phi.dtype),
        )
        return Programme(design, shares, y, basis.T @ problem.penalty.gradient(basis)), iterate

    def step(self, objective: Objective, point: Point, memory: Any, tuning: Tuning) -> tuple[Array, Any]:
        (design, shares, y, ridge), iterate = memory

        def of_target(y: Array, unit: Array, cost: Array, iterate: Iterate) -> Iterate:
            # In units of y, the loss shrinks once and the ridge twice.
            programme = Programme(design, shares, y, ridge * unit)
            iterate = _step(_pinball(objective), programme, iterate, cost * unit + _LEAST_COST)
            is_clear = iterate.gap < epsilon(y) ** _CLEAR
            return jax.lax.cond(is_clear, partial(_with_its_ties, programme), lambda same: same, iterate)

        iterate = jax.lax.map(lambda one: of_target(*one), (y, objective.unit, point.costs, iterate))
        phi, slopes = iterate.phi.T, len(point.phi) - 1
        if objective.given_kinks is not None:
            phi = phi.at[1:].multiply(~iterate.is_pinned[:, -slopes:].T)
        return phi, (memory[0], iterate)

    def evaluate(self, objective: Objective, phi: Array, memory: Any) -> Point:
        return objective.at(phi)._replace(gradient=jnp.zeros_like(phi))

    def error(self, objective: Objective, point: Point, memory: Any, tuning: Tuning, exactly: bool) -> Array:
        """The last Newton step, the gap, and what keeps the gap from being a proof."""
        iterate = memory[1]
        distance = objective.relative(iterate.last_step.T + (iterate.phi.T - point.phi), point.phi)
        return jnp.maximum(distance, jnp.maximum(iterate.gap, iterate.imbalance).max())


def takes_part(basis: Array, flat: Array) -> Array:
    """Which rows of the basis change along the directions that `flat` projects onto."""
    return plain_norms((basis @ flat).T) > epsilon(flat) ** 0.25 * plain_norms(basis.T)


def _with_its_ties(programme: Programme, iterate: Iterate) -> Iterate:
    """As the gap closes, each row grows very stiff or very slack. θ is free where no stiff row or ridge holds it."""
    (design, shares, _, ridge), (excess, above, shortfall, below) = programme, iterate.slacks
    is_pinned = (excess / above + shortfall / below < 1) & (shares > 0)
    held = (design * is_pinned) @ design.T + ridge * reciprocal(jnp.trace(ridge))
    sizes, directions = jnp.linalg.eigh(held)
    flat = (directions * (sizes <= len(held) * _DAMPING * epsilon(held) * sizes[-1])) @ directions.T
    is_proved = iterate.gap < _DAMPING * epsilon(held)  # until then, a tie may be only a very gentle slope
    last_step = iterate.last_step - is_proved * flat @ iterate.last_step
    return iterate._replace(is_pinned=is_pinned, flat=flat, last_step=last_step)


def _step(loss: Pinball, programme: Programme, iterate: Iterate, cost: Array) -> Iterate:
    """Newton's step to the optimum tells how far the products can fall. A second aims there, and is the one taken."""
    (design, shares, y, ridge), (phi, slacks, *_) = programme, iterate
    excess, above, shortfall, below = slacks
    # Stiffer rows would drown the others, and any ridge. Giving a little is a proximal step on the dual values.
    stiffness = 1 / (excess / above + shortfall / below + epsilon(phi) ** 0.5 * jnp.minimum(cost, 1))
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
    return iterate._replace(
        phi=phi, slacks=slacks, last_step=step, gap=gap(slacks) / cost, imbalance=jnp.abs(imbalance).max()
    )


def _centred(residual: Array, product: Array, span: Scalar) -> Slacks:
    """For rows with these residuals, with both pairs at this product times the span of the slopes."""
    lesser = product + product**2 / (jnp.hypot(product, residual / 2) + jnp.abs(residual) / 2)
    excess, shortfall = lesser + jnp.maximum(residual, 0), lesser + jnp.maximum(-residual, 0)
    return Slacks(excess, span * product / excess, shortfall, span * product / shortfall)


def _pinball(objective: Objective) -> Pinball:
    assert isinstance(objective.loss.of, Pinball)
    return objective.loss.of


def _basis(objective: Objective, phi: Array) -> Array:
    """θ for each entry of φ."""
    return objective.coordinates.theta(jnp.eye(len(phi), dtype=phi.dtype))
