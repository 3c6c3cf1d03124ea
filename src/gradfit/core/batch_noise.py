"""The curvature that drawing batches adds, which lowers the largest stable rate."""

import jax.numpy as jnp

from gradfit.core.arrays import Array
from gradfit.core.coordinates import times
from gradfit.core.curvature import greatest_second_derivative
from gradfit.core.matrices import Sparse, as_dense
from gradfit.core.objective import Objective
from gradfit.core.sampling import Sampler


def row_curvatures(objective: Objective) -> Array:
    """The greatest curvature of a batch of each one row: its weight times ‖x‖², in the optimizer's coordinates."""
    problem, (shift, basis) = objective.pool.rows, objective.given.coordinates(objective.precondition)
    if isinstance(problem.X, Sparse) and basis.ndim == 1:  # the square is multiplied out, to keep X sparse
        shift, scales = shift[:, None], basis[:, None] ** 2
        squares = problem.X.squared() @ scales - 2 * (problem.X @ (shift * scales)) + (shift**2 * scales).sum()
    elif isinstance(problem.X, Sparse):
        squares = ((problem.X @ basis - shift @ basis) ** 2).sum(axis=1, keepdims=True)
    else:
        squares = (times(basis.T, (as_dense(problem.X) - shift).T) ** 2).sum(axis=0)[:, None]
    squares += problem.ones
    return squares if problem.weights is None else squares * problem.weights * len(squares) / problem.total_weight


def batch_noise(objective: Objective, sampler: Sampler) -> Array:
    """Below the rate 2 / (L + this), each step shrinks the expected squared error."""
    rows = len(objective.pool.rows.y)

    def variance(size: int) -> float:
        """Of a batch's mean, over that of one row."""
        return 1 / size if sampler.kind == "replace" else (rows - size) / (size * max(rows - 1, 1))

    batches = sampler.per_epoch(rows)
    mean_variance = ((batches - 1) * variance(sampler.size(rows)) + variance(sampler.last_size(rows))) / batches
    return mean_variance * _noise_of_one_row(objective) * greatest_second_derivative(objective)


def _noise_of_one_row(objective: Objective) -> Array:
    """The greatest eigenvalue of H⁻¹·mean(‖x‖²·xxᵀ). Where that matrix would be too large, a bound on it."""
    problem, preconditioner, curvatures = objective.pool.rows, objective.given, row_curvatures(objective)
    if isinstance(problem.X, Sparse) or preconditioner.root is None:
        return curvatures.max()
    slopes = (as_dense(problem.X) - preconditioner.mean) @ preconditioner.whitener
    whitened = jnp.pad(slopes, ((0, 0), (1, 0))).at[:, 0].set(problem.ones)
    shares = (1 if problem.weights is None else problem.weights) / problem.total_weight
    return jnp.linalg.eigvalsh(whitened.T @ (shares * curvatures * whitened))[-1]
