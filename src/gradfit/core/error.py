"""The relative error in θ, and a run's final status. docs/accuracy.md explains the measure."""

from gradfit.core.arrays import Array, Scalar, absolute, epsilon, namespace, plain_norms
from gradfit.core.preconditioner import Preconditioner
from gradfit.core.result import CONVERGED, DIVERGED, STALLED, Result, Status


def slope_size(theta: Array, preconditioner: Preconditioner) -> Array:
    """The norm of the slopes in standard units. Zero has no relative error, so tiny slopes count as a fixed size."""
    negligible = epsilon(theta) ** 0.25  # in float64, slopes that explain 1e-8 of y's variance
    return namespace(theta).maximum(_standard_norm(theta, preconditioner), negligible)


def relative_error(difference: Array, theta: Array, preconditioner: Preconditioner) -> Array:
    """The size of a difference relative to θ, whatever the units and offsets of X and y.

    The slopes are judged apart from the intercept, or a large offset would hide their error.
    """
    size, y_scale = slope_size(theta, preconditioner), preconditioner.y_scale
    slope_error = _standard_norm(difference, preconditioner) / size
    intercept_size = size + (absolute(theta[0]) + absolute(preconditioner.mean) @ absolute(theta[1:])) / y_scale
    intercept_error = absolute(difference[0]) / y_scale / intercept_size
    return namespace(theta).maximum(slope_error, intercept_error).max()


def rounding_error(theta: Array, preconditioner: Preconditioner) -> Array:
    """The relative error that rounding leaves in θ, however long the descent: that of θ, of the rows and of H."""
    amplification, rounding = preconditioner.amplification, preconditioner.rounding
    # Errors in separate rows mostly cancel. The cube root, in place of the square root, allows for sorted rows.
    averaging = namespace(theta).minimum(1, 2 / preconditioner.rows ** (1 / 3)).astype(preconditioner.unexplained.dtype)
    noise_to_signal = (preconditioner.unexplained / preconditioner.y_scale / slope_size(theta, preconditioner)).max()
    from_residuals = (rounding + epsilon(preconditioner.unexplained)) * averaging * noise_to_signal
    return 2 * epsilon(theta) * amplification**0.5 + (rounding + from_residuals) * amplification


def finalise(result: Result, floor: Scalar, tol: Scalar) -> Result:
    """A run that reached its own optimum has converged only if rounding, the `floor`, left that near the true one."""
    xp = namespace(result.theta)
    code = xp.where(
        xp.isfinite(result.theta).all(), result.status.code, DIVERGED
    )  # it may overflow in the user's units
    error = xp.where(code == DIVERGED, result.error, xp.maximum(result.error, xp.where(xp.isnan(floor), xp.inf, floor)))
    code = xp.where((code == CONVERGED) & ~(error < tol), STALLED, code)
    return result._replace(error=error, status=Status(code))


def _standard_norm(theta: Array, preconditioner: Preconditioner) -> Array:
    return plain_norms(preconditioner.spread[:, None] * theta[1:] / preconditioner.y_scale)
