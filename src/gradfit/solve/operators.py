"""The rows as a `Problem` for the compiled loop, with X left in host memory where a copy would cost too much."""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import linear_call
from jax.experimental.buffer_callback import buffer_callback

from gradfit.core.cost import Array, Problem
from gradfit.data.blocks import in_threads
from gradfit.data.devices import beside
from gradfit.data.rows import Rows, is_sparse

_SPARSE_PARTS = 8
_DENSE_VALUES = 2**19
_handles = itertools.count()
_matrices: "weakref.WeakValueDictionary[int, HostProducts]" = weakref.WeakValueDictionary()


class HostProducts:
    """X @ v and X.T @ v on BLAS or SciPy, in threads. It must outlive every use of its `matrix`."""

    def __init__(self, X: Any) -> None:
        rows = X.shape[0]
        size = -(-rows // _SPARSE_PARTS) if is_sparse(X) else max(_DENSE_VALUES // X.shape[1], 1)
        if not is_sparse(X) and X.dtype == np.float64 and (X.flags.c_contiguous or X.flags.f_contiguous):
            size = rows  # BLAS reads it as it is, on all cores
        spans = [slice(start, min(start + size, rows)) for start in range(0, rows, size)]
        self._parts = [(span, _view(X, span)) for span in spans]
        handle = next(_handles)
        _matrices[handle] = self
        self.matrix = HostMatrix(np.int32(handle), X.shape)

    def multiply(self, out: np.ndarray, vectors: np.ndarray, transposed: bool) -> None:
        def work(parts: Iterable[tuple[slice, Any]]) -> Any:
            if transposed:
                return sum(part.T @ vectors[span] for span, part in parts)
            for span, part in parts:
                out[span] = part @ vectors
            return None

        results = in_threads(work, self._parts) if len(self._parts) > 1 else [work(self._parts)]
        if transposed:
            out[...] = sum(results)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HostMatrix:
    """A matrix that compiled code can multiply by and differentiate through. A new one doesn't recompile."""

    handle: Array
    shape: tuple[int, int] = field(metadata={"static": True})

    def __matmul__(self, theta: Array) -> Array:
        rows, columns = self.shape
        return linear_call(partial(_product, rows, False), partial(_product, columns, True), self.handle, theta)


def problem_of_rows(rows: Rows, l2: float, intercept: bool, dtype: Any, host: HostProducts | None) -> Problem:
    X = beside(rows.X, rows.X, dtype) if host is None else host.matrix
    weights = None if rows.weights is None else beside(rows.X, rows.weights, dtype)
    scalars = np.array([intercept, rows.weight, l2], dtype)
    return Problem(X, beside(rows.X, rows.y, dtype), scalars[0], weights, scalars[1], scalars[2])


def _product(length: int, transposed: bool, handle: Array, vectors: Array) -> Array:
    # Unlike pure_callback, this copies nothing, and doesn't round to float32 in XLA's own threads.
    def callback(_: Any, out: Any, handle: Any, vectors: Any) -> None:
        with np.errstate(all="ignore"):  # a diverging run overflows, and the loop reports that
            _matrices[int(np.asarray(handle))].multiply(np.asarray(out), np.asarray(vectors), transposed)

    return buffer_callback(callback, jax.ShapeDtypeStruct((length, vectors.shape[1]), vectors.dtype))(handle, vectors)


def _view(X: Any, span: slice) -> Any:
    """Slicing a sparse matrix would copy it."""
    if not is_sparse(X):
        return X[span]
    part, starts = type(X)((span.stop - span.start, X.shape[1])), X.indptr[span.start : span.stop + 1]
    part.data = X.data[starts[0] : starts[-1]].astype(np.float64, copy=False)
    part.indices, part.indptr = X.indices[starts[0] : starts[-1]], starts - starts[0]
    return part
