"""What one residual costs. A residual is h(x) − y."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from gradfit.linalg import Array, Scalar, epsilon, namespace

LossName: TypeAlias = Literal["squared", "huber", "absolute"]
LossFunction: TypeAlias = Callable[[jax.Array], jax.Array]

HUBER_THRESHOLD = 1.35  # scales, which on normal errors keeps most of least squares' efficiency
_MOST_SCALE_STEPS = 100


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Huber:
    """Squared within the threshold and linear beyond (Huber, 1964)."""

    threshold: Scalar

    def __call__(self, residual: Array) -> jax.Array:
        clipped = jnp.clip(residual, -self.threshold, self.threshold)
        return clipped * (residual - clipped / 2)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pinball:
    """Linear on each side of zero (Koenker and Bassett, 1978)."""

    over: Scalar  # the cost of each unit by which the hypothesis is too high
    under: Scalar

    def __call__(self, residual: Array) -> Any:
        return namespace(residual, self.over).maximum(self.over * residual, -self.under * residual)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Function:
    """Any other loss, or a schedule. It is compiled into a program, where the numbers of those above are arguments."""

    function: Callable[..., Array]

    def __call__(self, residual: Array) -> Array:
        return self.function(residual)


def _flag() -> bool:
    return field(default=False, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Loss:
    of: Huber | Pinball | Function  # of each residual
    is_quadratic: bool = _flag()  # then the Hessian is constant, and compressed rows can stand in for the real ones
    is_convex: bool = _flag()  # then any point with a zero gradient is an optimum
    estimates_scale: bool = _flag()  # then a residual costs σ·(½ + of(r/σ)), at the σ that makes the mean least
    held_scale: Array | None = None  # in place of that σ
    unit: Array | None = None  # that the residuals come in, and whose square the cost goes in; None for y's own

    def mean(self, residuals: Array, weights: Array | None, total_weight: Scalar) -> Array:
        """For each target."""
        if self.unit is not None:
            return replace(self, unit=None).mean(residuals * self.unit, weights, total_weight) / self.unit / self.unit
        if self.estimates_scale:
            scale = self.scale(residuals, weights, total_weight) if self.held_scale is None else self.held_scale
            losses = self.at_scale(residuals, scale)
        else:
            losses = self.of(residuals)
        return (losses if weights is None else weights * losses).sum(axis=0) / total_weight

    def at_scale(self, residuals: Array, scale: Scalar) -> Array:
        """Jointly convex in θ and σ (Huber, 1981; Owen, 2007)."""
        return scale * (0.5 + self.of(residuals / scale))

    def scale(self, residuals: Array, weights: Array | None, total_weight: Scalar) -> Array:
        """The best σ, in y's units. It solves σ² = mean(min(r², threshold²·σ²)), by Newton's method from above."""
        assert isinstance(self.of, Huber)
        residuals, bound = residuals if self.unit is None else residuals * self.unit, self.of.threshold**2
        size = jax.lax.stop_gradient(jnp.where(residuals.any(axis=0), jnp.abs(residuals).max(axis=0), 1))
        squares, shares = (residuals / size) ** 2, (1 if weights is None else weights) / total_weight

        def improved(variance: Array, squares: Array, shares: Scalar) -> Array:
            is_inside = squares <= bound * variance
            inside, outside = (shares * jnp.where(is_inside, squares, 0)).sum(0), (shares * ~is_inside).sum(0)
            return inside / jnp.maximum(1 - bound * outside, epsilon(squares))

        fixed = jax.lax.stop_gradient((squares, shares))
        first = (fixed[0] * fixed[1]).sum(axis=0)
        variance = jax.lax.while_loop(
            lambda state: (state[0] < state[1]).any() & (state[2] < _MOST_SCALE_STEPS),
            lambda state: (jnp.minimum(improved(state[0], *fixed), state[0]), state[0], state[2] + 1),
            (first, jnp.full_like(first, jnp.inf), 0),
        )[0]
        # Once more, since this last step has σ's derivative.
        return size * jnp.sqrt(jnp.maximum(improved(variance, squares, shares), epsilon(squares) ** 4))


def _squared(residual: Array) -> Array:
    return residual**2 / 2


SQUARED = Loss(Function(_squared), is_quadratic=True, is_convex=True)
LOSSES = {
    "squared": SQUARED,
    "huber": Loss(Huber(HUBER_THRESHOLD), is_convex=True, estimates_scale=True),
    "absolute": Loss(Pinball(over=1.0, under=1.0), is_convex=True),
}


WITH_NO_SCALE = Pinball(HUBER_THRESHOLD, HUBER_THRESHOLD)  # what is left of "huber" when σ is 0


def as_loss(given: LossName | LossFunction) -> Loss:
    if callable(given):
        return Loss(given, is_convex=True) if isinstance(given, Huber | Pinball) else Loss(Function(given))
    if given not in LOSSES:
        names = ", ".join(map(repr, LOSSES))
        raise ValueError(
            f"loss must be {names}, huber(threshold), quantile(q) or a JAX function of the residuals, not {given!r}"
        )
    return LOSSES[given]
