"""Preconditioning is a change of variables, θ = Pφ. The optimizer sees only φ.

What is known of the squared loss's bowl gives P, and also tells the error in θ. docs/method.md explains that measure.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradfit.linalg import Array, Scalar, absolute, column_norms, epsilon, namespace, plain_norms, reciprocal
from gradfit.linalg.factor import Factor, amplification, by_qr
from gradfit.linalg.rank import Subspace, column_noise, curved_subspace

PreconditionName: TypeAlias = Literal["none", "scale", "whiten"]
Precondition: TypeAlias = PreconditionName | Literal["centre"]  # for collinear columns with no factor


class Coordinates(NamedTuple):
    shift: Array  # (n,): φ₀ is the hypothesis at this point
    basis: Array  # (n, r), or (n,) for a diagonal

    def theta(self, phi: Array) -> Array:
        slopes = times(self.basis, phi[1:])
        return namespace(slopes).concatenate([phi[:1] - self.shift @ slopes, slopes])

    def gradient(self, theta_gradient: Array) -> Array:
        """The gradient in φ, by the chain rule: the transpose of `theta`."""
        slopes = times(self.basis.T, theta_gradient[1:] - self.shift[:, None] * theta_gradient[:1])
        return namespace(slopes).concatenate([theta_gradient[:1], slopes])


class Unchanged(Coordinates):
    """θ = φ. XLA would not drop the products with zeros and ones, which take a third of a small step."""

    def theta(self, phi: Array) -> Array:
        return phi


def times(matrix: Array, columns: Array) -> Array:
    """A matrix of one dimension is a diagonal."""
    return matrix[:, None] * columns if matrix.ndim == 1 else matrix @ columns


class Face(NamedTuple):
    """Where the cost has kinks, what the parameters that can still move are like."""

    undetermined: Array  # (n + 1,)
    amplification: Array
    rounding: Array  # relative, in the gradient; 0 if it counts for no more than without kinks


class Preconditioner(NamedTuple):
    """H is the Hessian in the slopes, after centring and with the penalty.

    Where H was never formed, `root` and `optimum` are None, and `whitener` is a diagonal that bounds H⁻¹ from above.
    """

    mean: Array  # (n,): of X; zeros without an intercept
    spread: Array  # (n,): the square root of H's diagonal
    y_scale: Array  # (k,): the size of each target; never zero
    root: Any  # (r, n), with root.T @ root = H
    whitener: Array  # (n, r), with whitener @ whitener.T = H⁺
    optimum: Any  # (r + 1, k): the factor's own, in whitened coordinates
    undetermined: Array  # (n + 1,): the parameters that the data doesn't pin down
    amplification: Scalar  # about H's condition number
    rounding: Scalar  # the relative error in H
    unexplained: Array  # (k,): the residuals' root mean square at the optimum
    rows: Scalar

    @property
    def whitened(self) -> Coordinates:
        """The coordinates in which H is the identity."""
        return Coordinates(self.mean, self.whitener)

    def coordinates(self, precondition: Precondition) -> Coordinates:
        xp = namespace(self.mean)
        if precondition == "none":
            return Unchanged(xp.zeros_like(self.mean), xp.ones_like(self.mean))
        if precondition == "centre":  # one scale for all columns, so the norm of the slopes keeps its meaning
            return Coordinates(self.mean, xp.where(self.spread > 0, reciprocal(self.spread.max()), 0))
        if precondition == "scale":
            return Coordinates(self.mean, reciprocal(self.spread))
        return self.whitened

    def phi(self, theta: Array, coordinates: Coordinates) -> Array:
        """The inverse of `coordinates.theta`, apart from flat directions."""
        inverse = reciprocal(coordinates.basis) if coordinates.basis.ndim == 1 else self.root
        return namespace(theta).concatenate([theta[:1] + coordinates.shift @ theta[1:], times(inverse, theta[1:])])

    def newton_step(self, theta_gradient: Array) -> Array:
        """H⁻¹∇J, which for the squared loss is θ − θ*."""
        return self.whitened.theta(self.whitened.gradient(theta_gradient))

    def whiten(self, phi_gradient: Array, coordinates: Coordinates) -> Array:
        """A gradient in the given coordinates, rewritten in the whitened ones."""
        if coordinates.basis.ndim == 2:
            return phi_gradient
        slopes = times(reciprocal(coordinates.basis), phi_gradient[1:])
        centred = Coordinates(self.mean - coordinates.shift, self.whitener)
        return centred.gradient(jnp.concatenate([phi_gradient[:1], slopes]))

    def on(self, face: Face | None) -> "Preconditioner":
        """With kinks, only the slopes that can move have a say in the rank and the rounding."""
        if face is None:
            return self
        rounding = namespace(face.amplification).maximum(self.rounding, face.rounding)
        return self._replace(undetermined=face.undetermined, amplification=face.amplification, rounding=rounding)

    def least_norm(self, theta: Array) -> Array:
        """θ without its part in the flat directions, which changes no prediction."""
        return self.whitened.theta(self.phi(theta, self.whitened))


def precondition(
    factor: Factor, l2: Scalar, intercept: bool, find_subspace: Callable[..., Subspace] = curved_subspace
) -> Preconditioner:
    xp, n = namespace(factor.triangle), factor.features
    triangle, inverse = factor.triangle, factor.inverse
    mean = xp.where(intercept, factor.mean, 0)
    # The penalty, and the means that no intercept takes up, act as more rows.
    extra = [] if intercept else [factor.mean[None]]
    if isinstance(l2, jax.Array) or np.any(l2):
        extra.append(xp.reshape(l2, (-1, 1)) ** 0.5 * xp.eye(n, triangle.shape[1], dtype=triangle.dtype))
    if extra:
        triangle, inverse = by_qr(xp.concatenate([triangle, *extra]), n), None

    spread = column_norms(triangle)
    y_scale, spread = column_scale(spread[n:], factor.mean[n:]), spread[:n]
    noise = noise_under(l2, spread, mean[:n], factor.resolution)
    spread = xp.where(noise < np.inf, spread, 0)
    curved = find_subspace(triangle, inverse, noise, mean[:n])

    rounding = factor.rounding
    if not intercept:  # H is then mostly the means, and only the rest of it carries the factor's rounding
        centred, whole = (
            ((part[:, None] * curved.whitener) ** 2).sum() for part in (column_norms(factor.triangle[:, :n]), spread)
        )
        share = xp.maximum((centred * reciprocal(whole)) ** 0.5, epsilon(triangle))
        rounding = rounding * share
    return Preconditioner(
        mean=mean[:n],
        spread=spread,
        y_scale=y_scale,
        root=curved.root,
        whitener=curved.whitener,
        optimum=xp.concatenate([mean[None, n:], curved.explained]),
        undetermined=curved.undetermined,
        amplification=amplification(spread, curved.whitener),
        rounding=rounding,
        unexplained=curved.unexplained,
        rows=factor.rows,
    )


def noise_under(l2: Scalar, spread: Array, mean: Array, resolution: Scalar) -> Array:
    """Of each column. Under a ridge, no rounding in the data can make a direction flat."""
    return column_noise(spread, mean, namespace(spread).where(namespace(l2).ravel(l2) > 0, 0, resolution))


def column_scale(spread: Array, mean: Array) -> Array:
    """The size of each column: its spread, or failing that its mean, or failing that 1."""
    xp = namespace(spread)
    return xp.where(spread > 0, spread, xp.where(mean != 0, abs(mean), 1))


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


def _standard_norm(theta: Array, preconditioner: Preconditioner) -> Array:
    return plain_norms(preconditioner.spread[:, None] * theta[1:] / preconditioner.y_scale)
