"""The rows themselves as a `Problem` for the compiled loop."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from gradfit.core.arrays import Array
from gradfit.core.cost import Matrix, Problem
from gradfit.core.matrices import ALIGNMENT, Borrowed, Narrower, Sparse
from gradfit.core.penalty import Penalty
from gradfit.data.blocks import in_threads
from gradfit.data.devices import cpu_devices, default_device, placed_like
from gradfit.data.rows import Rows, is_sparse
from gradfit.solve.host_matrix import HostProducts

_LENT_VALUES = 2**18  # fewer are copied in no time


def problem_of_rows(
    rows: Rows, penalty: Penalty, intercept: bool, dtype: Any, host: HostProducts | None = None, is_pool: bool = False
) -> Problem:
    """The loop runs where X lies, or for host arrays on the default device."""

    def placed(values: Array) -> Array:
        if isinstance(rows.X, jax.Array):
            return placed_like(rows.X, values).astype(dtype)
        return _aligned_copy(values, dtype)

    return Problem(
        X=Borrowed.of(rows.X)
        if is_pool and _can_lend(rows.X, dtype)
        else host.matrix
        if host
        else _matrix(rows, dtype),
        y=placed(rows.y),
        ones=float(intercept),
        weights=None if rows.weights is None else placed(rows.weights),
        total_weight=rows.weight,
        penalty=penalty,
    )


def _can_lend(X: Any, dtype: Any) -> bool:
    is_plain = isinstance(X, np.ndarray) and X.dtype == dtype and X.flags.c_contiguous and X.flags.aligned
    return is_plain and X.size > _LENT_VALUES and len(X) > ALIGNMENT and default_device() in cpu_devices()


def _matrix(rows: Rows, dtype: Any) -> Matrix:
    X = rows.X
    if is_sparse(X):
        entries = X.tocoo()
        return Sparse(
            entries=entries.data.astype(dtype, copy=False),
            rows=entries.row,
            columns=entries.col,
            shape=X.shape,
            starts=X.indptr,
            longest=int(np.diff(X.indptr).max()),
        )
    if isinstance(X, jax.Array):
        X = placed_like(X, X)
    elif default_device() in cpu_devices() or not X.dtype.isnative:
        return _aligned_copy(X, dtype)
    else:
        X = jax.device_put(X)
    return Narrower.of(X) if X.dtype.itemsize < np.dtype(dtype).itemsize else X.astype(dtype)


def _aligned_copy(X: Array, dtype: Any) -> np.ndarray:
    """JAX takes over an array aligned to 64 bytes as it is. Its own copy would be three times slower."""
    raw = np.empty(X.size * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    copy = raw[-raw.ctypes.data % ALIGNMENT :][: len(raw) - ALIGNMENT].view(dtype).reshape(X.shape)
    size = max(2**20 // X.shape[1], 1)

    def fill(starts: Iterable[int]) -> None:
        for start in starts:
            copy[start : start + size] = X[start : start + size]

    in_threads(fill, range(0, len(X), size))
    return copy
