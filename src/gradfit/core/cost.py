"""The hypothesis and the cost. The descent's derivatives are `jax.grad` of `costs`, but see solve/on_rows.py."""

from typing import NamedTuple

from gradfit.core.losses import SQUARED, Loss
from gradfit.core.penalty import Penalty
from gradfit.linalg import Array, Scalar, namespace
from gradfit.linalg.factor import Factor
from gradfit.linalg.matrices import Matrix


class Problem(NamedTuple):
    """Rows to fit: the user's own, or the few that compression leaves. Theta is (n + 1, k) for k targets."""

    X: Matrix  # (m, n)
    y: Array  # (m, k)
    ones: Scalar  # the intercept's column: 1, 0 without an intercept, or (m, 1) once compressed
    weights: Array | None  # (m, 1)
    total_weight: Scalar
    penalty: Penalty


def predictions(theta: Array, X: Matrix, ones: Scalar = 1.0) -> Array:
    """h(x) = θ₀ + θ₁x₁ + … + θₙxₙ for each row."""
    return ones * theta[0] + X @ theta[1:]


def costs(theta: Array, problem: Problem, loss: Loss = SQUARED) -> Array:
    """J(θ) = Σ wᵢ·loss(h(xᵢ) − yᵢ) / Σ wᵢ + the penalty, for each target."""
    residuals = predictions(theta, problem.X, problem.ones) - problem.y
    return loss.mean(residuals, problem.weights, problem.total_weight) + problem.penalty.cost(theta)


def total_cost(theta: Array, problem: Problem, loss: Loss = SQUARED) -> Array:
    return costs(theta, problem, loss).sum()


def residual_scale(theta: Array, problem: Problem, loss: Loss) -> Array:
    """Huber's σ, for each target."""
    return loss.scale(predictions(theta, problem.X, problem.ones) - problem.y, problem.weights, problem.total_weight)


def compressed_problem(factor: Factor, penalty: Penalty, intercept: Scalar) -> Problem:
    """A few rows that have the same cost as all of them."""
    xp, n = namespace(factor.triangle), factor.features
    rows = xp.concatenate([factor.mean[None], factor.triangle])
    ones = xp.eye(len(rows), 1, dtype=rows.dtype) * intercept
    return Problem(X=rows[:, :n], y=rows[:, n:], ones=ones, weights=None, total_weight=1.0, penalty=penalty)
