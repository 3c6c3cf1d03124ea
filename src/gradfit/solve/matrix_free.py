"""Learning the shape of the bowl from products with X alone, for data too wide or too sparse to factor."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from gradfit.core.cost import Problem
from gradfit.core.curvature import at_zero
from gradfit.core.losses import SQUARED
from gradfit.core.methods import ConjugateGradients, Tuning
from gradfit.core.penalty import Penalty
from gradfit.core.task import Recipe, Settings, Task
from gradfit.data.blocks import add, fold, one_blas_thread
from gradfit.data.moments import column_resolution, means_and_variances
from gradfit.data.other_rows import Fingerprint
from gradfit.data.residuals import mean_squares
from gradfit.data.rows import Rows, is_sparse
from gradfit.linalg import EPS, as_step, epsilon, namespace, power_of_two_above, reciprocal
from gradfit.linalg.preconditioner import Preconditioner, column_scale
from gradfit.linalg.rank import true_spread
from gradfit.solve import Plan
from gradfit.solve.driver import in_dtype, stretches

_RESOLVED = 1e-3  # what may remain of the probe's start; also about the chance that it overlooks a flat direction
_FLAT_GRADIENT, _FLAT_HYPOTHESIS = 0.75, 0.65  # powers of eps: what a flat direction leaves of each is rounding
_LANCZOS_MARGIN = 2  # the estimate of the least curvature comes from above, so it is divided by this
_TAKES_PART = 1e-5  # of a flat direction's largest entry: a smaller one is what the probe left unfinished
_GLANCE_ROWS = 256  # enough to tell the spread of the eigenvalues to a few per cent
_WIDEST_RANGE = 1e6  # past this, a few wild rows may hide what the others say, so that a direction only looks flat


def expected_steps(condition: float) -> float:
    """Conjugate-gradient steps for the probe and the fit together, at this condition number of X."""
    shrinkage = max(condition - 1, 1e-3) / (condition + 1)  # of the error in each step; never quite 0
    return math.log(1e-15) / math.log(shrinkage)


def probe(given: Rows, problem: Problem, plan: Plan) -> tuple[Preconditioner, Fingerprint] | None:
    """Find the least curvature, which turns a gradient into a bound on the error. None if that took too long.

    A small gradient proves nothing by itself: a nearly flat direction hides in it. So first descend on y = 0
    from a random start. The answer is known to be 0, and the start has a share in every direction, so once it
    is gone the Lanczos estimate has seen them all. What never goes lies in the flat directions.
    """
    rows, (spec, route, controls) = given.with_weights_in_range(), plan
    most_steps, may_give_up = route.probe_steps, route.has_fallback and route.is_automatic
    if may_give_up and isinstance(rows.X, np.ndarray) and expected_steps(_apparent_condition(rows.X)) > most_steps:
        return None
    mean, variance = means_and_variances(rows)
    if not np.isfinite(variance).all():
        return None
    scaling = scaling_of(mean, variance, rows, problem.penalty, spec.intercept)
    varies = np.append(False, scaling.spread > 0)
    start = np.where(varies, np.random.default_rng(0).standard_normal(len(varies)), 0)[:, None]
    unit = power_of_two_above(scaling.y_scale)
    with one_blas_thread():
        theta0 = scaling.whitened.theta(start) * unit
    recipe = Recipe(ConjugateGradients(), "scale", at_zero, "error", history_points=0, centres=False, may_be_flat=False)
    settings = Settings(
        SQUARED, Tuning(), np.zeros((), controls.float_type), as_step(most_steps), theta0, None, as_step(0)
    )
    task = in_dtype(Task(problem._replace(y=problem.y * 0), scaling, settings))

    is_ridged = bool(problem.penalty.curvature.all())
    sizes, betas, eps = [], [], epsilon(settings.tol)
    for state, result in stretches(recipe, task, longest=1):
        if size := np.asarray(state.memory.step_size)[0]:
            sizes.append(size)
            betas.append(np.asarray(state.memory.beta)[0])
        left = np.where(varies, np.asarray(state.point.phi)[:, 0], 0)
        with one_blas_thread():
            remaining, gradient = np.linalg.norm(left), np.linalg.norm(np.asarray(state.point.gradient)[:, 0])
        is_flat = remaining > _RESOLVED and gradient < eps**_FLAT_GRADIENT * remaining and not is_ridged
        if is_flat:  # the gradient shrinks as the square of the flatness, so ask the rows themselves
            is_flat = (
                _hypothesis_size(np.asarray(result.theta)[:, :1] / unit[0], rows) < eps**_FLAT_HYPOTHESIS * remaining
            )
        if remaining <= _RESOLVED or is_flat:
            break
        if may_give_up and len(sizes) > 1:
            least, greatest = _ritz_range(sizes, betas)
            if expected_steps(math.sqrt(greatest / least)) > most_steps:
                return None
    else:
        return None

    undetermined = scaling.undetermined
    if is_flat:
        takes_part = abs(left) > _TAKES_PART * abs(left).max()
        if (_dynamic_range(rows)[takes_part[1:]] > _WIDEST_RANGE).any():
            return None
        undetermined = undetermined | takes_part
    least, greatest = _ritz_range(sizes, betas)
    bounded = scaling._replace(
        whitener=scaling.whitener * math.sqrt(_LANCZOS_MARGIN / least),
        undetermined=undetermined,
        amplification=greatest / least,
    )
    return bounded, Fingerprint.of_rows(given, mean, np.sqrt(variance))


def lanczos_curvature(preconditioner: Preconditioner) -> tuple[float, float]:
    """The least and the greatest that the probe saw, on the scaled columns."""
    least = _LANCZOS_MARGIN / (float((preconditioner.whitener * preconditioner.spread).max()) ** 2 or _LANCZOS_MARGIN)
    return least, least * float(preconditioner.amplification)


def _apparent_condition(X: np.ndarray) -> float:
    """About the least that the scaled columns' condition number can be, from a few rows. It decides only the route.

    The mean square of the products of two rows is that of the Hessian's eigenvalues, and Kantorovich's inequality
    turns this into a bound on their range.
    """
    few = X[:: len(X) // _GLANCE_ROWS + 1].astype(np.float64)
    with np.errstate(all="ignore"):
        few -= few.mean(axis=0)
        few *= reciprocal(few.std(axis=0))
        products = few @ few.T
        mean_square = products[np.triu_indices(len(few), 1)].var() / products.diagonal().mean()
    return math.sqrt(mean_square) + math.sqrt(mean_square - 1) if 1 < mean_square < np.inf else 1.0


def scaling_of(mean: np.ndarray, variance: np.ndarray, rows: Rows, penalty: Penalty, intercept: bool) -> Preconditioner:
    """What the columns' moments say. It takes the scaled Hessian for the identity."""
    n = rows.features
    centre = mean[:n] if intercept else np.zeros(n)
    spread = np.sqrt(variance if intercept else variance + mean**2)
    varying = true_spread(spread[:n], centre, column_resolution(rows))
    penalised = np.hypot(varying, penalty.curvature**0.5)
    return Preconditioner(
        mean=centre,
        spread=penalised,
        y_scale=column_scale(spread[n:], mean[n:]),
        root=None,
        whitener=reciprocal(penalised),
        optimum=None,
        undetermined=np.append(False, penalised == 0),
        amplification=1.0,
        rounding=0.0,
        unexplained=np.zeros_like(mean[n:]),
        rows=float(rows.used),
    )


