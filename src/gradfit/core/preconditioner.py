"""What is known of the squared loss's bowl: enough to precondition any descent, and to tell its error."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradfit.core.arrays import Array, Scalar, column_norms, epsilon, namespace, reciprocal
from gradfit.core.coordinates import Coordinates, Unchanged, times
from gradfit.core.factor import CORRECTABLE_ERROR, Factor, amplification, by_qr
from gradfit.core.penalty import Penalty
from gradfit.core.rank import Subspace, column_noise, curved_subspace
from gradfit.core.result import Face

PreconditionName: TypeAlias = Literal["none", "scale", "whiten"]
Precondition: TypeAlias = PreconditionName | Literal["centre"]  # for collinear columns with no factor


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
    factor: Factor, penalty: Penalty, intercept: bool, find_subspace: Callable[..., Subspace] = curved_subspace
) -> Preconditioner:
    xp, n = namespace(factor.triangle), factor.features
    triangle, inverse = factor.triangle, factor.inverse
    mean = xp.where(intercept, factor.mean, 0)
    # The penalty, and the means that no intercept takes up, act as more rows.
    extra = [] if intercept else [factor.mean[None]]
    if penalty.has_ridge:
        extra.append(penalty.curvature[:, None] ** 0.5 * xp.eye(n, triangle.shape[1], dtype=triangle.dtype))
    if extra:
        triangle, inverse = by_qr(xp.concatenate([triangle, *extra]), n), None

    spread = column_norms(triangle)
    y_scale, spread = column_scale(spread[n:], factor.mean[n:]), spread[:n]
    noise = noise_under(penalty, spread, mean[:n], factor.resolution)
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


def noise_under(penalty: Penalty, spread: Array, mean: Array, resolution: Scalar) -> Array:
    """Of each column. Under a ridge, no rounding in the data can make a direction flat."""
    return column_noise(spread, mean, namespace(spread).where(penalty.curvature > 0, 0, resolution))


def face_of(factor: Factor, penalty: Penalty, intercept: bool, theta: Array, may_move: Array) -> Face:
    """The rank and the conditioning of the columns that may move, for the worst target."""
    xp, n, kinks = namespace(factor.triangle, may_move), factor.features, penalty.kinks

    def of_target(may_move: Array) -> tuple[Array, Array]:
        undetermined = xp.zeros(n + 1, bool)
        if xp is np and not may_move.any():
            return undetermined, np.ones((), theta.dtype)
        columns = np.flatnonzero(may_move) if xp is np else np.arange(n)  # traced, the others can only be zeroed
        kept, places = xp.append(may_move[columns], True), np.append(columns, n)
        some = factor._replace(
            features=len(columns),
            mean=factor.mean[places] * kept,
            triangle=by_qr(factor.triangle[:, places] * kept, len(columns)),
            resolution=xp.broadcast_to(factor.resolution, n)[columns],
            inverse=None,
        )
        l2 = penalty.of_slopes(columns).l2 * kept[:-1, None] if penalty.has_ridge else 0.0
        found = precondition(some, Penalty(l2), intercept)
        is_flat = found.undetermined & xp.roll(kept, 1)
        if xp is np:
            undetermined[np.append(0, columns + 1)] = is_flat
        return undetermined if xp is np else is_flat, xp.asarray(found.amplification)

    if xp is np:
        undetermined, amplification = map(np.array, zip(*map(of_target, may_move.T), strict=True))
    else:
        undetermined, amplification = jax.lax.map(of_target, may_move.T)
    # With bounds alone, steps on a face that is beyond doubt do as well as any without kinks.
    is_squared_again = kinks.l1.any() | (may_move & ~kinks.is_free(theta[1:])).any()
    is_squared_again |= amplification.max() * epsilon(theta) > CORRECTABLE_ERROR
    rounding = epsilon(theta) * is_squared_again.astype(theta.dtype)
    return Face(xp.any(undetermined, axis=0), amplification.max(), rounding)


def column_scale(spread: Array, mean: Array) -> Array:
    """The size of each column: its spread, or failing that its mean, or failing that 1."""
    xp = namespace(spread)
    return xp.where(spread > 0, spread, xp.where(mean != 0, abs(mean), 1))
