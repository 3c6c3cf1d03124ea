"""The cost as the optimizer sees it: a function of φ, with its gradient from `jax.grad` unless X supplies it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradfit.core.cost import Problem, costs, residual_scale, total_cost
from gradfit.core.losses import SQUARED, Loss
from gradfit.core.penalty import Kinks
from gradfit.linalg import (
    Array,
    Scalar,
    absolute,
    epsilon,
    fixed_normals,
    plain_norms,
    power_of_two_above,
    reciprocal,
    typical_value,
)
from gradfit.linalg.matrices import as_dense
from gradfit.linalg.preconditioner import Coordinates, Precondition, Preconditioner, relative_error

_VERGE = 0.75  # a power of eps: the rounding in a pull, which the free columns magnify
_SCALES_IN_A_COST = 100  # the cost is about σ, unless σ has vanished or outliers are wild
_SOLVED = 0.01  # of the right-hand side: a larger remainder means that H is too flat to solve with


class Point(NamedTuple):
    phi: Array
    costs: Array  # (k,)
    gradient: Array


class Place(NamedTuple):
    """The epoch that began at this step. Its number seeds its order; in a stream, each window counts as one."""

    step: Array = np.zeros((), np.int32)
    epoch: Array = np.zeros((), np.int32)


class Pool(NamedTuple):
    """The rows that batches are drawn from."""

    rows: Problem
    place: Place = Place()
    extent: Any = None  # left out, none of the rows is padding


@dataclass(frozen=True)
class Objective:
    """Build and use it while tracing. Its problem has y in units of `unit`, and may have X centred."""

    problem: Problem
    loss: Loss
    preconditioner: Preconditioner  # of that problem
    precondition: Precondition
    coordinates: Coordinates  # from φ to that problem's θ
    uncentring: Coordinates  # from that θ to the θ of the rows as they came
    unit: Array  # (k,)
    given: Preconditioner  # of the rows as they came
    centres: bool
    pool: Pool  # as they came
    given_kinks: Kinks | None  # in the user's units. The problem has only the smooth part of the penalty.
    y_centre: Array | None  # taken from y for a loss that isn't squared, so that no offset has to cancel
    may_be_flat: bool = True
    seed: Array | None = None  # for drawing from the pool
    validation: Problem | None = None  # as its rows came
    anchor: Point | None = None  # of all the rows, where these are a batch whose gradient SVRG corrects

    @classmethod
    def of(
        cls,
        problem: Problem,
        loss: Loss,
        preconditioner: Preconditioner,
        precondition: Precondition,
        centres: bool,
        y_centre: Array | None = None,
    ) -> "Objective":
        unit: Array = jnp.ones_like(preconditioner.y_scale)
        mean, given, pool = preconditioner.mean, preconditioner, Pool(problem)
        if precondition != "none":  # each target in its own unit keeps squares in range, and φ near 1
            unit = power_of_two_above(preconditioner.y_scale)
            if not loss.is_quadratic:
                if y_centre is None:
                    y_centre = problem.ones * typical_value(problem.y, problem.weights)
                loss, problem = replace(loss, unit=unit), problem._replace(y=problem.y - y_centre)
        problem = problem._replace(y=problem.y / unit, penalty=problem.penalty.smooth)
        preconditioner = preconditioner._replace(y_scale=preconditioner.y_scale / unit)
        uncentring = preconditioner.coordinates("none")
        if centres and precondition != "none":  # then no offset has to cancel in the gradient
            uncentring = Coordinates(mean, jnp.ones_like(mean))
            problem = problem._replace(X=as_dense(problem.X) - problem.ones * mean)
            preconditioner = preconditioner._replace(mean=jnp.zeros_like(mean))
        return cls(
            problem=problem,
            loss=loss,
            preconditioner=preconditioner,
            precondition=precondition,
            coordinates=preconditioner.coordinates(precondition),
            uncentring=uncentring,
            unit=unit,
            given=given,
            centres=centres,
            pool=pool,
            y_centre=y_centre,
            given_kinks=pool.rows.penalty.kinks,
        )

    def at(self, phi: Array) -> Point:
        """The cost, and the gradient of its smooth part."""
        if self.anchor is not None:
            return self._corrected(phi, self.anchor)
        if self.loss.is_quadratic and hasattr(self.problem.X, "costs_and_gradient"):  # rows left in host memory
            each, gradient = self.problem.X.costs_and_gradient(self.problem, self.coordinates.theta(phi))
            return Point(phi, each, self.coordinates.gradient(gradient))

        def cost(phi: Array) -> tuple[Array, Array]:
            each = self.costs(phi)
            return each.sum(), each

        gradient, each = jax.grad(cost, has_aux=True)(phi)
        return Point(phi, each if self.given_kinks is None else each + self.kinks.cost(phi), gradient)

    def _corrected(self, phi: Array, anchor: Point) -> Point:
        """The anchor's gradient, plus the change in the batch's since there. On a quadratic that is one product."""
        batch = replace(self, anchor=None)
        if self.loss.is_quadratic:
            change = batch.hessian_product(phi)(phi - anchor.phi)
        else:
            change = batch.at(phi).gradient - batch.at(anchor.phi).gradient
        return Point(phi, self.costs(phi), anchor.gradient + change)

    def costs(self, phi: Array) -> Array:
        return costs(self.coordinates.theta(phi), self.problem, self.loss)

    @property
    def is_inert(self) -> Array:
        """The entries of φ that change nothing, since their columns are constant."""
        return jnp.append(False, self.coordinates.basis == 0)[:, None]

    @property
    def kinks(self) -> Kinks:
        """For φ, whose intercept has none. Kinks need coordinates that only scale the slopes."""
        assert self.given_kinks is not None
        l1, lower, upper = self.given_kinks
        scale = jnp.where(self.is_inert[1:], 1, self.coordinates.basis[:, None]) * self.unit

        def with_intercept(values: Array, first: float) -> Array:
            return jnp.concatenate([jnp.full_like(values[:1], first), values])

        return Kinks(
            l1=with_intercept(l1 * (scale / self.unit) / self.unit, 0),
            lower=with_intercept(lower / scale, -jnp.inf),
            upper=with_intercept(upper / scale, jnp.inf),
        )

    def feasible(self, phi: Array) -> Array:
        return phi if self.given_kinks is None else self.kinks.clipped(phi)

    def may_move(self, point: Point) -> Array | None:
        """With kinks, the slopes that are free, or so nearly pulled free that rounding could decide it."""
        if self.given_kinks is None:
            return None
        lengths = jnp.append(1, self.preconditioner.spread * self.coordinates.basis)[:, None]
        terms = lengths * (plain_norms(lengths * point.phi) + jnp.sqrt(2 * jnp.abs(point.costs))) + self.kinks.l1
        pull = self.kinks.pull(point.phi, jnp.where(self.is_inert, 0, point.gradient))
        return (self.kinks.is_free(point.phi) | (pull >= -(epsilon(pull) ** _VERGE) * terms))[1:]

    def hessian_product(self, phi: Array) -> Callable[[Array], Array]:
        product = hessian_product(self.problem, self.loss, self.coordinates.theta(phi))
        return lambda direction: self.coordinates.gradient(product(self.coordinates.theta(direction)))

    def on(self, rows: Problem) -> "Objective":
        """The same function of φ, on other rows as they came."""
        centres = self.centres and isinstance(rows.X, Array)
        return Objective.of(rows, self.loss, self.given, self.precondition, centres, self.y_centre)

    def part(self, first: Array, count: int) -> "Objective":
        """On some of its own rows, with the same total weight."""
        rows = (self.problem.X, self.problem.y, self.problem.weights)
        X, y, weights = jax.tree.map(
            lambda values: jax.lax.dynamic_slice_in_dim(values, first, count, allow_negative_indices=False), rows
        )
        return replace(self, problem=self.problem._replace(X=X, y=y, weights=weights))

    def validation_cost(self, phi: Array) -> Array | None:
        return None if self.validation is None else self.cost(self.on(self.validation).costs(phi))

    def error(self, phi: Array, gradient: Array, exactly: bool = False) -> Array:
        """The Newton step is the error in θ. The squared loss's is cheap, and stands in for any other's until asked."""
        preconditioner = self.preconditioner
        theta, whitened = self.coordinates.theta(phi), preconditioner.whiten(gradient, self.coordinates)
        if exactly and not self.loss.is_quadratic:
            step = step_to_minimum(self.problem, self.loss, theta, whitened, preconditioner)
        else:
            step = preconditioner.whitened.theta(whitened)
        if self.may_be_flat and self.precondition != "whiten":
            theta = preconditioner.least_norm(theta)  # a start's flat part must not make the error look small
        return self._relative(step, theta)

    def relative(self, distance: Array, phi: Array) -> Array:
        """A distance in φ, as an error in θ."""
        return self._relative(self.coordinates.theta(distance), self.coordinates.theta(phi))

    def _relative(self, step: Array, theta: Array) -> Array:
        as_given = self.preconditioner._replace(mean=self.given.mean)
        error = relative_error(
            self.uncentring.theta(step), self._with_y_centre(self.uncentring.theta(theta), 1 / self.unit), as_given
        )
        return jnp.where(jnp.isnan(error), jnp.inf, error)

    def theta(self, phi: Array) -> Array:
        """In the user's units."""
        theta = self._with_y_centre(self.uncentring.theta(self.coordinates.theta(phi)) * self.unit, 1)
        if self.given_kinks is None:
            return theta
        # A slope at a bound is exactly that bound, whatever the scaling rounded, and even if its column is inert.
        (_, lower, upper), at = self.given_kinks, self.kinks
        slopes = jnp.where((phi <= at.lower)[1:], lower, jnp.where((phi >= at.upper)[1:], upper, theta[1:]))
        slopes = jnp.clip(slopes, lower, upper)
        return jnp.concatenate([theta[:1] - self.given.mean @ (slopes - theta[1:]), slopes])

    def phi(self, theta: Array) -> Array:
        """The inverse of `theta`."""
        theta = self._with_y_centre(theta, -1)
        return self.preconditioner.phi(self.preconditioner.phi(theta / self.unit, self.uncentring), self.coordinates)

    def _with_y_centre(self, theta: Array, factor: Scalar) -> Array:
        return theta if self.y_centre is None else jnp.asarray(theta).at[0].add(factor * self.y_centre)

    def scale(self, phi: Array) -> Array | None:
        """In the user's units, if the loss estimates one."""
        return (
            residual_scale(self.coordinates.theta(phi), self.problem, self.loss) if self.loss.estimates_scale else None
        )

    def has_lost_its_scale(self, point: Point) -> Array | bool:
        """With σ at 0 the loss has a corner. Newton's step is then tiny wherever θ is, and proves nothing."""
        scale = self.scale(point.phi)
        if scale is None:
            return False
        is_tiny = scale < epsilon(scale) ** 0.5 * self.given.y_scale
        return (is_tiny & (point.costs * self.unit * self.unit > _SCALES_IN_A_COST * scale)).any()

    def cost(self, costs: Array) -> Array:
        """The sum over the targets, in the user's units."""
        return (costs * self.unit * self.unit).sum()


