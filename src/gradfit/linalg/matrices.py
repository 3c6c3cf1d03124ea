"""Matrices on a device that the cost can multiply by in float64, with no float64 or dense copy of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import linear_call
from jax.sharding import NamedSharding, PartitionSpec

from gradfit.linalg import Array

ALIGNMENT = 64  # bytes
_BLOCK_VALUES = 2**24  # the most that are converted at once


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """JAX takes over an array aligned to 64 bytes as it is. Its own copy would be three times slower."""
    raw = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][: len(raw) - ALIGNMENT].view(dtype).reshape(shape)


class Matrix(Protocol):
    """All that the cost asks of X. Arrays, sparse matrices and matrices left in host memory can all do it."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __matmul__(self, slopes: Array, /) -> Array: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Narrower:
    """An array whose dtype is narrower than theta's. A plain product would first convert all of it."""

    values: jax.Array
    sharding: NamedSharding | None = field(metadata={"static": True})  # None on one device

    @classmethod
    def of(cls, values: jax.Array) -> "Narrower":
        return cls(values, values.sharding if isinstance(values.sharding, NamedSharding) else None)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __matmul__(self, slopes: Array) -> Array:
        return linear_call(partial(self._by_shard, False), partial(self._by_shard, True), self.values, slopes)

    def _by_shard(self, transposes: bool, values: jax.Array, vectors: jax.Array) -> jax.Array:
        product = _transposed_product if transposes else _product
        if self.sharding is None:
            return product(values, vectors)
        rows, columns = (*self.sharding.spec, None, None)[:2]
        summed, kept = (rows, columns) if transposes else (columns, rows)
        return jax.shard_map(
            lambda *local: jax.lax.psum(product(*local), summed or ()),
            mesh=self.sharding.mesh,
            in_specs=(self.sharding.spec, PartitionSpec(summed)),
            out_specs=PartitionSpec(kept),
            check_vma=False,
        )(values, vectors)


def _product(X: jax.Array, slopes: jax.Array) -> jax.Array:
    def with_block(total: jax.Array, start: Any, count: int) -> jax.Array:
        block = jax.lax.dynamic_slice_in_dim(X, start, count).astype(slopes.dtype)
        return jax.lax.dynamic_update_slice_in_dim(total, block @ slopes, start, 0)

    return _over_blocks(with_block, X, jnp.zeros((len(X), slopes.shape[1]), slopes.dtype))


def _transposed_product(X: jax.Array, residuals: jax.Array) -> jax.Array:
    def with_block(total: jax.Array, start: Any, count: int) -> jax.Array:
        block, part = (jax.lax.dynamic_slice_in_dim(values, start, count) for values in (X, residuals))
        return total + (part.T @ block.astype(part.dtype)).T

    return _over_blocks(with_block, X, jnp.zeros((X.shape[1], residuals.shape[1]), residuals.dtype))


def _over_blocks(with_block: Callable[[jax.Array, Any, int], jax.Array], X: jax.Array, total: jax.Array) -> jax.Array:
    size = min(max(_BLOCK_VALUES // X.shape[1], 1), len(X))
    whole, rest = divmod(len(X), size)
    total = jax.lax.fori_loop(0, whole, lambda index, total: with_block(total, index * size, size), total)
    return with_block(total, whole * size, rest) if rest else total


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse:
    """The entries that aren't zero, in the order of their rows."""

    entries: Array
    rows: Array
    columns: Array
    shape: tuple[int, int] = field(metadata={"static": True})
    starts: Array  # of each row's entries, and their end
    longest: int = field(metadata={"static": True})  # the most entries in one row

    def squared(self) -> "Sparse":
        return replace(self, entries=self.entries**2)

    def __matmul__(self, slopes: Array) -> Array:
        terms = self.entries[:, None] * jnp.asarray(slopes)[self.columns]
        return jax.ops.segment_sum(terms, self.rows, self.shape[0], indices_are_sorted=True)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseBatch:
    """Some rows of a sparse matrix, each filled with zeros to one length."""

    entries: Array  # (rows, length)
    columns: Array
    width: int = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.entries), self.width

    def __matmul__(self, slopes: Array) -> Array:
        return (self.entries[..., None] * take(slopes, self.columns)).sum(axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Borrowed:
    """A NumPy matrix to draw rows from, without a copy.

    JAX shares only memory that starts at a multiple of 64 bytes. So it gets the entries from the first such place on,
    and the few rows at each end travel apart.
    """

    entries: Array
    skipped: Array  # before those
    ends: Array
    shape: tuple[int, int] = field(metadata={"static": True})

    @classmethod
    def of(cls, X: np.ndarray) -> "Borrowed":
        spare, flat = ALIGNMENT // X.itemsize, X.reshape(-1)
        skipped, edge = -X.ctypes.data % ALIGNMENT // X.itemsize, math.ceil(spare / X.shape[1])
        entries = flat[skipped : len(flat) - spare + skipped]  # one length for any start, so that it compiles once
        return cls(entries, np.array(skipped), np.concatenate([X[:edge], X[-edge:]]), X.shape)

    def __matmul__(self, slopes: Array) -> Array:
        return as_dense(self) @ slopes

    def take(self, indices: Array) -> jax.Array:
        (rows, width), edge = self.shape, len(self.ends) // 2
        starts = indices.astype(self.skipped.dtype) * width - self.skipped
        inner = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(self.entries, start, width))(starts)
        among_ends = jnp.where(indices < edge, indices, jnp.maximum(indices - rows + 2 * edge, 0))
        is_inner = (indices >= edge) & (indices < rows - edge)
        return jnp.where(is_inner[:, None], inner, take(self.ends, among_ends))


def take(X: Any, indices: Array) -> Any:
    """These rows, all of which must exist."""
    if isinstance(X, Borrowed):
        return X.take(indices)
    if not isinstance(X, Sparse):
        return as_dense(X).at[indices].get(mode="promise_in_bounds")
    places = take(X.starts, indices)[:, None] + jnp.arange(X.longest, dtype=jnp.int32)
    is_entry = places < take(X.starts, indices + 1)[:, None]
    places = jnp.where(is_entry, places, 0)
    return SparseBatch(jnp.where(is_entry, take(X.entries, places), 0), take(X.columns, places), X.shape[1])


def row_length(X: Matrix) -> int:
    """The values that each row takes up once it is drawn."""
    return max(X.longest, 1) if isinstance(X, Sparse) else X.shape[1]


def as_dense(X: Matrix) -> jax.Array:
    """For the few steps that need more of X than its products."""
    if isinstance(X, Borrowed):
        return X.take(jnp.arange(X.shape[0]))
    return X.values if isinstance(X, Narrower) else jnp.asarray(X)
