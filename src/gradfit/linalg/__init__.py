"""Linear algebra that is written once, and runs on NumPy or on JAX. This file has what it needs of both.

Where a factorization fails it gives NaN, as JAX does.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = np.ndarray | jax.Array
Scalar: TypeAlias = float | Array
Value = TypeVar("Value")
SameArray = TypeVar("SameArray", bound=Array)  # for a function that returns the kind of array that it is given

EPS = float(np.finfo(np.float64).eps)
_SAMPLE_ROWS = 512  # enough for a median that only sets a scale, even if most rows have no weight
_SMALL = 64  # up to this size, importing SciPy would take longer than thousands of NumPy's general inverses
_LARGE = 1_000  # past this size, NumPy's Cholesky spends much of its time transposing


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


def next_count(count: Any) -> Any:
    """One more, short of overflowing. None stays so."""
    return None if count is None else count + (count < np.iinfo(np.int32).max)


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


def as_key(words: Array) -> jax.Array:
    """The generator is named, so that a user's choice of another doesn't change our numbers."""
    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")


def fixed_normals(like: Array) -> jax.Array:
    """Random numbers that are the same in every run, for probing a matrix."""
    return jax.random.normal(as_key(np.zeros(2, np.uint32)), like.shape, like.dtype)


def typical_value(values: Array, weights: Array | None) -> Array:
    """Each column's median. It is 0 if no row of the sample has weight."""
    median = _median(*_sample(values, weights))
    return namespace(median).where(median < np.inf, median, 0)


def typical_deviation(values: Array, weights: Array | None) -> Array:
    """The median distance from each column's median, zeros apart."""
    sample, counts = _sample(values, weights)
    return _median_size(sample - _median(sample, counts), counts)


def typical_size(values: Array, weights: Array | None) -> Array:
    """The median size of each column's entries, zeros apart. Infinite if all are zero."""
    return _median_size(*_sample(values, weights))


def _sample(values: Array, weights: Array | None) -> tuple[Array, Array]:
    """Some rows, and which of their entries count. A fixed stride could fall in step with folds or outliers."""
    rows: Any = slice(None)
    if len(values) > _SAMPLE_ROWS:
        rows = np.sort(np.random.default_rng(0).integers(len(values), size=_SAMPLE_ROWS))
    counts = namespace(values).ones(values[rows].shape, bool)
    return values[rows], counts if weights is None else counts & (weights[rows] > 0)


def _median_size(values: Array, counts: Array) -> Array:
    return _median(absolute(values), counts & (values != 0))


def _median(values: Array, counts: Array) -> Array:
    xp = namespace(values)
    ordered = xp.sort(xp.where(counts, values, np.inf), axis=0)
    return xp.take_along_axis(ordered, counts.sum(axis=0, keepdims=True) // 2, axis=0)[0]


def cholesky(covariance: Any) -> Any:
    """The upper triangle R with RᵀR equal to the covariance."""
    if isinstance(covariance, jax.Array):
        return jax.lax.linalg.cholesky(covariance, symmetrize_input=False).T
    if len(covariance) > _LARGE:
        lower, has_failed = _lapack("potrf", covariance)(covariance.T, lower=True)
        return np.full_like(covariance, np.nan) if has_failed else lower.T
    try:
        return np.linalg.cholesky(covariance).T
    except np.linalg.LinAlgError:
        return np.full_like(covariance, np.nan)


def cholesky_maps(upper: np.ndarray) -> tuple[Callable[[Array], np.ndarray], Callable[[Array], np.ndarray]]:
    """Multiplying by a symmetric matrix's inverse and by itself, from its upper triangle and in its precision."""
    from scipy.linalg import get_blas_funcs

    lower, has_failed = _lapack("potrf", upper)(upper.T, lower=True, clean=False)

    def both_ways(name: str, first: int, columns: Array) -> np.ndarray:
        """A column at a time, since BLAS would first repack the whole triangle for several."""
        once = partial(get_blas_funcs(name, [lower]), lower, lower=True)
        found = np.transpose([once(once(column, trans=first), trans=1 - first) for column in columns.T])
        return np.float64(np.nan if has_failed else 1) * found

    return partial(both_ways, "trsv", 0), partial(both_ways, "trmv", 1)


def triangular_inverse(upper: Any) -> Any:
    if isinstance(upper, jax.Array):
        return jax.lax.linalg.triangular_solve(upper, jnp.eye(len(upper), dtype=upper.dtype), left_side=True)
    if not (upper.diagonal().all() and np.isfinite(upper.diagonal()).all()):
        return np.full_like(upper, np.nan)
    if len(upper) <= _SMALL:
        return np.linalg.inv(upper)
    if upper.flags.f_contiguous:
        return _lapack("trtri", upper)(upper)[0]
    return _lapack("trtri", upper)(upper.T, lower=True)[0].T  # LAPACK's order, without transposing the memory


def pivoted_qr(matrix: Any) -> tuple[Any, Any, Any]:
    """Q, R and the order of the columns, with the largest remaining column taken first at each step."""
    if isinstance(matrix, jax.Array):
        return jax.scipy.linalg.qr(matrix, mode="economic", pivoting=True)
    from scipy.linalg import qr

    return qr(matrix, mode="economic", pivoting=True, check_finite=False)


def _lapack(name: str, matrix: np.ndarray) -> Any:
    from scipy.linalg import get_lapack_funcs

    return get_lapack_funcs(name, [matrix])
