"""Wide dense rows: conjugate gradients in float64, preconditioned by a factor of 8-bit products.

Rounding adds noise to each column, so a direction that is flat in the rows curves about that much in the factor. If
every direction curves far more, the factor is near the Hessian, and so turns a gradient into a bound on the error.

Each step is a pass, so the host loop takes them. A compiled loop would have to call back for each product, and so could
not be kept on disk; compiling it would take as long as the fit.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradfit.core.methods import ConjugateMemory, conjugate_step
from gradfit.core.objective import Point
from gradfit.core.penalty import Penalty
from gradfit.core.stopping import finalise
from gradfit.data.blocks import one_blas_thread
from gradfit.data.byte_products import ROUNDING_VARIANCE, byte_products, byte_scale
from gradfit.data.moments import Origin, column_spreads, find_origin
from gradfit.data.residuals import gradient_and_mean_squares
from gradfit.data.rows import Rows
from gradfit.data.source import Source
from gradfit.linalg import EPS, Array, absolute, cholesky_maps, power_of_two_above
from gradfit.linalg.doubled import Doubled
from gradfit.linalg.preconditioner import Coordinates, Preconditioner, relative_error, rounding_error
from gradfit.solve import Plan
from gradfit.solve.host_loop import Visit, followed
from gradfit.solve.matrix_free import scaling_of
from gradfit.solve.prepare import Prepared
from gradfit.solve.running import Solution

_LEAST_CURVATURE = 20 * ROUNDING_VARIANCE  # rounding alone gives this much to one flat direction in 100,000 at most
_MARGIN = 4  # for the factor's distance from the Hessian, and for a least curvature that is estimated from above
_ITERATIONS = 4  # each magnifies a direction that only rounding curves twenty times more than the others
_GLANCE_COLUMNS = 64
_THREADED_COLUMNS = 3_500  # from here a second thread gains more than its spinning then costs the passes
_MOST_OFFSET = 1e6  # in a column's spreads
_MOST_STEPS = 30  # with more, a better factor is cheaper
_UNCHANGED = 1e-10


class Gradient(NamedTuple):
    """At one θ, with the mean squared residual. As a fingerprint, it tells later whether the rows have changed."""

    theta: Any
    origin: Origin
    unit: Any
    coordinates: Coordinates
    sums: np.ndarray = np.zeros(0)

    def measure(self, rows: Rows) -> np.ndarray:
        arguments = (rows.weight, Penalty(), self.origin, self.unit)
        gradient, squares = gradient_and_mean_squares(Doubled.of(self.theta), rows, *arguments)
        return np.vstack([self.coordinates.gradient(gradient.high), squares])

    def matches(self, sums: np.ndarray) -> bool:
        return np.allclose(sums, self.sums, _UNCHANGED, _UNCHANGED * abs(self.sums).max())


@np.errstate(all="ignore")
def by_rough_factor(source: Source, plan: Plan) -> Solution | None:
    """None where the rounding could hide a direction. A glance at a few rows and columns often shows that already."""
    (spec, _, controls), rows, n = plan, source.data.with_weights_in_range(), source.shape.features
    if (found := byte_scale(rows, spec.intercept)) is None:
        return None
    scale, sample = found
    penalty = spec.penalty(n, partial(column_spreads, rows))
    ridge = np.append(not spec.intercept, np.broadcast_to(penalty.curvature, n)) / scale.step[: n + 1] ** 2
    few = sample[:, 1 : min(n, _GLANCE_COLUMNS) + 1]
    with one_blas_thread():
        least = np.linalg.eigvalsh(few.T @ few / len(few))[0] + ridge[1:].max()
    if not (least > _LEAST_CURVATURE / 2 and abs(scale.centre / scale.step / sample.std()).max() < _MOST_OFFSET):
        return None

    products = byte_products(rows, scale)
    products[0] *= spec.intercept
    variance, moments = products.diagonal()[1:] * scale.step[1:] ** 2, np.float64(products[: n + 1, n + 1 :])
    products[np.diag_indices(n + 1)] += ridge
    lengths = np.sqrt(np.float64(products.diagonal()[: n + 1, None]))
    with one_blas_thread() if n < _THREADED_COLUMNS else nullcontext():
        solve, multiply = cholesky_maps(products[: n + 1, : n + 1])
    with one_blas_thread():
        if not (1 / _greatest(solve, n + 1) > _LEAST_CURVATURE and np.isfinite(moments).all()):
            return None
        least = 1 / _greatest(lambda vector: lengths * solve(lengths * vector), n + 1)
        greatest = _greatest(lambda vector: multiply(vector / lengths) / lengths, n + 1)
        scaling = scaling_of(scale.centre[1:], variance, rows, penalty, spec.intercept)
        bounded = scaling._replace(whitener=scaling.whitener * (_MARGIN / least) ** 0.5, amplification=greatest / least)

        units = scaling.whitened.basis * scale.step[1 : n + 1]  # the factor's coordinates are the bytes'
        units = np.append(scale.step[0], units)[:, None]
        theta = scaling.whitened.theta(solve(np.asarray(moments)) / units * scale.step[n + 1 :])
        theta[0] += scale.centre[n + 1 :]
    start = controls.start((n + 1, theta.shape[1]), np.float64)
    theta = theta if start is None else np.array(start) * np.append(spec.intercept, np.ones(n))[:, None]
    first = Gradient(theta, find_origin(rows), power_of_two_above(scaling.y_scale), scaling.whitened)
    first = first._replace(sums=first.measure(rows))

    visits = _steps(first, rows, penalty, lambda gradient: solve(gradient / units) / units, bounded, plan)
    result = followed(visits, plan, controls.tolerance())
    noise = np.sqrt(2 * result.cost) * np.ones_like(scaling.unexplained)
    result = result._replace(theta=result.theta.astype(controls.float_type))
    floor = rounding_error(result.theta, bounded._replace(unexplained=np.minimum(noise, scaling.y_scale)))
    result = finalise(
        result._replace(history=result.history if controls.keeps_history else None), floor, controls.tolerance()
    )
    return Solution(source, plan, Prepared(None, bounded, penalty, fingerprint=first), result)


def _steps(
    first: Gradient, rows: Rows, penalty: Penalty, solve: Callable[[Array], Array], bounded: Preconditioner, plan: Plan
) -> Iterator[Visit]:
    """φ is the way from the first θ, on centred and scaled columns. Each step reads the rows once."""
    coordinates, unit, no_y = (first.coordinates, first.unit, replace(rows, y=0 * rows.y))
    moves = np.append(plan.spec.intercept, np.ones(rows.features))[:, None]

    def hessian_product(direction: Array) -> Array:
        """With no origin to subtract, which is quicker. It only loses digits of a way that is short already."""
        theta = Doubled.of(np.asarray(coordinates.theta(direction)))
        product = gradient_and_mean_squares(theta, no_y, rows.weight, penalty, Origin(None, None), np.ones(1))[0]
        return moves * coordinates.gradient(product.high)

    gradient = moves * (first.sums[:-1] + coordinates.gradient(penalty.gradient(first.theta / unit)))
    point = Point(0 * gradient, first.sums[-1] / 2 + penalty.cost(first.theta / unit), gradient)
    memory = ConjugateMemory.at(point)
    # The error's energy norm bounds any of its parts: the intercept's by this, and the slopes' by the least curvature.
    of_intercept = moves * coordinates.gradient(np.eye(len(gradient), 1))
    reach = np.vstack(
        [np.sqrt(_MARGIN * of_intercept.T @ solve(of_intercept)), bounded.whitener[:, None] / rows.features**0.5]
    )
    offset = absolute(coordinates.shift * coordinates.basis).max()
    for step in range(plan.controls.steps_done, plan.controls.steps_done + _MOST_STEPS):
        with one_blas_thread():
            theta, downhill = first.theta + coordinates.theta(point.phi) * unit, solve(point.gradient)
            energy = np.sqrt(abs((point.gradient * downhill).sum(axis=0)))
            drift = EPS * (1 + offset) * bounded.amplification**0.5 * np.linalg.norm(point.phi, axis=0)
            error = float(relative_error(reach * (energy + drift) * unit, theta, bounded))
        yield Visit(step, theta, (point.costs.clip(min=0) * unit * unit).sum(), np.inf if np.isnan(error) else error)
        memory = conjugate_step(point, memory, hessian_product, downhill)
        point = memory.point


def _greatest(product: Callable[[Any], Any], size: int) -> float:
    """Eigenvalue, by power iteration, and so from below."""
    vector = np.random.default_rng(0).standard_normal((size, 1))
    for _ in range(_ITERATIONS):
        vector = product(vector / np.linalg.norm(vector))
    return float(np.linalg.norm(vector))