def hessian_product(problem: Problem, loss: Loss, theta: Array) -> Callable[[Array], Array]:
    if loss.is_quadratic and hasattr(problem.X, "hessian_product"):  # the same map, at one read of X instead of two
        return partial(problem.X.hessian_product, problem)
    return jax.linearize(partial(jax.grad(total_cost), problem=problem, loss=loss), theta)[1]


def solve_with_hessian(
    product: Callable[[Array], Array], whitened_gradient: Array, preconditioner: Preconditioner
) -> Array:
    """By conjugate gradients in whitened coordinates. Infinite if that fails."""
    whitened = preconditioner.whitened

    def whitened_product(phi: Array) -> Array:
        return whitened.gradient(product(whitened.theta(phi)))

    size = absolute(whitened_gradient).max(axis=0)
    wanted = whitened_gradient * reciprocal(size)
    solution, _ = jax.scipy.sparse.linalg.cg(whitened_product, wanted, tol=epsilon(size) ** 0.75)
    is_solved = absolute(whitened_product(solution) - wanted).max() < _SOLVED
    return jnp.where(is_solved, whitened.theta(solution * size), jnp.inf)


def step_to_minimum(
    problem: Problem, loss: Loss, theta: Array, whitened_gradient: Array, preconditioner: Preconditioner
) -> Array:
    """Infinite unless θ is near a minimum. On a plateau or a saddle the gradient is zero too."""
    product = hessian_product(problem, loss, theta)
    step = solve_with_hessian(product, whitened_gradient, preconditioner)
    if loss.is_convex:
        return step

    def if_upward(direction: Array) -> Array:
        curved = product(direction)
        return jnp.where((direction * curved).sum(axis=0) < 0, jnp.nan, curved)

    # Conjugate gradients solve for a random right-hand side, meeting only upward curves, just at a minimum.
    whitened = preconditioner.whitened
    direction = whitened.theta(fixed_normals(whitened_gradient))
    probe = whitened.gradient(hessian_product(problem, SQUARED, theta)(direction))
    return jnp.where(jnp.isfinite(solve_with_hessian(if_upward, probe, preconditioner)).all(), step, jnp.inf)