def _hypothesis_size(theta: np.ndarray, rows: Rows) -> float:
    return math.sqrt(mean_squares(theta.astype(np.float64), replace(rows, y=rows.y[:, :1] * 0))[0])


def _dynamic_range(rows: Rows) -> np.ndarray:
    """Each column's largest weighted entry, over the geometric mean of those that aren't zero."""
    with np.errstate(all="ignore"):
        if is_sparse(rows.X):
            sizes = abs(rows.X.astype(np.float64) * (1.0 if rows.weights is None else rows.weights**0.5)).tocsr()
            sizes.eliminate_zeros()
            largest, counts = sizes.max(axis=0).toarray(), np.bincount(sizes.indices, minlength=rows.features)
            logarithms = np.bincount(sizes.indices, np.log(sizes.data), rows.features)
        else:
            largest, counts, logarithms = fold(rows, _sizes, combine=_with_more_sizes)
        return largest / np.exp(logarithms / counts)


def _sizes(X: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
    xp, sizes = namespace(X), abs(X.astype(np.float64)) * (1.0 if weights is None else weights**0.5)
    return sizes.max(axis=0), (sizes > 0).sum(axis=0), xp.log(xp.where(sizes > 0, sizes, 1)).sum(axis=0)


def _with_more_sizes(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    return namespace(first[0]).maximum(first[0], second[0]), *add(first[1:], second[1:])


def _ritz_range(sizes: list[Any], betas: list[Any]) -> tuple[float, float]:
    """The extreme eigenvalues of the Lanczos matrix that conjugate gradients builds along the way."""
    from scipy.linalg import eigvalsh_tridiagonal

    if not sizes:
        return 1.0, 1.0
    size, beta = np.array(sizes, float), np.array(betas[1:], float)
    values = eigvalsh_tridiagonal(1 / size + np.append(0, beta / size[:-1]), np.sqrt(beta) / size[:-1])
    return max(values[0], EPS * values[-1]), values[-1]
