"""Much of the mathematics is written once and runs on NumPy or on JAX. This is what it needs of both."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = np.ndarray | jax.Array
Scalar: TypeAlias = float | Array
Value = TypeVar("Value")
SameArray = TypeVar("SameArray", bound=Array)  # for a function that returns the kind of array that it is given

EPS = float(np.finfo(np.float64).eps)


def namespace(*values: object) -> Any:
    """`jax.numpy` if any of these is JAX's, and otherwise `numpy`."""
    for value in values:
        if not isinstance(value, np.ndarray) and isinstance(value, jax.Array):  # the first test is much the quicker
            return jnp
    return np


def epsilon(values: Array) -> float:
    """The relative rounding of this dtype."""
    return EPS if values.dtype == np.float64 else float(jnp.finfo(values.dtype).eps)


def absolute(values: Array) -> Array:
    """`abs`, whose result a type checker can't name for a union."""
    return values.__abs__()


def as_step(count: Any) -> np.ndarray:
    """A number of steps, in the one dtype that the loop is compiled for."""
    return np.array(count, np.int32)


def next_count(count: Array) -> Array:
    """One more, short of overflowing."""
    return count + (count < np.iinfo(np.int32).max)


def as_columns(values: Any) -> Any:
    return values.reshape(-1, 1) if values.ndim == 1 else values


def reciprocal(values: Scalar) -> Array:
    """1 / values, and 0 for 0: a column with no spread takes no part."""
    return 1 / namespace(values).where(values == 0, np.inf, values)


def plain_norms(matrix: Array) -> Array:
    """Of each column, with no care for overflow."""
    xp = namespace(matrix)
    return xp.sqrt(xp.vecdot(matrix.T, matrix.T))


def column_norms(matrix: Array) -> Array:
    """Euclidean norms that neither overflow nor underflow."""
    largest = absolute(matrix).max(axis=0, initial=0)
    return largest * plain_norms(matrix / namespace(matrix).where(largest == 0, 1, largest))


def power_of_two_above(sizes: Array) -> Array:
    """Dividing by it changes no digit. It is 1 for 0."""
    if not isinstance(sizes, jax.Array):
        return np.ldexp(np.ones_like(sizes), np.frexp(sizes)[1])
    # JAX's ldexp calls pow, which a GPU may round. Clearing the mantissa's bits is exact everywhere.
    integer = np.int64 if sizes.dtype == np.float64 else np.int32
    exponent_bits = np.array(np.inf, sizes.dtype).view(integer)
    below = jax.lax.bitcast_convert_type(jax.lax.bitcast_convert_type(sizes, integer) & exponent_bits, sizes.dtype)
    return jnp.where(below > 0, 2 * below, 1)


def with_fallback(is_sound: Any, value: Value, fallback: Callable[[Array], Value], operand: Array) -> Value:
    """`value` if it is sound, and otherwise `fallback(operand)`, which is worked out only then."""
    if not isinstance(is_sound, jax.Array):
        return value if is_sound else fallback(operand)

    def fall_back(state: tuple[Value, jax.Array]) -> tuple[Value, jax.Array]:
        # Unless the operand depends on the state, XLA moves the work out of the loop and always does it.
        return fallback(jnp.where(state[1], 0, operand)), jnp.array(True)

    # Under vmap a cond runs both branches, where a while_loop runs only if some problem needs it.
    return jax.lax.while_loop(lambda state: ~state[1], fall_back, (value, is_sound))[0]
