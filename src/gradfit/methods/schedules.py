"""A rate or a momentum as the user gives it: one number, an array with one for each update, or a function."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gradfit.core.losses import Function
from gradfit.linalg import Array
from gradfit.support.checks import check_number, one_or_several, traced_shape

_ALLOWED: dict[str, Any] = {
    "learning_rate": (lambda rate: rate > 0, "a positive number"),
    "momentum": (lambda momentum: 0 <= momentum < 1, "at least 0 and below 1"),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cycle:
    """A schedule that goes through these values, and then begins again."""

    values: Array

    def __call__(self, count: Array) -> Array:
        return jnp.asarray(self.values)[count % len(self.values)]


def as_schedule(given: Any, dtype: DTypeLike) -> Any:
    """For a `Tuning`. A number stays one, and anything else becomes a function of the count of updates."""
    if callable(given):
        return Function(given)
    values = one_or_several("a schedule", given).astype(dtype)
    return Cycle(values) if values.ndim else values


def is_constant(given: Any) -> bool:
    return not (given is None or callable(given) or isinstance(given, Sequence) or np.ndim(given))


def check_schedule(name: str, given: Any) -> None:
    if callable(given):
        if traced_shape(given, (), np.int32) != ():
            raise ValueError(
                "a schedule must turn a step into one number with jax.numpy: index a jnp.array, branch with jnp.where"
            )
    elif not (values := one_or_several(name, given, "update")).size:
        raise ValueError(f"{name} holds no values")
    elif isinstance(values, np.ndarray):
        for number in (values.min(), values.max()):
            check_number(name, float(number), *_ALLOWED[name])
