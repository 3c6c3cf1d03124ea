"""What to minimise, as the user states it: a loss, and `l1`, `l2` and `bounds`, each a number or one for each slope."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import jax
import numpy as np

from gradfit.core.losses import Huber, LossFunction, LossName, Pinball, as_loss
from gradfit.core.penalty import Kinks, Penalty
from gradfit.linalg import Array, Scalar, namespace
from gradfit.support.checks import check_number, one_or_several

PerSlope: TypeAlias = Scalar | Sequence[float]
Bounds: TypeAlias = tuple[PerSlope | None, PerSlope | None]


@dataclass(frozen=True)
class Spec:
    """What to minimise."""

    loss: LossName | LossFunction = "squared"
    intercept: bool = True
    l1: Any = 0.0
    l2: Any = 0.0
    bounds: Bounds | None = None
    standardize: bool = False

    def penalty(self, features: int, spread: Callable[[], Array] | None = None) -> Penalty:
        """`standardize` applies only if the columns' spreads can be asked for."""
        penalty = as_penalty(features, self.l1, self.l2, self.bounds)
        return penalty.standardized(spread()) if self.standardize and spread else penalty

    @cached_property
    def has_kinks(self) -> bool:
        return has_kinks(self.l1, self.bounds)

    @cached_property
    def has_ridge(self) -> bool:
        return is_given(self.l2)

    @property
    def is_squared(self) -> bool:
        return self.loss == "squared"

    @property
    def is_pinball(self) -> bool:
        return isinstance(as_loss(self.loss).of, Pinball)


def huber(threshold: float) -> Huber:
    """The Huber loss with a fixed threshold, in y's units. `loss="huber"` estimates one instead.

    >>> huber(1.0)(np.array([0.5, 3.0])).tolist()
    [0.125, 2.5]
    """
    return Huber(_checked("threshold", threshold, lambda value: value > 0, "a positive number"))


def quantile(q: float) -> Pinball:
    """The loss whose fit lies above this share of the rows: q·(y − h) where y is higher, and (1 − q)·(h − y) elsewhere.

    >>> quantile(0.75)(np.array([-4.0, 4.0])).tolist()
    [3.0, 1.0]
    """
    q = _checked("q", q, lambda value: 0 < value < 1, "between 0 and 1")
    return Pinball(over=1 - q, under=q)


def _checked(name: str, value: float, allows: Callable[[float], bool], wanted: str) -> float:
    if value is None or isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} must be {wanted}, and not traced; for a traced one, write the loss as a function")
    check_number(name, value, allows, wanted)
    return float(value)


def as_penalty(features: int, l1: Any = 0.0, l2: Any = 0.0, bounds: Any = None) -> Penalty:
    """Kinks always come whole, so that a lasso and a bounded fit compile the same program."""
    given = one_or_several("l2", l2)
    ridge: Scalar = _for_each_slope("l2", given, features) if given.ndim else given
    if isinstance(ridge, np.ndarray) and not ridge.ndim:
        ridge = float(ridge)
    if not has_kinks(l1, bounds):
        if (zeros := one_or_several("l1", l1)).ndim:  # a wrong number of them is still a mistake
            _for_each_slope("l1", zeros, features)
        return Penalty(ridge)
    named = zip(("l1", "bounds", "bounds"), (one_or_several("l1", l1), *_sides(bounds)), strict=True)
    return Penalty(ridge, Kinks(*(_for_each_slope(name, values, features) for name, values in named)))


def has_kinks(l1: Any, bounds: Any) -> bool:
    return is_given(l1) or bounds is not None


def is_given(strength: Any) -> bool:
    """A traced one may not be zero."""
    values = one_or_several("the penalty", strength)
    return isinstance(values, jax.Array) or bool(values.any())


def check_strength(name: str, given: Any) -> None:
    values = one_or_several(name, given)
    if isinstance(values, np.ndarray) and not (np.isfinite(values) & (values >= 0)).all():
        raise ValueError(f"{name} must be a number, at least 0, or one for each slope; not {given!r}")


def check_bounds(bounds: Any) -> None:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"bounds must be (lower, upper), each a number, one for each slope, or None; not {bounds!r}")
    lower, upper = _sides(bounds)
    if lower.ndim and upper.ndim and lower.shape != upper.shape:
        raise ValueError(f"bounds has {len(lower)} lower values and {len(upper)} upper ones")
    if namespace(lower, upper) is np and not (is_open := (lower <= upper) & (lower < np.inf) & (upper > -np.inf)).all():
        where = f" for slope {np.argmin(is_open)}, counting from 0" if is_open.ndim else ""
        raise ValueError(f"the bounds are crossed or NaN{where}: no value lies between them")


def _sides(bounds: Any) -> tuple[Array, Array]:
    """None stands for no bound, on a whole side or for one slope."""

    def side(given: Any, unbounded: float) -> Array:
        if isinstance(given, list | tuple):
            given = [unbounded if value is None else value for value in given]
        return one_or_several("bounds", unbounded if given is None else given)

    lower, upper = bounds or (None, None)
    return side(lower, -np.inf), side(upper, np.inf)


def _for_each_slope(name: str, values: Array, features: int) -> Array:
    if values.ndim and len(values) != features:
        raise ValueError(f"{name} holds {len(values):,} values, but there are {features:,} slopes")
    return namespace(values).broadcast_to(values, (features,))[:, None]
