"""The curvature that drawing batches adds, which lowers the largest stable rate."""

import jax
import jax.numpy as jnp

from gradfit.core.arrays import Array, Scalar
from gradfit.core.cost import Matrix
from gradfit.core.curvature import greatest_second_derivative
from gradfit.core.matrices import Sparse, as_dense, take
from gradfit.core.objective import Objective
from gradfit.core.sampling import Extent, Sampler

_BLOCK_VALUES = 2**15


def row_curvatures(objective: Objective, rows: Array | int) -> Array:
    """The greatest curvature of a batch of each one row: its weight times ‖x‖², in the optimizer's coordinates."""
    problem, (shift, basis) = objective.pool.rows, objective.given.coordinates(objective.precondition)
    if isinstance(problem.X, Sparse) and basis.ndim == 1:  # the square is multiplied out, to keep X sparse
        shift, scales = shift[:, None], basis[:, None] ** 2
        squares = problem.X.squared() @ scales - 2 * (problem.X @ (shift * scales)) + (shift**2 * scales).sum()
    elif isinstance(problem.X, Sparse):
        squares = ((problem.X @ basis - shift @ basis) ** 2).sum(axis=1, keepdims=True)
    else:
        squares = _dense_squares(problem.X, shift, basis)
    squares = jnp.where(jnp.arange(len(squares))[:, None] < rows, squares + problem.ones, 0)  # the rest is padding
    return squares if problem.weights is None else squares * problem.weights * rows / problem.total_weight


def _dense_squares(X: Matrix, shift: Array, basis: Array) -> Array:
    """A block at a time, so that no copy of X is made."""
    rows = X.shape[0]
    size = min(max(_BLOCK_VALUES // X.shape[1], 1), rows)

    def of_block(first: Array) -> Array:
        centred = take(X, jnp.minimum(first + jnp.arange(size), rows - 1)) - shift
        return ((centred * basis if basis.ndim == 1 else centred @ basis) ** 2).sum(axis=1)

    return jax.lax.map(of_block, jnp.arange(0, rows, size)).reshape(-1, 1)[:rows]


def batch_noise(objective: Objective, sampler: Sampler, extent: Extent) -> Array:
    """Below the rate 2 / (L + this), each step shrinks the expected squared error."""
    rows, size, _ = extent

    def variance(size: Scalar) -> Scalar:
        """Of a batch's mean, over that of one row."""
        return 1 / size if sampler.kind == "replace" else (rows - size) / size / jnp.maximum(rows - 1, 1)

    batches = sampler.per_epoch(extent)
    mean_variance = ((batches - 1) * variance(size) + variance(sampler.last_size(extent))) / batches
    return mean_variance * _noise_of_one_row(objective, rows) * greatest_second_derivative(objective)


def _noise_of_one_row(objective: Objective, rows: Array) -> Array:
    """The greatest eigenvalue of H⁻¹·mean(‖x‖²·xxᵀ). Where that matrix would be too large, a bound on it."""
    problem, preconditioner, curvatures = objective.pool.rows, objective.given, row_curvatures(objective, rows)
    if isinstance(problem.X, Sparse) or preconditioner.root is None:
        return curvatures.max()
    slopes = (as_dense(problem.X) - preconditioner.mean) @ preconditioner.whitener
    whitened = jnp.pad(slopes, ((0, 0), (1, 0))).at[:, 0].set(problem.ones)
    shares = (1 if problem.weights is None else problem.weights) / problem.total_weight
    return jnp.linalg.eigvalsh(whitened.T @ (shares * curvatures * whitened))[-1]
