"""The rows themselves as a `Problem` for the compiled loop.

Where a copy would cost too much, X stays in host memory, and the loop calls back for its products.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import linear_call

from gradfit.core.cost import Problem, costs
from gradfit.core.penalty import Penalty
from gradfit.data.blocks import CACHE_VALUES, add, in_threads
from gradfit.data.devices import cpu_devices, default_device, placed_like
from gradfit.data.residuals import gradient_sums, residuals, sum_of_squares
from gradfit.data.rows import Rows, is_sparse
from gradfit.linalg import Array
from gradfit.linalg.matrices import ALIGNMENT, Borrowed, Matrix, Narrower, Sparse, aligned_zeros

_SPARSE_PARTS = 8  # a fixed number, so that the sums don't depend on the number of threads
_BLOCK_ROWS = 2_048  # XLA shares larger blocks out among threads, which costs more than it saves
_handles = itertools.count()
_matrices: "weakref.WeakValueDictionary[int, HostProducts]" = weakref.WeakValueDictionary()
POOL_VALUES = 2**21  # up to here, batches are drawn from a padded copy, which takes far less time than compiling


class HostProducts:
    """Products with X on BLAS or SciPy, in threads. It must outlive every use of its `matrix`."""

    def __init__(self, rows: Rows) -> None:
        X, count, self._weights = rows.X, len(rows), rows.weights
        if is_sparse(X):
            size = -(-count // _SPARSE_PARTS)
        elif X.flags.f_contiguous and X.dtype == np.float64:
            size = count  # blocks of rows would be scattered, so BLAS reads it whole
        else:
            size = max(4 * CACHE_VALUES // rows.features, 1)
        spans = [slice(start, min(start + size, count)) for start in range(0, count, size)]
        self._parts = [(span, _SparseRows(X, span) if is_sparse(X) else X[span]) for span in spans]
        handle = next(_handles)
        _matrices[handle] = self
        self.matrix = HostMatrix(np.array(handle, np.int32), X.shape)

    def forward(self, out: np.ndarray, theta: np.ndarray) -> None:
        def fill(span: slice, part: Any) -> tuple[()]:
            out[span] = part.dot(theta)
            return ()

        out[...] = 0  # which is all at the usual start, and in rows of padding
        if theta.any():
            self._total(fill)

    def backward(self, out: np.ndarray, residual: np.ndarray) -> None:
        (out[...],) = self._total(lambda span, part: (part.T.dot(residual[span]),))

    def sums(self, out: np.ndarray, theta: np.ndarray, y: np.ndarray | None = None) -> None:
        """Σ w·r, Σ w·r·x and, with y, Σ w·r². Each block is multiplied both ways while it is in the cache."""

        def of_part(span: slice, part: Any) -> tuple[Any, ...]:
            weights = None if self._weights is None else self._weights[span]
            residual = residuals(theta, part, 0 if y is None else y[span])
            return *gradient_sums(residual, part, weights), 0 if y is None else sum_of_squares(residual, weights)

        out[0], out[1:-1], out[-1] = self._total(of_part)

    def _total(self, kernel: Callable[[slice, Any], tuple[Any, ...]]) -> tuple[Any, ...]:
        def work(parts: Iterable[tuple[slice, Any]]) -> tuple[Any, ...]:
            with np.errstate(all="ignore"):  # a diverging run overflows, and the loop reports that
                return reduce(add, (kernel(span, part) for span, part in parts))

        return reduce(add, in_threads(work, self._parts))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HostMatrix:
    """A matrix that compiled code can multiply by and differentiate through. A new one doesn't recompile."""

    handle: Array
    shape: tuple[int, int] = field(metadata={"static": True})

    def __matmul__(self, theta: Array) -> Array:
        forward, backward = partial(_call, "forward", self.shape[0]), partial(_call, "backward", self.shape[1])
        return linear_call(forward, backward, self.handle, theta)

    def costs_and_gradient(self, problem: Problem, theta: Array) -> tuple[Array, Array]:
        """Of the squared loss, at one read of X where `jax.grad` takes two."""
        squares, gradient = self._sums(problem, theta, problem.y)
        return squares / (2 * problem.total_weight) + problem.penalty.cost(theta), gradient

    def hessian_product(self, problem: Problem, direction: Array) -> Array:
        return self._sums(problem, direction)[1]

    def _sums(self, problem: Problem, theta: Array, *y: Array) -> tuple[Array, Array]:
        sums = _call("sums", len(theta) + 1, self.handle, jnp.asarray(theta).at[0].multiply(problem.ones), *y)
        gradient = sums[:-1].at[0].multiply(problem.ones) / problem.total_weight
        return sums[-1], gradient + problem.penalty.gradient(theta)


