"""Rows to their triangular factor: from shifted Gram blocks where conditioning allows, by QR where it doesn't."""

import math
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from gradfit.core.cost import Array
from gradfit.core.factor import GRAM_ROUNDING, column_norms, factor_of_covariance, factor_of_rows
from gradfit.data.blocks import CACHE_VALUES, fold, shifted
from gradfit.data.compressed import Compressed
from gradfit.data.rows import EPS, Rows
from gradfit.limits import MAX_COLUMNS

FINAL_LOSS = 1e-12  # the relative error in theta that Gram products may cause when nothing corrects it
_SAMPLE_ROWS = 64


class Origin(NamedTuple):
    """What is subtracted from X and from y before any product. None where they are near zero already."""

    X: np.ndarray | None
    y: np.ndarray | None

    def joined(self, rows: Rows) -> np.ndarray:
        widths = (rows.features, rows.y.shape[1])
        return np.concatenate([np.zeros(w) if part is None else part for part, w in zip(self, widths, strict=True)])


def compress_rows(rows: Rows, allowed_loss: float = FINAL_LOSS, keep_residual: bool = False) -> Compressed:
    """`keep_residual` also guards the digits of a nearly zero residual, for rows that won't be seen again."""
    compressed = by_gram(rows, allowed_loss)
    if compressed is not None and keep_residual:
        targets = compressed.factor[:, rows.features :] ** 2
        if (targets[-1] < 1e10 * compressed.rounding * targets.sum(axis=0)).any():
            compressed = None
    return compressed or by_qr(rows)


def by_gram(rows: Rows, allowed_loss: float, dtype: Any = np.float64) -> Compressed | None:
    """None if the products would lose more than is allowed."""
    n = rows.features
    _check_size(rows)
    if rows.used <= n:
        return None
    with np.errstate(all="ignore"):
        point, offset, covariance = _second_moments(rows, dtype)
        moment = covariance.diagonal().copy()
        covariance -= offset[:, None] * offset
        variance, limits = covariance.diagonal(), np.finfo(dtype)
        is_in_range = (variance > limits.tiny / limits.eps) & (variance < np.inf)
        if not is_in_range.all() and not _are_constant(rows, ~is_in_range, moment, point):
            return None
        rounding = GRAM_ROUNDING * float(limits.eps * (moment[is_in_range] / variance[is_in_range]).max(initial=1))
        try:
            factor, inverse = factor_of_covariance(covariance, n)
        except np.linalg.LinAlgError:
            return None
        if not rounding * amplification(variance[:n] ** 0.5, inverse) <= allowed_loss:
            return None
    return _compressed(rows, point, offset, factor, rounding, inverse)


def by_qr(rows: Rows) -> Compressed:
    n, width = rows.features, rows.features + rows.y.shape[1]
    _check_size(rows)
    if not rows.used:
        rows.require_finite()
        return _compressed(rows, np.zeros(width), np.zeros(width), np.zeros((1, width)), 0.0)
    first_origin, first_offset, _ = moments(rows)
    origin = first_origin + first_offset
    offset = (first_origin - origin) + first_offset
    factor = fold(
        rows,
        _triangle,
        origin,
        offset,
        rows.weight,
        combine=lambda a, b: factor_of_rows(np.concatenate([a, b]), n),
        least_rows=8 * n,
    )
    if not np.isfinite(factor).all():
        raise ValueError("the values are too large for float64 arithmetic; rescale X and y")
    return _compressed(rows, origin, offset, factor, 0.0)


