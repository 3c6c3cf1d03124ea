"""What the size of the slopes costs, and where they may lie. The intercept is spared."""

from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.linalg import Array, Scalar, absolute, namespace


class Kinks(NamedTuple):
    """The part of a penalty that has no derivative: l1·|θⱼ| (Tibshirani, 1996), and bounds. A row for each slope."""

    l1: Array
    lower: Array
    upper: Array

    def cost(self, slopes: Array) -> Array:
        return (self.l1 * absolute(slopes)).sum(axis=0)

    def clipped(self, slopes: Array) -> Array:
        return namespace(slopes, *self).clip(slopes, self.lower, self.upper)

    def proximal(self, slopes: Array, rate: Scalar) -> Array:
        """The point that best trades this cost against its distance from here. It is exactly 0 if that is near."""
        return self.clipped(slopes - namespace(slopes, *self).clip(slopes, -rate * self.l1, rate * self.l1))

    def is_free(self, slopes: Array) -> Array:
        """Whether each lies off every kink."""
        return (slopes > self.lower) & (slopes < self.upper) & ((slopes != 0) | (self.l1 == 0))

    def pull(self, slopes: Array, gradient: Array) -> Array:
        """How steeply the cost falls if each moves alone, the better way. It is negative where both ways rise."""
        xp = namespace(slopes, gradient, *self)
        up = xp.where(slopes < self.upper, -gradient - xp.where(slopes >= 0, self.l1, -self.l1), -np.inf)
        down = xp.where(slopes > self.lower, gradient - xp.where(slopes <= 0, self.l1, -self.l1), -np.inf)
        return xp.maximum(up, down)


class Penalty(NamedTuple):
    """(l2/2)·‖θ₁…θₙ‖² (Hoerl and Kennard, 1970), and perhaps kinks."""

    l2: Scalar = 0.0  # or (n, 1)
    kinks: Any = None  # `Kinks`, if it has any

    def cost(self, theta: Array) -> Array:
        """For each target."""
        ridge = (self.l2 * theta[1:] * theta[1:]).sum(axis=0) / 2
        return ridge if self.kinks is None else ridge + self.kinks.cost(theta[1:])

    def gradient(self, theta: Any) -> Any:
        """Of the ridge, by hand, for where autodiff can't go. It is linear, so it is also the Hessian's product."""
        xp = namespace(self.l2)
        return theta * xp.concatenate(
            [xp.zeros_like(self.l2, shape=(1, 1)), xp.broadcast_to(self.l2, (len(theta) - 1, 1))]
        )

    @property
    def curvature(self) -> Array:
        """What it adds to the Hessian's diagonal: for all slopes, or for each."""
        return namespace(self.l2).ravel(self.l2)

    @property
    def smooth(self) -> "Penalty":
        return Penalty(self.l2)

    @property
    def has_ridge(self) -> bool:
        """A traced one may not be zero."""
        return isinstance(self.l2, jax.Array) or bool(np.any(self.l2))

    def standardized(self, spread: Array) -> "Penalty":
        """The same penalty on the slopes that the columns would have if each were divided by its spread."""
        spread = spread[:, None]
        l2 = self.l2 * spread * spread if self.has_ridge else self.l2
        return Penalty(l2, self.kinks and self.kinks._replace(l1=self.kinks.l1 * spread))

    def of_slopes(self, chosen: Any) -> "Penalty":
        return jax.tree.map(lambda values: values[chosen] if np.ndim(values) else values, self)
