"""Means, variances and products of the columns of [X y], in one pass and about an origin near the means."""

import operator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.data.blocks import CACHE_VALUES, fold, one_blas_thread, shifted, weight_shares
from gradfit.data.rows import Rows, is_sparse
from gradfit.errors import check_factor_size
from gradfit.linalg import EPS, Array, column_norms, namespace
from gradfit.linalg.rank import resolution, true_spread

_SAMPLE_ROWS = 64
_DOMINANT_WEIGHT = 0.99  # of the total
_MOSTLY_ZEROS = 0.05  # below this share of entries, sparse products beat those of dense blocks
_NEARLY_CONSTANT = 1e-4  # a variance below this share of the mean square has lost four digits to cancellation


class Origin(NamedTuple):
    """What is subtracted from X and from y before any product. None where they are near zero already."""

    X: np.ndarray | None
    y: np.ndarray | None

    def joined(self, rows: Rows) -> np.ndarray:
        widths = (rows.features, rows.y.shape[1])
        return np.concatenate([np.zeros(w) if part is None else part for part, w in zip(self, widths, strict=True)])


class Moments(NamedTuple):
    origin: np.ndarray
    offset: np.ndarray  # the weighted means, less the origin
    products: np.ndarray  # the weighted mean of Xᵀ[X y], about the origin
    squares: np.ndarray  # likewise of each target's square; no cost needs the product of two targets


def second_moments(rows: Rows, precision: Any = np.float64) -> Moments:
    """Not finite where the rows aren't, or where their squares overflow."""
    check_factor_size(len(rows), rows.features)
    rows, n, width = rows.with_weights_in_range(), rows.features, rows.width
    if is_sparse(rows.X) and rows.X.nnz < _MOSTLY_ZEROS * len(rows) * n and rows.values > CACHE_VALUES:
        return _sparse_second_moments(rows)
    is_contiguous = isinstance(rows.X, np.ndarray) and rows.X.flags.c_contiguous
    is_narrow = width <= (12 if is_contiguous else 24) and n > 1
    # So that adding up the blocks' n² products is a small part of the work.
    least_rows = min(8 * n, max(4096, 4 * n if precision is np.float32 and n > 2048 else 0))
    with np.errstate(all="ignore"):
        if precision is np.float64 and (is_narrow or rows.values <= CACHE_VALUES or not rows.on_host):
            origin = sample(rows).mean
            sums = fold(rows, _stacked_products, origin, least_rows=least_rows)
            products, squares = (part / rows.weight for part in sums)
            return Moments(origin, products[0], products[1:], squares)
        far = find_origin(rows)
        kernel = _products if precision is np.float64 else _single_products
        block_values = CACHE_VALUES * (4 if n < 3 else 1)
        sums = fold(rows, kernel, far, least_rows=least_rows, block_values=block_values)
        return _as_moments(far.joined(rows), sums, rows.weight)


@np.errstate(all="ignore")
def whitened_moments(rows: Rows, origin: np.ndarray, whitener: np.ndarray, slopes: np.ndarray) -> Moments:
    """Those of the rows less the origin, once X is whitened and y is replaced by what these slopes leave of it."""
    rows, n = rows.with_weights_in_range(), rows.features
    sums = fold(rows, _whitened_products, Origin(origin[:n], origin[n:]), whitener, slopes, least_rows=min(8 * n, 4096))
    return _as_moments(origin, sums, rows.weight)


def _as_moments(origin: np.ndarray, sums: tuple[np.ndarray, ...], weight: float) -> Moments:
    xx, yx, yy, x, y = sums
    products = np.concatenate([xx, yx.T], axis=1, dtype=np.float64)
    products /= weight
    return Moments(origin, np.concatenate([x, y], dtype=np.float64) / weight, products, yy / weight)


