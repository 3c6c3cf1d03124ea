"""Checks of arguments, whose messages say what was wanted: numbers, arrays and seeds."""

import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gradfit.errors import CROWDED, are_crowded
from gradfit.linalg import Array

Precision: TypeAlias = Literal["float64", "float32"] | type | np.dtype[Any]
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
_INT32_MAX = 2**31 - 1
_DLPACK_HOST = (1, 3, 11)  # the standard's numbers for a CPU's memory: plain, and pinned by CUDA or by ROCm
Seed: TypeAlias = int | jax.Array


def checked_dtype(dtype: Any) -> Any:
    with suppress(TypeError):
        if np.dtype(dtype) in (np.float64, np.float32):
            return np.dtype(dtype).type
    raise ValueError(f"dtype must be float64 or float32, not {dtype!r}")


def refuse_crowded_integers(name: str, array: np.ndarray) -> None:
    if array.dtype.kind not in "iu" or array.itemsize < 8 or not array.size or array.ndim not in (1, 2):
        return
    integers = array.reshape(len(array), -1)
    for column in np.flatnonzero(abs(integers[0].astype(np.float64)) >= 2.0**53):
        low, high = int(integers[:, column].min()), int(integers[:, column].max())
        if low < high and are_crowded(low, high):
            raise ValueError(f"column {column} of {name} {CROWDED}")


def check_names(given: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        options = ", ".join(sorted(set(known) - {"X", "y"}))
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {options}")


def lists_its_options(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Python's own error for a misspelt keyword doesn't say which ones there are."""
    known = frozenset(inspect.signature(function).parameters)

    @wraps(function)
    def checked(*values: Arguments.args, **named: Arguments.kwargs) -> Returned:
        check_names(named, known)
        return function(*values, **named)

    return checked


def check_choice(name: str, value: Any, choices: tuple[Any, ...], alternative: str = "") -> None:
    if value not in choices:
        listed = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise ValueError(f"{name} must be one of {listed}{alternative}; not {value!r}")


def check_number(name: str, value: Any, allows: Callable[[Any], bool], wanted: str) -> None:
    if value is None or isinstance(value, jax.core.Tracer):
        return
    is_scalar = isinstance(value, int | float | numbers.Real) or getattr(value, "shape", None) == ()
    if not (is_scalar and math.isfinite(value) and allows(value)):
        raise ValueError(f"{name} must be {wanted}, not {value!r}")


def check_count(name: str, value: Any, least: int, most: int = _INT32_MAX) -> None:
    if value is not None:
        wanted = f"a whole number from {least} to {most:,}"
        check_number(name, value, lambda count: count == int(count) and least <= count <= most, wanted)


def one_or_several(name: str, given: Any, each: str = "slope") -> Array:
    if type(given) is float:
        return np.array(given)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given))
    try:
        values = jax.numpy.asarray(given) if is_traced else np.asarray(given)
        if values.ndim <= 1 and values.dtype.kind in "biuf":
            return values if is_traced else values.astype(np.float64)
    except ValueError:
        pass
    raise ValueError(f"{name} must be a number, or one for each {each}; not {given!r}")


def traced_shape(function: Any, shape: tuple[int, ...], dtype: type) -> tuple[int, ...] | None:
    """Of its result. None if it can't be traced."""
    try:
        return getattr(jax.eval_shape(function, jax.ShapeDtypeStruct(shape, dtype)), "shape", None)
    except TypeError:  # JAX's errors of tracing among them
        return None


def as_floats(values: Any) -> jax.Array:
    """A floating-point JAX array. Integers convert first, since JAX would wrap them to 32 bits."""
    values = without_a_copy(values)
    if not isinstance(values, jax.Array):
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
            values = jnp.asarray(values)
        else:
            values = np.asarray(values)
            refuse_crowded_integers("the data", values)
            values = jax.device_put(values.astype(np.float64) if values.dtype.kind in "biuO" else values)
    if values.dtype.kind == "c":
        raise ValueError("complex numbers can't be fitted")
    if values.dtype in (np.float32, np.float64):
        return values
    return values.astype(float if values.dtype.kind in "biu" else np.float32)


def without_a_copy(values: Any) -> Any:
    """An array of PyTorch, CuPy or the like as NumPy's or JAX's, in the same memory. Anything else is unchanged."""
    if isinstance(values, np.ndarray | jax.Array) or not (hasattr(values, "__dlpack__") and hasattr(values, "shape")):
        return values
    if hasattr(values, "detach"):  # PyTorch won't export a tensor that has a gradient
        values = values.detach()
    if values.__dlpack_device__()[0] in _DLPACK_HOST:
        with suppress(BufferError, RuntimeError):  # NumPy takes any strides, but has no bfloat16
            return np.from_dlpack(values)
    try:
        return jnp.from_dlpack(values)
    except jax.errors.JaxRuntimeError:  # JAX takes no view with gaps, such as some of a matrix's columns
        return jnp.from_dlpack(values.contiguous() if hasattr(values, "contiguous") else values.copy())


def read_only(values: Any) -> Any:
    """For a user's function, which must not change an array that others use. Anything but NumPy's stays as it is."""
    if isinstance(values, np.ndarray):
        values = values.view()
        values.flags.writeable = False
    return values


def is_operator(X: object) -> bool:
    """Whether X can multiply, as a sparse matrix can, without being an array."""
    is_array = hasattr(X, "__array__") or hasattr(X, "__dlpack__") or isinstance(X, jax.Array)
    return hasattr(X, "__matmul__") and not is_array


def check_shapes(X: Any, y: Any, weights: Any) -> None:
    """Refuse anything but a row of each for each observation, since other shapes could broadcast."""
    for name, values in (("X", X), ("y", y)):
        if values.ndim not in (1, 2):
            raise ValueError(f"{name} must have one or two dimensions, but its shape is {values.shape}")
        if values.shape[1:] == (0,):
            raise ValueError(f"{name} has no columns")
    rows = X.shape[0]
    if y.shape[0] != rows:
        hint = "; X may need transposing" if X.shape[1:] == y.shape[:1] else ""
        raise ValueError(f"X has {rows:,} rows but y has {y.shape[0]:,}{hint}")
    if weights is not None and weights.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"weights must hold one value for each of the {rows:,} rows, but holds {weights.size:,}")


def key_words(seed: Seed) -> Array:
    """The two 32-bit words of the seed's key. The seed may be traced."""
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) and not seed.ndim:
        return jax.random.key_data(seed)[-2:]
    if isinstance(seed, jax.Array | np.ndarray) and seed.shape == (2,) and seed.dtype == np.uint32:
        return seed  # from jax.random.PRNGKey
    if isinstance(seed, jax.core.Tracer):
        return jax.numpy.array([0, seed], np.uint32)
    check_count("seed", seed, 0, 2**64 - 1)
    return np.array(divmod(int(seed), 2**32), np.uint32)


def as_integer(seed: Seed) -> int:
    high, low = jax.device_get(key_words(seed)).tolist()
    return int(high * 2**32 + low)


def listed_seeds(seeds: object) -> list[int]:
    """From a count, or from the seeds themselves."""
    if isinstance(seeds, numbers.Integral):
        check_count("seeds", seeds, 1)
        return list(range(seeds))
    listed = [as_integer(seed) for seed in seeds] if isinstance(seeds, Iterable) else []
    if not listed:
        raise ValueError(f"seeds must be a count, or one or more whole numbers; not {seeds!r}")
    return listed