def moments(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each column of [X y]: an origin, the mean less that origin, and the variance."""
    origin = find_origin(rows)
    x, y, xx, yy = fold(rows, _sums, origin)
    offset = np.concatenate([x, y]) / rows.weight
    if not np.isfinite(offset).all():
        rows.require_finite()
    with np.errstate(all="ignore"):
        return origin.joined(rows), offset, (np.concatenate([xx, yy]) / rows.weight - offset**2).clip(min=0)


def amplification(spread: np.ndarray, whitener: np.ndarray) -> float:
    """How much theta magnifies a relative error in the covariance: the Frobenius norm of its scaled inverse."""
    scaled = spread[:, None] * whitener
    if len(scaled) <= 64:
        return float(np.linalg.norm(scaled @ scaled.T))
    probes = np.random.default_rng(0).standard_normal((8, len(scaled)))
    return float(np.linalg.norm(probes @ scaled @ scaled.T)) / math.sqrt(len(probes))


def find_origin(rows: Rows) -> Origin:
    with np.errstate(all="ignore"):
        mean, sample, shares = _sample(rows)
        is_far = ~(abs(mean) <= 2 * column_norms(shares[:, None] ** 0.5 * (sample - mean)))
    n = rows.features
    return Origin(mean[:n] if is_far[:n].any() else None, mean[n:] if is_far[n:].any() else None)


def _sample(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean of a few rows of [X y], those rows, and their shares of it."""
    step = len(rows) // _SAMPLE_ROWS | 1
    heaviest = 0 if rows.weights is None else int(rows.weights.argmax())
    if isinstance(rows.X, jax.Array):  # a strided read could gather the shards
        X, y, weights = rows.block(heaviest, heaviest + _SAMPLE_ROWS)
    else:
        X, y, weights = rows.block(heaviest % step, len(rows), step)
    sample = np.concatenate([X, y], axis=1, dtype=np.float64)
    shares = np.full(len(X), 1 / len(X)) if weights is None else weights[:, 0] / weights.sum(dtype=np.float64)
    anchor = sample[shares.argmax()]  # measured from a row, a constant column's mean is exact
    return anchor + shares @ (sample - anchor), sample, shares


def _second_moments(rows: Rows, dtype: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An origin, and the weighted means of the columns of [X y] about it and of their products."""
    n, width = rows.features, rows.features + rows.y.shape[1]
    is_contiguous = isinstance(rows.X, np.ndarray) and rows.X.flags.c_contiguous
    is_narrow = width <= (12 if is_contiguous else 24) and n > 1
    if rows.on_host and dtype == np.float64 and (is_narrow or rows.values <= CACHE_VALUES):
        origin = _sample(rows)[0]
        products = fold(rows, _stacked_products, origin[:, None])[0] / rows.weight
        return origin, products[:, 0], products[:, 1:]
    far = find_origin(rows)
    kernel = _products if dtype == np.float64 else _single_products
    block_values = CACHE_VALUES * (4 if n < 3 else 1)
    xx, yx, yy, x, y = fold(rows, kernel, far, least_rows=min(8 * n, 4096), block_values=block_values)
    products = np.empty((width, width))
    products[:n, :n], products[n:, :n], products[:n, n:], products[n:, n:] = xx, yx, yx.T, yy
    products /= rows.weight
    return far.joined(rows), np.concatenate([x, y], dtype=np.float64) / rows.weight, products


def _stacked_products(X: np.ndarray, y: np.ndarray, weights: np.ndarray | None, origin: np.ndarray) -> tuple[Array]:
    """With few columns, BLAS is faster on one transposed copy of [1 X y] than on five separate products."""
    n, columns = X.shape[1], np.empty((1 + len(origin), len(X)))
    columns[0] = 1
    np.subtract(X.T, origin[:n], out=columns[1 : n + 1])
    np.subtract(y.T, origin[n:], out=columns[n + 1 :])
    if weights is not None:
        columns *= np.sqrt(weights.T, dtype=np.float64)
    return (np.dot(columns[1:], columns.T),)


def _weighted(X: Array, y: Array, weights: Array | None, origin: Origin, dtype: Any) -> tuple[Array, Array, Array]:
    """The columns of √w·[1 X y], about the origin."""
    X, y = shifted(X, origin.X, dtype), shifted(y, origin.y, dtype)
    if weights is None:
        return X.__array_namespace__().ones(len(X), dtype), X, y
    root = (weights.astype(np.float64) ** 0.5).astype(dtype)
    return root[:, 0], X * root, y * root


def _products(X: Array, y: Array, weights: Array | None, origin: Origin, dtype: Any = np.float64) -> tuple[Array, ...]:
    ones, X, y = _weighted(X, y, weights, origin, dtype)
    # NumPy's dot lets other threads run where matmul may not, but it copies a block that isn't contiguous.
    dot = np.dot if isinstance(X, np.ndarray) and X.flags.forc else operator.matmul
    return dot(X.T, X), dot(y.T, X), dot(y.T, y), dot(ones, X), dot(ones, y)


def _single_products(X: Array, y: Array, weights: Array | None, origin: Origin) -> tuple[Array, ...]:
    """Twice as fast, and good enough for a preconditioner. The one large result also adds up in float32."""
    xx, *others = _products(X, y, weights, origin, np.float32)
    return xx, *(part.astype(np.float64) for part in others)


def _sums(X: Array, y: Array, weights: Array | None, origin: Origin) -> tuple[Array, ...]:
    ones, X, y = _weighted(X, y, weights, origin, np.float64)
    xp = X.__array_namespace__()
    return xp.dot(ones, X), xp.dot(ones, y), xp.einsum("ij,ij->j", X, X), xp.einsum("ij,ij->j", y, y)


def _triangle(X: Array, y: Array, weights: Array | None, origin: Array, offset: Array, total: float) -> Array:
    centred = shifted(X.__array_namespace__().concatenate([X, y], axis=1, dtype=np.float64), origin) - offset
    return factor_of_rows(centred * ((1 if weights is None else weights.astype(np.float64)) / total) ** 0.5, X.shape[1])


def _are_constant(rows: Rows, is_suspect: np.ndarray, moment: np.ndarray, origin: np.ndarray) -> bool:
    """Whether these columns' squares vanished because they equal the origin, and not by underflow."""
    columns = np.flatnonzero(is_suspect)
    return not moment[columns].any() and not fold(rows, _departures, columns, origin[columns])[0]


def _departures(X: Array, y: Array, weights: Array | None, columns: Array, origin: Array) -> tuple[Array]:
    values = X.__array_namespace__().concatenate([X, y], axis=1, dtype=np.float64)[:, columns]
    return (((values != origin) & (True if weights is None else weights > 0)).sum(),)


def _check_size(rows: Rows) -> None:
    if min(len(rows), rows.features) * rows.features > MAX_COLUMNS**2:
        raise ValueError(
            f"{rows.features:,} columns are too many to compress (the limit is {MAX_COLUMNS:,}); "
            "fit the arrays with method='auto' or 'cg', which need no factor"
        )


def _resolution(rows: Rows) -> np.ndarray:
    """The relative rounding that each column came with. Small whole numbers, such as years, have none."""
    precision = rows.precision
    if precision == EPS or not rows.used:
        return np.array(EPS)
    sample = _sample(rows)[1][:, : rows.features]
    return np.where(((sample == sample.round()) & (abs(sample) * precision < 1)).all(axis=0), EPS, precision)


def _compressed(
    rows: Rows, origin: Array, offset: Array, factor: Array, rounding: float, inverse: Array = None
) -> Compressed:
    counts = (rows.features, rows.used, rows.weight)
    return Compressed(
        origin, offset, factor, *counts, rounding, _resolution(rows), rows.schema, rows.omissions, inverse
    )


def compress_chunk(rows: Rows) -> Compressed:
    """For merging: the inverse won't survive it."""
    return replace(compress_rows(rows, keep_residual=True), inverse=None)