def _sparse_second_moments(rows: Rows) -> Moments:
    """X stays about 0, so that it stays sparse."""
    origin = np.append(np.zeros(rows.features), sample(rows).mean[rows.features :])
    X, y = rows.X.astype(np.float64), rows.y - origin[rows.features :]
    shares = weight_shares(y, rows.weights, rows.weight)
    with np.errstate(all="ignore"):
        weighted = X.multiply(shares).T.tocsr()
        offset = np.append(weighted.sum(axis=1), (shares * y).sum(axis=0))
        return Moments(
            origin, offset, np.hstack([(weighted @ X).toarray(), weighted @ y]), np.sum(shares * y * y, axis=0)
        )


def column_moments(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each column: an origin, the mean less that origin, and the variance."""
    rows = rows.with_weights_in_range()
    origin = find_origin(rows)
    x, y, xx, yy = fold(rows, _sums, origin)
    offset = np.concatenate([x, y]) / rows.weight
    if not np.isfinite(offset).all():
        rows.require_finite()
    with np.errstate(all="ignore"):
        return origin.joined(rows), offset, (np.concatenate([xx, yy]) / rows.weight - offset**2).clip(min=0)


def means_and_variances(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Of the columns of [X y]. A sparse X stays sparse."""
    if is_sparse(rows.X):
        return _sparse_moments(rows)
    origin, offset, variance = column_moments(rows)
    return origin + offset, variance


def _sparse_moments(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    X, n = rows.X, rows.features
    shares = np.full(len(rows), 1 / len(rows)) if rows.weights is None else rows.weights[:, 0] / rows.weight
    with np.errstate(all="ignore"):
        squares = type(X)((np.square(X.data, dtype=np.float64), X.indices, X.indptr), X.shape)
        mean, moment = X.T @ shares, squares.T @ shares
        variance = moment - mean**2
    if not np.isfinite(mean).all():
        rows.require_finite()
    # The difference above cancels in a column that is nearly constant. Such a column is full, so treat it so.
    full = np.flatnonzero(variance < _NEARLY_CONSTANT * moment)
    dense = X[:, full].toarray() if len(full) else np.empty((len(rows), 0))
    with one_blas_thread():
        dense_mean, dense_variance = means_and_variances(replace(rows, X=dense))
    places = np.append(full, np.arange(n, n + rows.y.shape[1]))
    mean, variance = np.resize(mean, places[-1] + 1), np.resize(variance, places[-1] + 1)
    mean[places], variance[places] = dense_mean, dense_variance
    return mean, variance


def column_resolution(rows: Rows) -> np.ndarray:
    """The relative rounding that each column came with."""
    found = np.array(rows.column_precision)
    if max(found.flat, default=0) > EPS and rows.used:
        found = np.asarray(resolution(sample(rows).values[:, : rows.features], found))
    heaviest = rows.weighting.most
    if rows.weights is not None and rows.used > 1 and heaviest > _DOMINANT_WEIGHT * rows.weight:
        # The means follow such a row, rounding and all, so only the other rows' rounding adds to the spread.
        others = float(namespace(rows.weights).where(rows.weights < heaviest, rows.weights, 0).sum(dtype=np.float64))
        found = found * (others / rows.weight / (1 - _DOMINANT_WEIGHT)) ** 0.5
    return found


def column_spreads(rows: Rows) -> np.ndarray:
    """The standard deviation of each column of X; 0 where that is only rounding."""
    mean, variance = (values[: rows.features] for values in means_and_variances(rows))
    return np.asarray(true_spread(variance**0.5, mean, column_resolution(rows)))


def find_origin(rows: Rows) -> Origin:
    with np.errstate(all="ignore"):
        mean, values, shares = sample(rows)
        is_far = ~(abs(mean) <= 2 * column_norms(shares[:, None] ** 0.5 * (values - mean)))
    n = rows.features
    return Origin(mean[:n] if is_far[:n].any() else None, mean[n:] if is_far[n:].any() else None)


class Sample(NamedTuple):
    mean: np.ndarray
    values: np.ndarray  # a few rows of [X y], the heaviest among them
    shares: np.ndarray  # of each row in the mean


def sample(rows: Rows) -> Sample:
    step = len(rows) // _SAMPLE_ROWS | 1
    heaviest = rows.weighting.heaviest_row
    if isinstance(rows.X, jax.Array):  # a strided read could gather the shards
        X, y, weights = rows.block(heaviest, heaviest + _SAMPLE_ROWS)
    else:
        X, y, weights = rows.block(heaviest % step, len(rows), step)
    values = np.concatenate([X, y], axis=1, dtype=np.float64)
    shares = np.full(len(X), 1 / len(X)) if weights is None else weights[:, 0] / weights.sum(dtype=np.float64)
    anchor = values[shares.argmax()]  # measured from a row, a constant column's mean is exact
    return Sample(anchor + shares.dot(values - anchor), values, shares)


def stacked_columns(X: Array, y: Array, origin: Array) -> Any:
    """[1 X y] less the origin, transposed. NumPy is several times as fast along long rows."""
    xp, n = namespace(X), X.shape[1]
    if xp is not np:
        return xp.concatenate([xp.ones((len(X), 1)), X - origin[:n], y - origin[n:]], axis=1).T
    columns = xp.empty((1 + len(origin), len(X)))  # in place, to spare two copies
    columns[0] = 1
    xp.subtract(X.T, origin[:n, None], out=columns[1 : n + 1])
    xp.subtract(y.T, origin[n:, None], out=columns[n + 1 :])
    return columns


def _stacked_products(X: Array, y: Array, weights: Array | None, origin: Array) -> tuple[Array, Array]:
    """One product of [1 X y] in place of five. A device then reads X once, and with few columns BLAS is faster too."""
    xp, n, columns = namespace(X), X.shape[1], stacked_columns(X, y, origin)
    if weights is not None:
        columns *= xp.sqrt(weights.T.astype(np.float64, copy=False))
    if xp is not np:  # two slices would each become a buffer
        products = columns @ columns.T
        return products[: n + 1, 1:], products.diagonal()[n + 1 :]
    targets = columns[n + 1 :]
    return xp.dot(columns[: n + 1], columns[1:].T), xp.vecdot(targets, targets)


def _weighted(X: Array, y: Array, weights: Array | None, origin: Origin, dtype: Any) -> tuple[Array, Array, Array]:
    """The columns of √w·[1 X y], about the origin."""
    X, y = shifted(X, origin.X, dtype), shifted(y, origin.y, dtype)
    if weights is None:
        return namespace(X).ones(len(X), dtype), X, y
    root = (weights.astype(np.float64) ** 0.5).astype(dtype)
    return root[:, 0], X * root, y * root


def _products(X: Array, y: Array, weights: Array | None, origin: Origin, dtype: Any = np.float64) -> tuple[Array, ...]:
    ones, X, y = _weighted(X, y, weights, origin, dtype)
    # NumPy's dot lets other threads run where matmul may not, but it copies a block that isn't contiguous.
    dot = np.dot if isinstance(X, np.ndarray) and X.flags.forc else operator.matmul
    return dot(X.T, X), dot(y.T, X), namespace(y).vecdot(y.T, y.T), dot(ones, X), dot(ones, y)


def _whitened_products(
    X: Array, y: Array, weights: Array | None, origin: Origin, whitener: Array, slopes: Array
) -> tuple[Array, ...]:
    X = shifted(X, origin.X)
    return _products(X.dot(whitener), shifted(y, origin.y) - X.dot(slopes), weights, Origin(None, None))


def _single_products(X: Array, y: Array, weights: Array | None, origin: Origin) -> tuple[Array, ...]:
    """Twice as fast, and good enough for a preconditioner. The one large result also adds up in float32."""
    xx, *others = _products(X, y, weights, origin, np.float32)
    return xx, *(part.astype(np.float64) for part in others)


def _sums(X: Array, y: Array, weights: Array | None, origin: Origin) -> tuple[Array, ...]:
    ones, X, y = _weighted(X, y, weights, origin, np.float64)
    xp = namespace(X)
    return xp.dot(ones, X), xp.dot(ones, y), xp.einsum("ij,ij->j", X, X), xp.einsum("ij,ij->j", y, y)
