"""Checks of single arguments, whose messages say what was wanted."""

import inspect
import math
import numbers
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np

from gradfit.limits import CROWDED, are_crowded

Precision: TypeAlias = Literal["float64", "float32"] | type | np.dtype[Any]
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")
_INT32_MAX = 2**31 - 1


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
