"""The derivatives of the squared loss, as the textbook works them out.

They run on NumPy, on JAX and on sparse matrices.
"""

from gradfit.core.arrays import Array, Scalar, namespace
from gradfit.core.cost import Problem, predictions


def residuals(theta: Array, X: Array, y: Scalar) -> Array:
    """r = h(x) − y."""
    return X.dot(theta[1:]) + theta[:1] - y  # unlike @, dot lets other threads run however small the result


def gradient_sums(residual: Array, X: Array, weights: Array | None) -> tuple[Array, Array]:
    """Σ w·r and Σ w·r·x, which are ∂J/∂θ₀ and ∂J/∂θⱼ times Σ w."""
    weighted = residual if weights is None else residual * weights
    return weighted.sum(axis=0), X.T.dot(weighted)


def sum_of_squares(residual: Array, weights: Array | None) -> Array:
    """Σ w·r², which is 2J times Σ w."""
    return namespace(residual).vecdot(residual.T, (residual if weights is None else residual * weights).T)


def gradient_on_a_factor(theta: Array, problem: Problem) -> tuple[Array, Array]:
    """∇J, and the mean squared residual, from compressed rows."""
    residual = predictions(theta, problem.X, problem.ones) - problem.y
    design = namespace(theta).hstack([problem.ones, problem.X])
    return design.T @ residual + problem.penalty.gradient(theta), sum_of_squares(residual, None)
