"""One pass over the rows, a block at a time.

A kernel is written once, with array operators. It runs on BLAS in threads for host arrays, and on XLA for
device arrays.
"""

import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial, reduce
from typing import Any, TypeAlias

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from gradfit.data.devices import bands, in_turns, lies_in_place
from gradfit.data.rows import Rows, is_sparse
from gradfit.linalg import Array, namespace
from gradfit.support.jax_settings import own_settings
from gradfit.support.programs import compiled

Kernel: TypeAlias = Callable[..., Any]
Combine: TypeAlias = Callable[[Any, Any], Any]

CACHE_VALUES = 2**16  # a block that stays in a core's cache between the products that read it
_DEVICE_VALUES = 2**24  # 128 MB in float64: small beside a GPU's memory, and long beside the launch of a kernel
_THREADED_VALUES = 2**20  # less work than this doesn't pay for starting threads
_blas_limit = threading.RLock()  # the limit is global, so passes take turns; each uses every core


def add(first: Sequence[Any], second: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(operator.add, first, second))


def fold(
    rows: Rows,
    kernel: Kernel,
    *arguments: Any,
    combine: Combine = add,
    least_rows: int = 16,
    block_values: int = CACHE_VALUES,
    threaded_values: float = 2**23,
) -> Any:
    """Combine `kernel(X, y, weights, *arguments)` over all blocks, always in the same order."""
    width = rows.width
    if not rows.on_host and not is_sparse(rows.X):
        on_devices = _in_place if lies_in_place(rows.X, rows.device) else _block_by_block
        with own_settings(), np.errstate(all="ignore"):
            return on_devices(rows, kernel, combine, max(_DEVICE_VALUES // width, least_rows), arguments)
    size = max(block_values // width, least_rows)

    def over(starts: Iterable[int]) -> Any:
        with np.errstate(all="ignore"):  # callers look for non-finite results
            return reduce(combine, (kernel(*rows.block(start, start + size), *arguments) for start in starts))

    starts = range(0, len(rows), size)
    # Where blocks are huge, so is each thread's result: BLAS then shares out the work on one at a time.
    if rows.values < _THREADED_VALUES or size * width > threaded_values:
        return over(starts)
    with np.errstate(all="ignore"):
        return reduce(combine, in_threads(over, starts))


def by_block(rows: Rows, kernel: Kernel, *arguments: Any, block_values: int = CACHE_VALUES) -> list[Any]:
    """What the kernel gives for each block, in order and on the host. It may hold a value for each row."""
    if rows.on_host or is_sparse(rows.X):
        return fold(rows, lambda *given: ([kernel(*given)],), *arguments, block_values=block_values)[0]
    blocks = sorted(in_turns(bands(rows.X, rows.device), max(_DEVICE_VALUES // rows.width, 1)))
    with own_settings():
        return [jax.device_get(compiled(kernel)(*rows.on_device(*block), *arguments)) for block in blocks]


def in_threads(work: Callable[[Iterable[Any]], Any], items: Sequence[Any]) -> list[Any]:
    """Give each thread one run of the items and one BLAS thread, which beats BLAS's own threading."""
    if len(items) == 1:
        return [work(items)]
    cancelled = threading.Event()

    def share(index: int) -> Iterator[Any]:
        for item in items[len(items) * index // count : len(items) * (index + 1) // count]:
            yield item
            if cancelled.is_set():
                return

    def alone(index: int) -> Any:
        with _blas().limit(limits=1):  # again, since for MKL and for OpenMP builds the limit is each thread's own
            return work(share(index))

    with _blas_limit:
        count = min(len(items), _thread_count())
        with _blas().limit(limits=1), ThreadPoolExecutor(count) as pool:
            try:
                others = [pool.submit(alone, index) for index in range(1, count)]
                return [work(share(0)), *(other.result() for other in others)]
            finally:
                cancelled.set()  # so that Ctrl-C doesn't wait for the pass to end


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For light work just before a pass. BLAS's own threads would go on spinning, and halve that pass's speed."""
    with _blas_limit, _blas().limit(limits=1):
        yield


def shifted(values: Array, origin: Array | None, dtype: Any = np.float64) -> Array:
    """`values - origin`, worked out in float64 and stored as `dtype`."""
    if origin is None:
        return values.astype(dtype, copy=False)
    if not isinstance(values, np.ndarray):
        return (values - origin).astype(dtype)
    # NumPy's inner loop follows the output's order, and is slow when it is short.
    out = np.empty_like(values, dtype, order="F" if values.shape[1] < 16 else "K", subok=False)
    return np.subtract(values, origin, out=out, dtype=np.float64, casting="same_kind")


def weight_shares(y: Array, weights: Array | None, total: float) -> Array:
    """Each row's share of the total weight, as a column in float64."""
    return (namespace(y).ones((len(y), 1)) if weights is None else weights.astype(np.float64)) / total


def _blas() -> ThreadpoolController:
    return _controller("scipy.linalg" in sys.modules)  # which brings a BLAS of its own


@cache
def _controller(has_scipy: bool) -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _thread_count() -> int:
    """As many as BLAS would use, so that the user's limit holds. Accelerate isn't listed, so there it is every core."""
    return max((library.num_threads for library in _blas().lib_controllers), default=os.cpu_count() or 1)


def _in_place(rows: Rows, kernel: Kernel, combine: Combine, size: int, arguments: tuple[Any, ...]) -> Any:
    """One compiled call for each shard, and one wait for them all."""
    shards = [rows.on_device(*band) for band in bands(rows.X, rows.device)]
    return reduce(combine, jax.device_get([_over_a_shard(kernel, combine, size, shard, arguments) for shard in shards]))


@partial(compiled, static=3)
def _over_a_shard(
    kernel: Kernel, combine: Combine, size: int, shard: tuple[Any, ...], arguments: tuple[Any, ...]
) -> Any:
    """In blocks, so that what the kernel converts or shifts is never more than a block or two."""

    def of_block(start: Any, count: int) -> Any:
        return kernel(*jax.tree.map(lambda values: _rows_of(values, start, count), shard), *arguments)

    later = max(len(shard[0]) // size - 1, 0)
    first = len(shard[0]) - later * size  # it takes the odd rows, so that all the others have one shape
    total = of_block(0, first)
    if not later:
        return total
    return jax.lax.fori_loop(0, later, lambda index, total: combine(total, of_block(first + index * size, size)), total)


def _rows_of(values: jax.Array, start: Any, count: int) -> jax.Array:
    """Through a flat view. Otherwise, for a kernel that wants another layout, XLA transposes the whole shard."""
    width = values.shape[1]
    return jax.lax.dynamic_slice_in_dim(values.reshape(-1), start * width, count * width).reshape(count, width)


def _block_by_block(rows: Rows, kernel: Kernel, combine: Combine, size: int, arguments: tuple[Any, ...]) -> Any:
    """For rows that must move. Waiting for the block before the last bounds the memory, and still overlaps."""
    totals: dict[Any, Any] = {}
    for block in in_turns(bands(rows.X, rows.device), size):
        part = compiled(kernel)(*rows.on_device(*block), *arguments)
        if block.device in totals:
            part = compiled(combine)(jax.block_until_ready(totals[block.device]), part)
        totals[block.device] = part
    return reduce(combine, jax.device_get(list(totals.values())))
