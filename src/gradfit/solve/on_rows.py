"""The rows themselves as a `Problem` for the compiled loop."""

import math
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

POOL_VALUES = 2**21  # up to here, batches are drawn from a padded copy, which takes far less time than compiling


def problem_of_rows(
    rows: Rows, penalty: Penalty, intercept: bool, dtype: Any, host: HostProducts | None = None, is_pool: bool = False
) -> Problem:
    """The loop runs where X lies, or for host arrays on the default device."""

    def placed(values: Array) -> Array:
        if isinstance(rows.X, jax.Array):
            return placed_like(rows.X, values).astype(dtype)
        return aligned_copy(values, dtype)

    X: Matrix
    if is_pool and isinstance(rows.X, np.ndarray) and rows.X.size <= POOL_VALUES:
        X = rows.X.astype(dtype, copy=False)  # until it is padded
    elif is_pool and _can_lend(rows.X, dtype):
        X = Borrowed.of(rows.X)
    else:
        X = host.matrix if host else _matrix(rows, dtype)
    return Problem(
        X=X,
        y=placed(rows.y),
        ones=float(intercept),
        weights=None if rows.weights is None else placed(rows.weights),
        total_weight=rows.weight,
        penalty=penalty,
    )


def _can_lend(X: Any, dtype: Any) -> bool:
    is_plain = isinstance(X, np.ndarray) and X.dtype == dtype and X.flags.c_contiguous and X.flags.aligned
    return is_plain and len(X) > ALIGNMENT and default_device() in cpu_devices()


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
        return aligned_copy(X, dtype)
    else:
        X = jax.device_put(X)
    return Narrower.of(X) if X.dtype.itemsize < np.dtype(dtype).itemsize else X.astype(dtype)


def aligned_copy(X: Array, dtype: Any, rows: int = 0) -> np.ndarray:
    """With zeros after it, up to this many rows.

    JAX takes over an array aligned to 64 bytes as it is. Its own copy would be three times slower.
    """
    *stack, count, width = X.shape
    shape = (*stack, max(count, rows), width)
    raw = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    copy = raw[-raw.ctypes.data % ALIGNMENT :][: len(raw) - ALIGNMENT].view(dtype).reshape(shape)
    size = max(2**20 // width, 1)

    def fill(starts: Iterable[int]) -> None:
        for start in starts:
            span = np.s_[..., start : min(start + size, count), :]
            copy[span] = X[span]

    in_threads(fill, range(0, count, size))
    return copy