def _call(product: str, length: int, handle: Array, vectors: Array, *others: Array) -> jax.Array:
    # It is experimental, so only this route depends on it. Unlike pure_callback it copies nothing, and doesn't
    # round to float32 in XLA's own threads.
    from jax.experimental.buffer_callback import buffer_callback

    def callback(_: Any, out: Any, handle: Any, *given: Any) -> None:
        getattr(_matrices[int(np.asarray(handle))], product)(np.asarray(out), *map(np.asarray, given))

    returned = jax.ShapeDtypeStruct((length, vectors.shape[1]), vectors.dtype)
    return buffer_callback(callback, returned)(handle, vectors, *others)


class _SparseRows:
    """Some rows of a CSR matrix and their transpose, as views. SciPy would copy to slice, and again to transpose."""

    def __init__(self, X: Any, span: slice) -> None:
        starts, count = X.indptr[span.start : span.stop + 1], span.stop - span.start
        entries = slice(starts[0], starts[-1])
        arrays = (X.data[entries].astype(np.float64, copy=False), X.indices[entries], starts - starts[0])
        rows = type(X)((count, X.shape[1]))
        self.dot, self.T = rows.dot, rows.T
        for matrix in (rows, self.T):
            matrix.data, matrix.indices, matrix.indptr = arrays


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Blocked:
    """Narrow rows in transposed blocks. `jax.grad` takes a block at a time, while it is in the cache."""

    blocks: Array  # (count, n, rows in each)
    rest: Array

    @classmethod
    def of(cls, X: np.ndarray, dtype: Any) -> "Blocked":
        size = _BLOCK_ROWS // (1 if X.shape[1] <= 16 else 2)
        blocks = aligned_zeros((len(X) // size, X.shape[1], size), dtype)
        for index, block in enumerate(blocks):
            block[...] = X[index * size : (index + 1) * size].T
        return cls(blocks, X[len(blocks) * size :].astype(dtype))

    @property
    def shape(self) -> tuple[int, int]:
        count, width, size = self.blocks.shape[-3:]
        return count * size + self.rest.shape[-2], width

    def __matmul__(self, slopes: Array) -> Array:
        products = jax.lax.map(lambda block: _Transposed(block) @ slopes, self.blocks)
        return jnp.concatenate([products.reshape(-1, slopes.shape[1]), self.rest @ slopes])

    def costs_and_gradient(self, problem: Problem, theta: Array) -> tuple[Array, Array]:
        def of_rows(X: Any, others: Any, penalty: Penalty) -> tuple[Array, Array]:
            y, weights = others
            some = problem._replace(X=X, y=y, weights=weights, penalty=penalty)
            gradient, each = jax.grad(lambda theta: ((each := costs(theta, some)).sum(), each), has_aux=True)(theta)
            return each, gradient

        (count, _, size), others = self.blocks.shape, (problem.y, problem.weights)
        blocked = jax.tree.map(lambda values: values[: count * size].reshape(count, size, -1), others)
        parts = jax.lax.map(lambda block: of_rows(block[0], block[1], Penalty()), (_Transposed(self.blocks), blocked))
        last = of_rows(self.rest, jax.tree.map(lambda values: values[count * size :], others), problem.penalty)
        return add(last, [part.sum(axis=0) for part in parts])

    def hessian_product(self, problem: Problem, direction: Array) -> Array:
        return self.costs_and_gradient(problem._replace(y=jnp.zeros_like(problem.y)), direction)[1]


class _Transposed(NamedTuple):
    columns: Array

    def __matmul__(self, slopes: Array) -> Array:
        """A CPU rounds no product short, and "highest" would keep XLA from its quickest kernel."""
        return jnp.matmul(slopes.T, self.columns, precision="default").T


def problem_of_rows(
    rows: Rows, penalty: Penalty, intercept: bool, dtype: Any, matrix: Matrix | None = None, is_pool: bool = False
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
        X = matrix or _matrix(rows, dtype)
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
    """With zeros after it, up to this many rows."""
    *stack, count, width = X.shape
    copy, size = aligned_zeros((*stack, max(count, rows), width), dtype), max(2**20 // width, 1)

    def fill(starts: Iterable[int]) -> None:
        for start in starts:
            span = np.s_[..., start : min(start + size, count), :]
            copy[span] = X[span]

    in_threads(fill, range(0, count, size))
    return copy
